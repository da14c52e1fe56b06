"""How many digits of an oracle's answers are right, past what float64 can show."""

import math

import numpy as np

from headwise.arrays import Array, dyadic
from headwise.precision import log10, working

STEP_BITS = 32  # a step of 2^-32 keeps a line's points exact, and moves any float64 inside
GAIN = 7  # digits that each further difference along the line is sure to gain
EXACT = 300  # the digits credited to an oracle that shows no rounding at all
LINES = 2


def digit_queries(dim: int, scale: float, digits: int, rng: np.random.Generator) -> list[Array]:
    """Three batches that show the noise in answers of up to `digits` digits.

    They are points along short lines, those lines' first points with two tokens swapped, and
    single tokens a, b and their midpoint.
    """
    start, direction = dyadic(scale * rng.standard_normal((2, LINES, 3, dim)), scale, 12)
    steps = np.ldexp(np.arange(digits // GAIN + 6.0), -STEP_BITS)
    lines = start[:, None] + steps[:, None, None] * direction[:, None]
    a, b = dyadic(scale * rng.standard_normal((2, 4, 1, dim)), scale, 40)
    return [lines.reshape(-1, 3, dim), start[:, [1, 0, 2]], np.concatenate([a, b, (a + b) / 2])]


def right_digits(answers: list[Array], digits: int) -> float:
    """−log10 of the relative noise in the answers (balls) to `digit_queries`."""
    lines, swapped, singles = answers[0].reshape(LINES, -1), answers[1], answers[2].reshape(3, -1)
    size = max(log10(x) for batch in answers for x in batch.flat)
    with working(digits):
        order = lines.shape[1] - 4
        # High differences of a smooth function vanish; those of noise grow by √C(2n, n).
        growth = math.log10(math.comb(2 * order, order)) / 2
        rough = max(log10(x) for x in np.diff(lines, order).flat) - growth
        defects = [*(swapped.ravel() - lines[:, 0]), *(singles[0] + singles[1] - 2 * singles[2])]
        noise = max(rough, *map(log10, defects))
    return min(size - noise, digits) if noise > -math.inf else max(EXACT, digits)
