"""How well a fit knows the values of two heads whose scores are alike.

To first order the answers show only the gap between their scores times the gap between their
values. So a fit with the first gap too wide, and the second too narrow, is almost as good.
"""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array
from headwise.least_squares.dense import Data, LayerGuess
from headwise.models.canonical import separation
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix

ALIKE = 0.5  # heads whose scores differ by less than this share are tested
STRETCH = 0.3  # the change in their gap that is tried, both ways


def twin_errors(fit: Layer, data: Data) -> Array:
    """For each head, the relative error in the gap to its nearest twin, or zero if it has none."""
    heads, errors, pairs = fit.heads, np.zeros(len(fit.heads)), set()
    for a, head in enumerate(heads):
        gaps = [np.inf if other is head else separation(head, other) for other in heads]
        if min(gaps) < ALIKE:
            pairs.add(frozenset([a, int(np.argmin(gaps))]))
    now = _squares(fit, data) if pairs else 0.0
    for a, b in pairs:
        both = _gap_error(fit, data, now, a, b), _gap_error(fit, data, now, b, a)
        errors[[a, b]] = np.maximum(errors[[a, b]], max(both))
    return errors


def _squares(fit: Layer, data: Data) -> float:
    """The χ² of these scores, with the values that suit them best."""
    return LayerGuess.with_best_values(fit, data).misfit ** 2


def _gap_error(fit: Layer, data: Data, now: float, a: int, b: int) -> float:
    """The distance to the least χ² as head a moves towards head b, plus one standard error."""
    own, other = fit.heads[a].scoring(), fit.heads[b].scoring()

    def squares(stretch: float) -> float:
        heads, moved = list(fit.heads), own + stretch * (own - other)
        heads[a] = replace(heads[a], W=Matrix(moved[:, :-1]), bias=moved[:, -1])
        return _squares(replace(fit, heads=tuple(heads)), data)

    narrower, wider = squares(-STRETCH), squares(STRETCH)
    if (bend := narrower - 2 * now + wider) <= 0:
        return np.inf
    variance = now / data.answers.size
    return float(STRETCH * (abs(wider - narrower) / (2 * bend) + np.sqrt(2 * variance / bend)))
