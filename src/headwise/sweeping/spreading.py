"""Running trials here, or on a user's executor."""

import pickle
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import islice
from typing import Any

from headwise.errors import HeadwiseError
from headwise.oracle.workers import worker_count
from headwise.sweeping.trials import Run, Trial


def finished(trials: Sequence[Trial], executor: Executor | None) -> Iterator[tuple[int, Run]]:
    """Each trial's place and row, as it finishes. Only a few are submitted ahead."""
    if executor is None:
        yield from enumerate(trial() for trial in trials)
        return
    calls: list[tuple[Any, ...]] = [(trial,) for trial in trials]
    if not isinstance(executor, ThreadPoolExecutor):
        learners = {trial.method: trial.learner for trial in trials}
        pickled = {name: _pickled(name, learner) for name, learner in learners.items()}
        calls = [(_run, replace(x, learner=None), pickled[x.method]) for x in trials]
    waiting, ahead, places = enumerate(calls), 2 * worker_count(executor), dict[Future[Run], int]()
    try:
        while True:  # as in `Workers.map`, nothing is ever cancelled
            places |= {executor.submit(*x): i for i, x in islice(waiting, ahead - len(places))}
            if not places:
                return
            for future in wait(places, return_when=FIRST_COMPLETED).done:
                yield places.pop(future), future.result()
    except Exception as error:
        raise HeadwiseError(
            f"The executor failed, as when a worker died or it was shut down: {error!r}."
        ) from error


def _pickled(name: str, learner: object) -> bytes:
    """By value, since a worker cannot import a learner from a notebook or a script."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(learner))
    except Exception as error:
        raise TypeError(
            f"The method {name} cannot be sent to a worker: {error!r}. Use threads, or "
            "have it open its files and connections in `learn`."
        ) from error


def _run(trial: Trial, learner: bytes) -> Run:
    return replace(trial, learner=pickle.loads(learner))()
