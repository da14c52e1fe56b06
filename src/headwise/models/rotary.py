"""Rotary positions: scores that depend on how far a token is from the last one."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, dots

LONGEST = 255  # the distance up to which heads are compared, unless another is given


def distances(longest: int) -> list[int]:
    """Where to compare heads: near, where fast planes differ, and far, where slow ones do."""
    return [k for k in (0, 1, 2, 4, 16, 64, LONGEST) if k < longest] + [longest]


@dataclass(frozen=True, eq=False)
class Rotary:
    """A token x that is Δ places before the last token q scores [x, 1] key R(Δ) query [q, 1].

    R(Δ) is block diagonal. Its block for columns 2j and 2j + 1 is [[cos, −sin], [sin, cos]] of
    Δ · angles[j]. A plane that does not rotate has the angle 0.
    """

    key: Array  # (d + 1, 2p); the last row is the key bias, which rotation keeps from cancelling
    query: Array  # (2p, d + 1)
    angles: Array  # (p,)

    def query_at(self, distance: int) -> Array:
        """R(distance) @ query."""
        return as_rows(as_planes(self.query.T) * np.exp(1j * distance * self.angles)).T

    def key_bias_at(self, distance: int) -> Array:
        """What the key bias adds to a score, times [q, 1], over what it adds at distance 0."""
        change = as_planes(self.key[-1]) * np.expm1(-1j * distance * self.angles)
        return np.asarray(as_rows(change) @ self.query)

    def scores(self, X: Array) -> Array:
        """Each token's score less that of the last token, (batch, n)."""
        q = X[:, -1:]
        query = as_planes(q @ self.query[:, :-1].T + self.query[:, -1])
        turns = 1j * np.arange(X.shape[1])[::-1, None] * self.angles
        # With x = q + step, the last token's own large score enters only as far as it is turned.
        steps, own = (X - q) @ self.key[:-1], q @ self.key[:-1] + self.key[-1]
        return np.asarray(
            dots(steps, as_rows(query * np.exp(turns)))
            + dots(own, as_rows(query * np.expm1(turns)))
        )


def as_planes(rows: Array) -> Array:
    """Each plane as one complex number, so that a rotation is a product."""
    return np.ascontiguousarray(rows, np.float64).view(np.complex128)


def as_rows(rows: Array) -> Array:
    return np.ascontiguousarray(rows).view(np.float64)
