"""Reading a matrix of unknown rank r from about 2r of its rows and columns."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, dots, svd
from headwise.models.layer import Matrix

SPARE = 4  # columns past the rank: they show that the span has stopped growing, and steady it
FIRST = 10  # columns read at once; a matrix this narrow is read whole


def read_matrix(
    entries: Callable[[Array, Array], Array],
    first: Array,
    columns: int,
    noise: float,
    on_rank: Callable[[int], None],
) -> Matrix:
    """The matrix whose first column is `first`, from `entries(rows, columns)`.

    `on_rank` is told each lower bound on the rank as it is found, and may raise.
    """
    every = np.arange(len(first))
    known, more = first[:, None], FIRST - 1
    while True:
        have = known.shape[1]
        known = np.hstack([known, entries(every, np.arange(have, min(have + more, columns)))])
        have = known.shape[1]
        basis, sizes, _ = svd(known)
        # Pure noise has singular values up to noise × (√rows + √columns).
        rank = max(1, int(np.sum(sizes > 3 * noise * np.sqrt(known.shape).sum())))
        on_rank(rank)
        if have == columns:
            return Matrix(known)
        if rank + SPARE <= have:
            break
        more = SPARE + rank - have if rank < have else max(SPARE, have // 8)

    basis = basis[:, :rank]
    # Rows 0 and 1 differ little, and their difference matters, so both are always read.
    rows = _telling_rows(basis, [0, 1], rank + SPARE)
    rest = np.linalg.lstsq(basis[rows], entries(rows, np.arange(have, columns)))[0]
    return Matrix(basis, np.hstack([basis.T @ known, rest]))


def _telling_rows(basis: Array, rows: list[int], count: int) -> Array:
    """Add to `rows`, each time, the row that those chosen so far say least about."""
    # Row i's variance given the chosen rows is |spread[i]|², from a prior that is all but flat.
    spread, rows = 1e4 * basis, list(rows)
    for taken in range(min(count, len(basis))):
        variance = dots(spread, spread)
        if taken == len(rows):
            rows.append(
                int(np.argmax(np.where(np.isin(np.arange(len(basis)), rows), -1, variance)))
            )
        row, total = spread[rows[taken]], 1 + variance[rows[taken]]
        spread = spread - np.outer(dots(spread, row), row) / (total + np.sqrt(total))
    return np.array(rows)
