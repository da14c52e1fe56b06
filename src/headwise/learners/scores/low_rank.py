"""Reading matrices of unknown rank r from about r of their columns and r of their rows."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, dots, svd
from headwise.models.layer import Matrix


def read_low_rank(
    entries: Callable[[Array, Array], Array],
    known: Array,
    columns: int,
    noise: Array,
    more_columns: Callable[[int, int], int],
    choose_rows: Callable[[list[Array], int], Array],
) -> list[Matrix]:
    """Read whole columns until their span stops growing, and then a few rows of the others.

    Args:
        entries: gives those rows and columns of every matrix, (matrices, rows, columns).
        known: the first columns, which have been read already.
        columns: how many each matrix has.
        noise: the standard deviation of the error in an entry, for each matrix.
        more_columns: from the number read and the largest rank in them, how many more to read.
        choose_rows: from each matrix's column space and the number read, the rows to read.
    """
    every = np.arange(known.shape[1])
    while True:
        have, sizes = known.shape[2], np.linalg.svd(known, compute_uv=False)
        # Pure noise has singular values up to noise × (√rows + √columns).
        level = 3 * noise[:, None] * np.sqrt(known.shape[1:]).sum()
        ranks = np.maximum(1, np.sum(sizes > level, axis=1))
        more = more_columns(have, int(ranks.max()))
        if have == columns:
            return [Matrix(whole) for whole in known]
        if not more:
            break
        known = np.dstack([known, entries(every, np.arange(have, min(have + more, columns)))])

    spans = [svd(first)[0][:, :rank] for first, rank in zip(known, ranks, strict=True)]
    rows = choose_rows(spans, have)
    return [
        Matrix(span, np.hstack([span.T @ first, np.linalg.lstsq(span[rows], rest)[0]]))
        for span, first, rest in zip(
            spans, known, entries(rows, np.arange(have, columns)), strict=True
        )
    ]


def most_informative_rows(basis: Array, rows: list[int], count: int) -> Array:
    """Add to `rows`, each time, the row that those chosen so far say least about."""
    # Row i's variance given the chosen rows is |root[i]|², from a prior that is all but flat.
    root, rows = 1e4 * basis, list(rows)
    for taken in range(min(count, len(basis))):
        variance = dots(root, root)
        if taken == len(rows):
            rows.append(
                int(np.argmax(np.where(np.isin(np.arange(len(basis)), rows), -1, variance)))
            )
        row, total = root[rows[taken]], 1 + variance[rows[taken]]
        root = root - np.outer(dots(root, row), row) / (total + np.sqrt(total))
    return np.array(rows)
