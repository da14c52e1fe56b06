"""The plain recovery: decode on midpoints, label the heads, and fill in what low rank left out."""

import numpy as np
from flint import arb
from scipy.optimize import linear_sum_assignment

from headwise.arrays import Array, floats
from headwise.errors import Setback
from headwise.learners.interpolation import poles
from headwise.learners.interpolation.poles import Poles
from headwise.learners.interpolation.reading import Ask, RunJobs, parameters, read
from headwise.learners.interpolation.schedule import Schedule
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.precision import FLOAT_DIGITS, middle, mpfs, working

CLEAR = 1e-6  # a value labels a head if it is this much nearer than the next


def solve(
    schedule: Schedule, ask: Ask, digits: int, heads: int | None, run_jobs: RunJobs | None = None
) -> Layer:
    """The model behind the answers. If `heads` is None, the schedule's count is only a bound."""
    decoder = _Midpoints(heads, digits)
    reading = read(schedule, ask, decoder, digits, run_jobs)
    with working(digits):
        for h, scores in enumerate(reading.scores):
            least = _score_noise([column[h] for column in reading.scatter], len(reading.v), digits)
            _complete(scores, schedule.core, least)
            if all(abs(x.mid()) < least for x in scores.flat):
                scores[:] = arb(0)
        scoring, linear = parameters(schedule, reading)
    scoring, v, linear = (mpfs(array, digits) for array in (scoring, reading.v, linear))
    found = [
        Head(Matrix(both[:, :-1]), both[:, -1], Matrix(value[:, None]))
        for both, value in zip(scoring, v, strict=True)
    ]
    layer = Layer(tuple(found), linear[:-1, None], linear[-1:], digits)
    return layer if digits > FLOAT_DIGITS else layer.rounded


def noise_in(size: arb, digits: int) -> arb:
    """A bound on the noise in answers of this size. The digits were measured on other queries."""
    return 1000 * size * arb(10) ** -digits


def _score_noise(scatter: list[arb], heads: int, digits: int) -> arb:
    """A head's score that is smaller than this cannot be told from zero."""
    if not scatter:  # one column: allow for the usual loss
        return arb(10) ** min(6 * heads + 3 - digits, -digits // 2)
    return min(100 * max(scatter) + arb(10) ** (3 - digits), arb(10) ** (-digits // 2))


class _Midpoints:
    def __init__(self, heads: int | None, digits: int) -> None:
        self.heads, self.digits = heads, digits

    def decode(self, samples: Array) -> Poles:
        samples = middle(samples)
        if self.heads is None:
            # Samples are differences, and carry the rounding of answers at least as large.
            noise = noise_in(max((abs(x) for x in samples.flat), default=arb(0)), self.digits)
            bound = samples.shape[1] // 2
            enough = (H for H in range(bound) if all(poles.fits(x, H, noise) for x in samples[:3]))
            self.heads = next(enough, bound)
        return poles.decode(samples[:, : 2 * self.heads])

    def match(self, known: Poles, new: Poles, bridge: Array, weight: int, same_u: bool) -> Poles:
        order = np.zeros(new.scores.shape, int)
        unsure = np.arange(len(order))
        if same_u and order.size:
            order, sure = _by_value(floats(known.values), floats(new.values))
            unsure = unsure[~sure]
        for pair, across in zip(unsure, self.decode(bridge[unsure]).scores, strict=True):
            order[pair] = _by_sum(known.scores[pair], new.scores[pair], weight * across)
        return new.in_order(order)


def _by_value(known: Array, new: Array) -> tuple[Array, Array]:
    """A head keeps its value u·v along a row, which labels it unless two values are alike."""
    gaps = np.abs(known[:, :, None] - new[:, None])
    order, ranked = gaps.argmin(axis=2), np.sort(gaps, axis=2)
    floor = 1e-15 * np.abs(known)  # float64 cannot see a smaller gap
    clear = (ranked[:, :, :1] + floor[:, :, None] < CLEAR * ranked[:, :, 1:2]).all(axis=(1, 2))
    return order, clear & (np.sort(order) == np.arange(order.shape[1])).all(axis=1)


def _by_sum(known: Array, new: Array, sums: Array) -> Array:
    """The paper's matching: a head's two scores add up to one of the bridge's."""
    costs = np.abs(floats(np.add.outer(known, new)[:, :, None] - sums)).min(axis=2, initial=np.inf)
    if not np.isfinite(costs).all():
        raise Setback(poles.UNRESOLVED)
    return np.asarray(linear_sum_assignment(costs)[1])


def _complete(scores: Array, core: int, least: arb) -> None:
    """Fill in a matrix from its first rows and columns, by full pivoting on their overlap."""
    if core >= len(scores):
        return
    rows, columns = scores[:core].copy(), scores[:, :core].copy()
    rest = np.full(scores[core:, core:].shape, arb(0))
    for _ in range(core):
        sizes = [abs(x.mid()) for x in rows[:, :core].flat]
        i, j = divmod(sizes.index(max(sizes)), core)
        if not max(sizes) > least:  # the rank is below its bound
            break
        row, column = rows[i].copy(), columns[:, j] / rows[i, j : j + 1]
        rest += np.outer(column[core:], row[core:])
        rows -= np.outer(column[:core], row)
        columns -= np.outer(column, row[:core])
    scores[core:, core:] = rest
