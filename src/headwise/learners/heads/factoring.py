"""Low-rank factors of a table whose entries deserve unequal trust."""

from typing import NamedTuple

import numpy as np

from headwise.arrays import Array, lengths, norm, svd

# Alternating least squares finds its way best if it starts with the entries more nearly equal.
POWERS, STALL = (0.25, 0.25, 0.4, 0.6, 0.8, *[1] * 25), 0.95


class Factor(NamedTuple):
    rows: Array
    trust: Array  # (rows, 1): one over a row's error


def factored(table: Array, trust: Array, known: Array, rank: int) -> Factor:
    """The `rank` columns of `rows` with which table ≈ [rows, known] @ anything."""
    constants = known @ (known.T @ (trust * table) / (known.T @ trust))
    columns, misfit = svd((table - constants) * trust ** POWERS[0])[2][:rank].T, np.inf
    sure = lengths(trust.T)[:, None]
    for power in POWERS:
        rows = np.hstack([solved_rows(columns, table - constants, trust**power).rows, known])
        both = solved_rows(rows, table.T, trust.T**power).rows
        columns = np.linalg.qr(both[:, :rank] * sure)[0] / sure
        constants = known @ both[:, rank:].T
        before, misfit = misfit, norm((table - rows @ both.T) * trust)
        if power == 1 and misfit > STALL * before:
            break
    return solved_rows(columns, table - constants, trust)


def solved_rows(columns: Array, table: Array, trust: Array) -> Factor:
    """The rows for which rows @ columns.T is nearest to the table."""
    count, scales = columns.shape[1], lengths(columns.T).clip(min=1e-100)
    columns = columns / scales
    pairs = (columns[:, :, None] * columns[:, None]).reshape(len(columns), -1)
    inverses = np.linalg.inv((trust**2 @ pairs).reshape(-1, count, count) + 1e-12 * np.eye(count))
    rows = (inverses @ ((trust**2 * table) @ columns)[..., None])[..., 0] / scales
    return Factor(rows, np.trace(inverses, axis1=1, axis2=2)[:, None] ** -0.5)


def regressed(X: Array, Y: Array, trust: Array) -> Array:
    return np.asarray(np.linalg.lstsq(X * trust, Y * trust, 1e-9)[0])
