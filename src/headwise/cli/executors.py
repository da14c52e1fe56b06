"""The executor that `--workers` or `--scheduler` stands for."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from typing import Annotated

from typer import Option

from headwise.extras import require

Workers = Annotated[int | None, Option(min=1, help="Spread over so many processes.")]
Scheduler = Annotated[str | None, Option(help="Spread over this Dask scheduler.")]

THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


@contextmanager
def executor_for(workers: int | None, scheduler: str | None) -> Iterator[Executor | None]:
    if workers is not None and scheduler is not None:
        raise ValueError("give --workers or --scheduler, not both")
    if scheduler is not None:
        require("distributed")
        from distributed import Client

        with Client(scheduler, set_as_default=False) as client:
            yield client.get_executor()
    elif workers is not None:
        with _local(workers) as pool:
            yield pool
    else:
        yield None


@contextmanager
def _local(workers: int) -> Iterator[Executor]:
    """Processes that talk over pipes, and so listen on no port."""
    before = {name: os.environ.pop(name, None) for name in THREADS}
    share = max(1, (os.cpu_count() or 1) // workers)
    os.environ.update(dict.fromkeys(THREADS, str(share)))  # each worker reads these as it starts
    try:
        context = multiprocessing.get_context("spawn")
        others = set(multiprocessing.active_children())
        with ProcessPoolExecutor(workers, context, _start_worker) as pool:
            try:
                yield pool
            except KeyboardInterrupt:  # or the pool would wait for tasks that may take hours
                pool.shutdown(wait=False, cancel_futures=True)
                for worker in set(multiprocessing.active_children()) - others:
                    worker.terminate()
                raise
    finally:
        for name, value in before.items():
            del os.environ[name]
            os.environ.update({} if value is None else {name: value})


def _start_worker() -> None:
    os.dup2(2, 1)  # an oracle may print, and stdout is for the result
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends the run

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
