"""What a worker can be asked to do. Each task gets the worker's own copy of the oracle first."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from headwise.arrays import Array, lengths
from headwise.oracle.calls import Caller, not_finite, require_finite
from headwise.oracle.packing import pack
from headwise.oracle.workers import freeze, thaw
from headwise.precision import as_balls


class Job(Protocol):
    """Ordinary queries, and the long arithmetic on their answers, which can go to one worker."""

    def __len__(self) -> int:
        """The number of queries."""

    def batches(self) -> Iterator[Array]: ...

    def decode(self, answers: Iterator[Array]) -> Any:
        """`answers` holds balls (batch,) for each of the batches."""


Packed = tuple[bytes, tuple[int, int]]


def answer(caller: Caller, X: Array, outputs: int | None) -> tuple[Array | Packed, int]:
    """Balls cannot be pickled, so they come back packed."""
    answers, width = caller(X, outputs)
    return (pack(answers), answers.shape) if answers.dtype == object else answers, width


def decode(_: Caller, frozen: bytes) -> bytes:
    job, answers = thaw(frozen)
    return freeze(job.decode(iter(answers)))


def ask_and_decode(
    caller: Caller, frozen: bytes, batch_size: int | None, outputs: int | None
) -> bytes:
    """The result, the tokens sent, and the longest one's norm."""
    tokens, longest = 0, 0.0

    def ask(X: Array) -> Array:
        nonlocal tokens, longest
        tokens, longest = tokens + X[..., 0].size, max(longest, float(lengths(X).max()))
        size = batch_size or len(X)
        parts = (X[i : i + size].copy() for i in range(0, len(X), size))
        answers = np.vstack([caller(part, outputs)[0] for part in parts])
        require_finite(X, not_finite(answers))
        return as_balls(answers[:, 0])

    job = thaw(frozen)
    return freeze((job.decode(map(ask, job.batches())), tokens, longest))
