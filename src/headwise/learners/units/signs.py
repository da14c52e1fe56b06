"""Signs ε with Σ ε_j a_j = b."""

import numpy as np
from flint import fmpz_mat

from headwise.arrays import Array, norm

MAX_LATTICE = 100  # past this, a reduced basis seldom holds the answer


def orientations(parts: Array, total: Array, slack: float) -> Array:
    """Signs whose sum of `parts` is within `slack` of `total`, or else the best guess."""
    guess = np.where(np.linalg.lstsq(parts.T, total)[0] < 0, -1.0, 1.0)
    if norm(guess @ parts - total) <= slack or not 0 < len(parts) <= MAX_LATTICE:
        return guess
    # With more parts than dimensions, the signs and a 1 make a short vector in this lattice.
    sums = np.vstack([parts, -total]) * np.sqrt(len(total)) / slack
    basis = np.hstack([np.eye(len(sums)), sums]) * 16
    for row in fmpz_mat([[round(x) for x in row] for row in basis.tolist()]).lll().tolist():
        *signs, last = (int(x) / 16 for x in row[: len(sums)])
        if np.all(np.abs(signs) == abs(last)) and abs(last) == 1:
            found = last * np.array(signs)
            if norm(found @ parts - total) <= slack:
                return np.asarray(found)
    return guess
