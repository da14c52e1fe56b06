"""Algorithm 1's queries, all fixed before the first answer."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, dyadic, orthonormal

BITS = 20  # of each direction's entries, so that sums of them are exact in float64
APART = 2.0**24  # the most that u and q may differ in size for those sums to stay exact
MAX_HEADS = 64
MAX_QUERIES = 10**8


@dataclass(frozen=True)
class Column:
    """Pairs (u, q) that share q. The sequence [q + u, q, ..., q] is asked at every length."""

    u: Array  # (pairs, d)
    q: Array

    def queries(self, copies: int) -> Array:
        X = np.tile(self.q, (len(self.u), 1 + copies, 1))
        X[:, 0] += self.u
        return X


@dataclass(frozen=True)
class Schedule:
    """The pairs (u_i, q_j), and bridges between them that tie their heads together.

    An `affine` schedule also finds a query bias, skip and offset. It has one more q, and its
    bridges are midpoints, since scores are then affine in q and not linear.
    """

    U: Array  # (d, d): the rows t·u_i
    Q: Array  # (d, d), or (d + 1, d) if affine
    heads: int  # H, or a bound on it
    direct: bool  # ask every one-token value, and derive none
    rank: int | None  # read only this many rows and columns

    @property
    def dim(self) -> int:
        return len(self.U)

    @property
    def affine(self) -> bool:
        return len(self.Q) > self.dim

    @property
    def core(self) -> int:
        """The rows and columns that are read in full. A bias can add one to the rank."""
        return len(self.Q) if self.rank is None else max(self.rank, 1) + self.affine

    def rows(self, j: int) -> int:
        return min(self.dim, self.dim if j < self.core else self.core)

    def column(self, j: int) -> Column:
        return Column(self.U[: self.rows(j)], self.Q[j])

    def bridge(self, j: int) -> Column:
        """For column 0, the pairs (u_1 + u_i, q_1); for the rest, (u_i, q_1 + q_j)."""
        if j == 0:
            return Column(self.U[0] + self.U[1:], self.Q[0])
        return Column(self.U[: self.rows(j)], (self.Q[0] + self.Q[j]) / (1 + self.affine))

    def batches(self) -> Iterator[Array]:
        for j in range(len(self.Q)):
            for number, column in enumerate([self.column(j), self.bridge(j)]):
                if (j, number) == (0, 0) or (j and self.direct):
                    yield column.q[None, None]
                if len(column.u):
                    yield from (column.queries(m) for m in range(1, 2 * self.heads + 1))

    def __len__(self) -> int:
        pairs = 2 * sum(map(self.rows, range(len(self.Q)))) - 1
        return 2 * self.heads * pairs + (2 * len(self.Q) - 1 if self.direct else 1)


def draw_schedule(
    dim: int,
    heads: int,
    t: float,
    rng: np.random.Generator,
    *,
    direct: bool = False,
    affine: bool = False,
    rank: int | None = None,
) -> Schedule:
    """Orthonormal directions times Uniform(1, 2), rounded after scaling by t."""
    if heads > MAX_HEADS:
        raise ValueError(f"Algorithm 1 takes at most {MAX_HEADS} heads, not {heads}")
    if (count := 4 * heads * dim * min(dim, 2 * (rank or dim))) > MAX_QUERIES:
        raise ValueError(f"Algorithm 1 would ask {count:,} queries; the limit is {MAX_QUERIES:,}")
    U, Q = (orthonormal(dim, dim, rng) * rng.uniform(1, 2, (dim, 1)) for _ in "UQ")
    if affine:  # a point on the far side of the origin from the others
        Q = np.vstack([Q, -rng.uniform(0.5, 1, dim) @ Q / np.sqrt(dim)])
    size = query_size(t)
    U, Q = dyadic(t * U, t, BITS), dyadic(size * Q, size, BITS)
    return Schedule(U, Q, heads, direct or affine, rank)


def query_size(t: float) -> float:
    return float(np.clip(1, abs(t) / APART, abs(t) * APART))
