"""What the probe finds for Algorithm 1: the scale t, the head count, and whether it is affine."""

from copy import deepcopy
from statistics import fmean

import numpy as np

from headwise.arrays import Array, dyadic, floats, unit
from headwise.errors import Setback
from headwise.learners.interpolation import poles
from headwise.learners.interpolation.reading import Ask
from headwise.learners.interpolation.schedule import BITS, Column, query_size
from headwise.learners.interpolation.solving import noise_in
from headwise.precision import log10, working

LARGEST_SCORE = 1.6  # of a usual pair: a wider or a narrower spread costs digits
PAIRS = 6


def is_affine(ask: Ask, dim: int, scale: float, digits: int, rng: np.random.Generator) -> bool:
    """Whether there is a bias, skip or offset. Without them, a zero last token gives the mean."""
    u = dyadic(scale * rng.standard_normal((PAIRS, dim)), scale, BITS)
    column = Column(u, np.zeros(dim))
    one, two, three = (ask(column.queries(copies)) for copies in range(3))
    with working(digits):
        defect = max(map(log10, [*(one - 2 * two), *(one - 3 * three)]))
    return defect > max(map(log10, one)) - digits + 3


def count_heads(
    ask: Ask, dim: int, t: float, longest: int, digits: int, rng: np.random.Generator
) -> tuple[int | None, float]:
    """How many heads a few pairs show, or None if too many; and a usual pair's largest score.

    An even `longest`, the most copies of q to send, leaves no sample to test the last count.
    """
    size, answers = query_size(t), []
    u, q = 1.5 * unit(rng.standard_normal((2, PAIRS, dim)))
    u, q = dyadic(t * u, t, BITS), dyadic(size * q, size, BITS)[:, None]
    alone = ask(q)
    for m in range(1, longest + 1):
        answers.append(ask(np.hstack([q + u[:, None], *[q] * m])))
        if m % 2 == 0 and m < longest:
            continue
        with working(digits):
            samples = np.stack(answers, axis=1) - alone[:, None]
            largest = max(abs(x) for x in [*alone, *samples.flat])
            count = m // 2
            if m % 2 == 0 or all(
                poles.fits(row, count, noise_in(largest, digits)) for row in samples
            ):
                return count, fmean(_largest_score(row[: 2 * count]) for row in samples)
    return None, 0.0


def choose_scale(
    ask: Ask, dim: int, t: float, longest: int, digits: int, rng: np.random.Generator
) -> tuple[float, int | None]:
    """A power of two, starting from `t`, that gives scores a good spread; and the count there."""
    for remaining in reversed(range(5)):
        t = float(2 ** np.round(np.log2(t)))
        count, largest = count_heads(ask, dim, t, longest, digits, deepcopy(rng))
        if count is None and remaining == 4:  # scores in the hundreds leave no pole in sight
            t /= 2**20
            continue
        # A score at the noise belongs to a W of zero, for which any scale will do.
        if (
            not remaining
            or largest < 10.0 ** -min(digits / 2, 30)
            or 2 / 3 < largest / LARGEST_SCORE < 3 / 2
        ):
            break
        t *= LARGEST_SCORE / largest
    return t, count


def _largest_score(samples: Array) -> float:
    """Of one pair. Poles that are too close to part count as fewer, which show the same spread."""
    try:
        return float(np.abs(floats(poles.decode(samples[None]).scores)).max(initial=0))
    except Setback:
        return _largest_score(samples[:-2])
