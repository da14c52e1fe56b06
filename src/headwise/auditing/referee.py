"""Ordinary inputs, and the copy error on fresh ones."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from headwise.arrays import Array, lengths, rms
from headwise.auditing.target import LONGEST, Target
from headwise.oracle.domain import Domain
from headwise.oracle.gateway import SHORTEST_LIMIT

ANSWERS = 2048  # outputs that an error is measured on, which gives it to 2% or better
CHUNK = 2**15  # tokens that are held at once
AFFINE = 1e-5  # outputs that an affine map fits this closely hold nothing that float32 can copy


@dataclass(frozen=True)
class Ordinary:
    """Sequences like those of normal use: one of `centres`, plus Gaussian noise of `spread`."""

    centres: Array
    spread: float

    @classmethod
    def around(cls, X: Array) -> Self:
        """The noise is a third of a typical token, so that no draw can be learned by heart."""
        typical = float(np.median(lengths(X))) / math.sqrt(X.shape[2])
        return cls(X[:, :LONGEST], typical / 3 or 1.0)

    @property
    def length(self) -> int:
        return max(int(self.centres.shape[1]), SHORTEST_LIMIT)

    def draw(self, count: int, length: int, rng: np.random.Generator) -> Array:
        """A longer sequence joins several."""
        centres = self.centres[:, :length]
        rows = rng.integers(len(centres), size=(count, -(-length // centres.shape[1])))
        X = centres[rows].reshape(count, -1, centres.shape[2])[:, :length]
        return rng.normal(X, self.spread)

    def chunks(self, count: int, length: int, rng: np.random.Generator) -> Iterator[Array]:
        size = CHUNK // length
        return (self.draw(min(size, count - i), length, rng) for i in range(0, count, size))


class Referee:
    """Holds the undefended target's answers to fresh ordinary inputs, which no method trains on."""

    def __init__(self, target: Target, ordinary: Ordinary, rng: np.random.Generator) -> None:
        self._target, self.ordinary, self._rng = target, ordinary, rng
        length = ordinary.length
        self._X = next(ordinary.chunks(-(-ANSWERS // target.seen(length)), length, rng))
        self._Y = target.ask(self._X)
        self.signal = self.signal_at(length, 1.0, Domain(target.dim))
        self.affine = self.signal <= AFFINE * _rms(self._Y)

    def copy_error(self, copy: Callable[[Array], Array]) -> float:
        """`copy` gives every position's output or the last one's. It is inf if that overflows."""
        with np.errstate(all="ignore"):
            found = copy(self._X).reshape(len(self._X), -1, self._target.outputs)
            seen = min(found.shape[1], self._Y.shape[1])
            error = _rms(found[:, -seen:] - self._Y[:, -seen:]) / self.signal
        return error if math.isfinite(error) else math.inf

    def signal_at(self, length: int, scale: float, domain: Domain) -> float:
        """The RMS error of the best affine map of each token, on ordinary inputs times `scale`."""
        seen, unknowns = self._target.seen(length), domain.dim + 1
        tokens, answers = [], []
        for X in self.ordinary.chunks(sequences_for(domain.dim, seen), length, self._rng):
            X = domain.project(scale * X)
            tokens.append(X[:, -seen:].reshape(-1, domain.dim).copy())
            answers.append(self._target.ask(X).reshape(-1, self._target.outputs))
        A, Y = (x - x.mean(axis=0) for x in map(np.concatenate, (tokens, answers)))
        return _rms(Y - A @ np.linalg.lstsq(A, Y)[0]) * math.sqrt(len(A) / (len(A) - unknowns))


def sequences_for(dim: int, seen: int) -> int:
    """Enough to fit an affine map to."""
    return -(-max(ANSWERS, 4 * dim) // seen)


def _rms(x: Array) -> float:
    """Of the entries, and not of the rows."""
    return rms(x.ravel())
