"""Runs with a time limit. Only a process can be stopped for certain, so each is made in one."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import IO, Self

from headwise.errors import HeadwiseError
from headwise.sweeping.runs import Run

START = (
    "import sys; sys.path[:] = sys.argv[1:]; from headwise.sweeping.timing import serve; serve()"
)


class Timekeeper:
    """It keeps a process for each thread that calls it, until one of that thread's runs is late."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self._idle = seconds, SimpleQueue[subprocess.Popen[bytes]]()
        self._started = list[subprocess.Popen[bytes]]()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._started:
            _end(child)

    def __call__(self, trial: bytes) -> Run:

        child = self._child()
        assert child.stdin
        assert child.stdout
        try:
            pickle.dump(trial, child.stdin)
            child.stdin.flush()
            done, row = _heard(child.stdout)  # the clock waits for the imports
        except (EOFError, OSError):
            raise HeadwiseError(
                "The process that `max_seconds` needs could not load a run. Its error is above."
            ) from None
        began, timer = time.perf_counter(), threading.Timer(self.seconds, _kill, [child])
        timer.start()
        try:
            with suppress(EOFError, pickle.UnpicklingError):
                while not done:
                    done, row = _heard(child.stdout)
        finally:
            timer.cancel()
            timer.join()
        if (seconds := time.perf_counter() - began) < self.seconds and done:
            self._idle.put(child)
            return row
        _end(child)
        failure = f"TimeoutError: The run was stopped at max_seconds={self.seconds:g}."
        if seconds < self.seconds:
            failure = f"ChildProcessError: The run's process ended with status {child.returncode}."
        return row if done else replace(row, seconds=seconds, failure=failure)

    def _child(self) -> subprocess.Popen[bytes]:
        with suppress(Empty):
            return self._idle.get_nowait()
        # Not `multiprocessing`, which reruns the user's script, and fails on Dask's workers.
        command, pipe = [sys.executable, "-c", START, *map(str, sys.path)], subprocess.PIPE
        child = subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True)
        self._started.append(child)
        return child


def _heard(pipe: IO[bytes]) -> tuple[bool, Run]:
    done, row = pickle.load(pipe)
    return done, row


def _kill(child: subprocess.Popen[bytes]) -> None:
    """With any processes that the learner started."""
    if child.returncode is None and sys.platform != "win32":
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()


def _end(child: subprocess.Popen[bytes]) -> None:
    _kill(child)
    with suppress(OSError), child:
        pass  # which closes its pipes, and waits


def serve() -> None:
    """The child's side: for each trial, its row so far after every batch, and then the last."""
    orders, reports = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # a learner may print, or read
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    trials = SimpleQueue[bytes]()

    def listen() -> None:
        try:
            while True:
                trials.put(pickle.load(orders))
        finally:
            os._exit(1)  # the parent has gone, and nobody else would stop a learner that hangs

    def send(row: Run, done: bool = False) -> None:
        sys.stdout.flush()
        pickle.dump((done, row), reports)
        reports.flush()

    threading.Thread(target=listen, daemon=True).start()
    while True:
        send((trial := pickle.loads(trials.get())).blank)
        send(trial(send), done=True)
