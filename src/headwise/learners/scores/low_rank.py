"""Reading matrices of unknown rank r from about r of their columns and r of their rows."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, svd
from headwise.models.matrix import Matrix

CLEAR = 3  # a singular value this many times the noise's largest is surely no noise
SPARE = 4  # rows or columns past the rank, which show that the span has stopped growing


def read_low_rank(
    entries: Callable[[Array, Array], Array],
    known: Array,
    columns: int,
    noise: Array,
    more_columns: Callable[[int, int], int],
    choose_rows: Callable[[list[Array], int], Array],
    margin: float = CLEAR,
) -> list[Matrix]:
    """Read whole columns until their span stops growing, and then a few rows of the others.

    Args:
        entries: gives those rows and columns of every matrix, (matrices, rows, columns).
        known: the first columns, which have been read already.
        columns: how many each matrix has.
        noise: the standard deviation of the error in an entry, for each matrix.
        more_columns: from the number read and the largest rank in them, how many more to read.
        choose_rows: from each matrix's column space and the number read, the rows to read.
        margin: a singular value is kept if it is this many times the noise's largest.
    """
    every = np.arange(known.shape[1])
    while True:
        have = known.shape[2]
        more = more_columns(have, int(rank_above_noise(known, noise).max()))
        if have == columns:
            return [Matrix(whole) for whole in known]
        if not more:
            break
        known = np.dstack([known, entries(every, np.arange(have, min(have + more, columns)))])

    ranks = rank_above_noise(known, noise, margin)
    spans = [svd(first)[0][:, :rank] for first, rank in zip(known, ranks, strict=True)]
    rows = choose_rows(spans, have)
    return [
        Matrix(span, np.hstack([span.T @ first, np.linalg.lstsq(span[rows], rest)[0]]))
        for span, first, rest in zip(
            spans, known, entries(rows, np.arange(have, columns)), strict=True
        )
    ]


def truncated(matrix: Array, noise: float, margin: float = CLEAR) -> Matrix:
    """The matrix without the singular values that noise of this size in each entry explains.

    Its rows must be along random directions, so that the first few span it.
    """
    count, level = 8 * SPARE, margin * noise * _largest_of_noise(matrix.shape)
    while 3 * count <= len(matrix) and count <= matrix.shape[1]:
        if rank_above_noise(matrix[:count], np.array(noise), margin) < 0.75 * count:
            span = np.linalg.qr(matrix @ np.linalg.qr(matrix[:count].T)[0])[0]
            left, sizes, right = svd(span.T @ matrix)
            if sizes[-SPARE] <= level:
                rank = max(1, int(np.sum(sizes > level)))
                return Matrix(span @ left[:, :rank], sizes[:rank, None] * right[:rank])
        count += count // 2
    left, sizes, right = svd(matrix)
    if 2 * (rank := max(1, int(np.sum(sizes > level)))) > len(sizes):
        return Matrix(matrix)
    return Matrix(left[:, :rank], sizes[:rank, None] * right[:rank])


def rank_above_noise(matrices: Array, noise: Array, margin: float = CLEAR) -> Array:
    """For each matrix, how many singular values its noise cannot explain; at least one."""
    levels = margin * noise[..., None] * _largest_of_noise(matrices.shape[-2:])
    above = np.linalg.svd(matrices, compute_uv=False) > levels
    return np.asarray(np.maximum(1, above.sum(axis=-1)))


def _largest_of_noise(shape: tuple[int, ...]) -> float:
    """The largest singular value of a matrix of standard normal entries."""
    return float(np.sqrt(shape).sum())
