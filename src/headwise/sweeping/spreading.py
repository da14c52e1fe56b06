"""Running trials here, or on a user's executor."""

import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from functools import partial
from itertools import islice

from headwise.errors import HeadwiseError
from headwise.oracle.workers import worker_count
from headwise.sweeping.runs import Run
from headwise.sweeping.timing import Timekeeper
from headwise.sweeping.trials import Trial


def finished(
    trials: Sequence[Trial], executor: Executor | None, seconds: float | None
) -> Generator[Run, None, None]:
    """Each trial's row, as it finishes."""
    remote = not isinstance(executor, ThreadPoolExecutor | None)
    if remote or seconds:
        for trial in {x.method: x for x in trials}.values():
            _pickled(trial)  # to refuse before the first run
    with Timekeeper(seconds or 0) as timed:

        def call(trial: Trial) -> Callable[[], Run]:
            if remote:
                return partial(_run, _pickled(trial), seconds)
            return partial(timed, _pickled(trial)) if seconds else trial

        calls = map(call, trials)
        yield from (x() for x in calls) if executor is None else _spread(calls, executor)


def _spread(calls: Iterator[Callable[[], Run]], executor: Executor) -> Iterator[Run]:
    """Only a few are submitted ahead. As in `Workers.map`, nothing is ever cancelled."""
    ahead, running = 2 * worker_count(executor), set[Future[Run]]()
    try:
        while running := running | {*map(executor.submit, islice(calls, ahead - len(running)))}:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
    except Exception as error:
        raise HeadwiseError(
            f"The executor failed, as when a worker died or it was shut down: {error!r}."
        ) from error


def _pickled(trial: Trial) -> bytes:
    """By value, since a worker cannot import a learner from a notebook or a script."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(trial))
    except Exception as error:
        raise TypeError(
            f"The method {trial.method} cannot be sent to a worker: {error!r}. Use threads without "
            "`max_seconds`, or have it open its files and connections in `learn`."
        ) from error


def _run(trial: bytes, seconds: float | None) -> Run:
    with Timekeeper(seconds or 0) as timed:
        row: Run = timed(trial) if seconds else pickle.loads(trial)()
        return row
