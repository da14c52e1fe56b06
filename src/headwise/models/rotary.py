"""Rotary positions: scores that depend on how far a token is from the last one."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from headwise.arrays import Array, dots
from headwise.models.head import Head, gained
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm

LONGEST = 255  # the distance up to which heads are compared, unless another is given


@dataclass(frozen=True, eq=False)
class Rotary:
    """A token x that is Δ places before the last token q scores [x, 1] key R(Δ) query [q, 1].

    R(Δ) is block diagonal. Its block for columns 2j and 2j + 1 is [[cos, −sin], [sin, cos]] of
    Δ · angles[j]. A plane that does not rotate has the angle 0.
    """

    key: Array  # (d + 1, 2p); the last row is the key bias, which rotation keeps from cancelling
    query: Array  # (2p, d + 1)
    angles: Array  # (p,)

    @classmethod
    def of(cls, head: Head) -> "Rotary":
        """A plain head's angles are zero."""
        if isinstance(head, RotaryHead):
            return head.rotary
        left, right = (*head.W.factors, np.eye(len(head.bias)))[:2]
        key = np.pad(np.column_stack([left, head.bias]), ((0, 1), (0, (len(right) + 1) % 2)))
        query = np.pad(right, ((0, key.shape[1] - len(right)), (0, 1)))
        query[len(right), -1] = 1
        return cls(key, query, np.zeros(len(query) // 2))

    def head(self, v: Matrix) -> "RotaryHead":
        return RotaryHead(*_scoring(self.key, self.query), v, self)


@dataclass(frozen=True, eq=False)
class RotaryHead(Head):
    rotary: Rotary

    def weights(self, X: Array) -> Array:
        q, key, query = X[:, -1:], self.rotary.key, self.rotary.query
        query = as_planes(q @ query[:, :-1].T + query[:, -1])
        turns = 1j * np.arange(X.shape[1])[::-1, None] * self.angles
        # With x = q + step, the last token's own large score enters only as far as it is turned.
        steps = dots((X - q) @ key[:-1], as_rows(query * np.exp(turns)))
        own = dots(q @ key[:-1] + key[-1], as_rows(query * np.expm1(turns)))
        return np.asarray(softmax(steps + own, axis=1))

    @property
    def angles(self) -> Array:
        return self.rotary.angles

    def distances(self, longest: int) -> list[int]:
        """Near, where fast planes differ, and far, where slow ones do."""
        return [k for k in (0, 1, 2, 4, 16, 64, LONGEST) if k < longest] + [longest]

    def at_distance(self, distance: int) -> Head:
        query = as_rows(as_planes(self.rotary.query.T) * np.exp(1j * distance * self.angles)).T
        return Head(*_scoring(self.rotary.key, query), self.v)

    def key_bias_at(self, distance: int) -> Array:
        change = as_planes(self.rotary.key[-1]) * np.expm1(-1j * distance * self.angles)
        return np.asarray(as_rows(change) @ self.rotary.query)

    def behind(self, before: Norm) -> Head:
        def folded(factor: Array) -> Array:
            weight, bias = factor[:-1], factor[-1]
            return np.vstack([gained(Matrix(weight), before).dense(), before.bias @ weight + bias])

        key, query = folded(self.rotary.key), folded(self.rotary.query.T).T
        return Rotary(key, query, self.angles).head(gained(self.v, before))

    def tensors(self) -> dict[str, Array]:
        return dict(vars(self.rotary))


def _scoring(key: Array, query: Array) -> tuple[Matrix, Array]:
    """W and the query bias. The order in memory is fixed, since it decides how products round."""
    left, right, bias = map(np.ascontiguousarray, (key[:-1], query[:, :-1], query[:, -1]))
    return Matrix(left, right), left @ bias


def as_planes(rows: Array) -> Array:
    """Each plane as one complex number, so that a rotation is a product."""
    return np.ascontiguousarray(rows, np.float64).view(np.complex128)


def as_rows(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(np.float64)
