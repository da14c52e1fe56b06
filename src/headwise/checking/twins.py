"""How well a fit knows the values of two heads whose scores are alike.

To first order the answers show only the gap between their scores times the gap between their
values. So a fit with the first gap too wide, and the second too narrow, is almost as good.
"""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array
from headwise.least_squares.descent import Data, with_best_values
from headwise.models.canonical import separation
from headwise.models.layer import Layer, Matrix

ALIKE = 0.5  # heads whose scores differ by less than this share are tested
STRETCH = 0.3  # the change in their gap that is tried, both ways


def twin_errors(fit: Layer, data: Data) -> Array:
    """For each head, the relative error in the gap to its nearest twin, or zero if it has none."""
    heads, errors, pairs = fit.heads, np.zeros(len(fit.heads)), set()
    for a, head in enumerate(heads):
        gaps = [np.inf if other is head else separation(head, other) for other in heads]
        if min(gaps) < ALIKE:
            pairs.add(frozenset([a, int(np.argmin(gaps))]))
    for a, b in pairs:
        both = _gap_error(fit, data, a, b), _gap_error(fit, data, b, a)
        errors[[a, b]] = np.maximum(errors[[a, b]], max(both))
    return errors


def _gap_error(fit: Layer, data: Data, a: int, b: int) -> float:
    """The distance to the least χ² as head a moves towards head b, plus one standard error."""
    own, other = fit.heads[a].scoring(), fit.heads[b].scoring()

    def squares(stretch: float) -> float:
        heads, moved = list(fit.heads), own + stretch * (own - other)
        heads[a] = replace(heads[a], W=Matrix(moved[:, :-1]), bias=moved[:, -1])
        residual = with_best_values(replace(fit, heads=tuple(heads)), data)[1]
        return float(residual @ residual)

    narrower, now, wider = map(squares, (-STRETCH, 0, STRETCH))
    if (bend := narrower - 2 * now + wider) <= 0:
        return np.inf
    variance = now / data.answers.size
    return float(STRETCH * (abs(wider - narrower) / (2 * bend) + np.sqrt(2 * variance / bend)))
