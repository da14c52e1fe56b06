"""A matrix that may be held as two factors."""

from __future__ import annotations

from functools import cached_property, reduce

import numpy as np

from headwise.arrays import Array, floats, norm


class Matrix:
    """A matrix held as a product: one factor if it is dense, two if it has low rank."""

    def __init__(self, *factors: Array) -> None:
        self.factors = factors

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    @property
    def width(self) -> int:
        """The largest rank that these factors can give."""
        return int(min(min(factor.shape) for factor in self.factors))

    @property
    def T(self) -> Matrix:
        return Matrix(*(factor.T for factor in reversed(self.factors)))

    @cached_property
    def rounded(self) -> Matrix:
        return Matrix(*map(floats, self.factors))

    @cached_property
    def norm(self) -> float:
        return norm(self.rounded._core())

    def singular_values(self) -> Array:
        return np.linalg.svd(self.rounded._core(), compute_uv=False)

    def dense(self) -> Array:
        return reduce(np.matmul, self.factors)

    @cached_property
    def narrowed(self) -> Matrix:
        """A matrix that gives rows the same lengths and angles, with as few columns as it can."""
        return self if len(self.factors) == 1 else Matrix(self.T._core().T)

    def times(self, other: Array) -> Matrix:
        """`self @ other`, still as factors."""
        return Matrix(*self.factors[:-1], self.factors[-1] @ other)

    def after(self, rows: Array) -> Array:
        """`rows @ self`, without forming the product of the factors."""
        flat = reduce(np.matmul, self.factors, rows.reshape(-1, rows.shape[-1]))
        return flat.reshape(*rows.shape[:-1], self.shape[1])

    def _core(self) -> Array:
        """A matrix with the same singular values, no larger than the last factor."""
        if len(self.factors) == 1:
            return self.factors[0]
        left, right = self.factors
        return np.asarray(np.linalg.qr(left, mode="r") @ right)


def stacked(matrices: list[Matrix], rows: int, columns: int) -> tuple[Array, Array]:
    """Two factors for each matrix, padded with zeros to one width."""
    pairs = [(*m.factors, np.eye(columns))[:2] for m in matrices]
    width = max([1, *(len(right) for _, right in pairs)])
    lefts, rights = np.zeros((len(pairs), rows, width)), np.zeros((len(pairs), width, columns))
    for h, (left, right) in enumerate(pairs):
        lefts[h, :, : len(right)], rights[h, : len(right)] = left, right
    return lefts, rights
