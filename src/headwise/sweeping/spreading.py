"""Running trials here, or on a user's executor."""

import pickle
from collections.abc import Generator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from dataclasses import replace
from typing import Any

from headwise.errors import HeadwiseError
from headwise.sweeping.trials import Row, Trial


def finished(
    trials: Sequence[Trial], executor: Executor | None
) -> Generator[tuple[int, Row], None, None]:
    """Each trial's place and row, as it finishes. Closing this cancels the trials that wait."""
    if executor is None:
        yield from enumerate(trial() for trial in trials)
        return
    calls: list[tuple[Any, ...]] = [(trial,) for trial in trials]
    if not isinstance(executor, ThreadPoolExecutor):
        learners = {trial.method: trial.learner for trial in trials}
        pickled = {name: _pickled(name, learner) for name, learner in learners.items()}
        calls = [(_run, replace(x, learner=None), pickled[x.method]) for x in trials]
    places: dict[Future[Row], int] = {}
    try:
        for place, call in enumerate(calls):
            places[executor.submit(*call)] = place
        for future in as_completed(places):
            yield places[future], future.result()
    except Exception as error:
        raise HeadwiseError(
            f"The executor failed, as when a worker died or it was shut down: {error!r}."
        ) from error
    finally:
        for future in places:
            future.cancel()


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


def _run(trial: Trial, learner: bytes) -> Row:
    return replace(trial, learner=pickle.loads(learner))()
