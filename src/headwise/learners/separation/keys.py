"""Each head's key at q: on a random slice, then along every direction, then on the keys' span."""

import numpy as np

from headwise.arrays import Array, lengths, norm, orthonormal, svd, unit
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.effort import is_coarse
from headwise.learners.separation.growth import AT_NOISE, search
from headwise.learners.separation.patterns import directions, distinct_lengths
from headwise.learners.separation.slices import Slice, SliceFit

MAX_HEADS = 24  # a step of the search costs the fifth power of this
FIRST_WIDTH, FIRST_STEPS = 6, 400  # the first slice is small, so that the search is quick
MOST_PAIRS = 16  # of coarse answers averaged for each query
FREE = 2  # directions beyond one for each head, which leave room for a step that no head scores
MORE = 2  # heads that a slice along the keys may add, where each one is costly
MISSED = 1e-2  # the most that heads which the first slice missed can add to the answers
ROUNDS = 3  # of reading the keys, should a slice along them show more heads
UNIFORM = 1e-3  # a head with scores below this, and lost in the noise, is taken to have none
CARRIER = 3  # its length over the soft one. Its own score is zero, but is rounded all the same.
SPREAD = 0.8  # of the sharpest head's scores on the steps that are read
OPPOSED = 8  # steps that also go the other way, whose mean is a reading at zero


def find_keys(g: Differences, soft: float) -> Array:
    """(H, d). `soft` is the length of a random step that scores about one."""
    (d, k), radius = g.linear.shape, g.access.domain.radius
    most = min(MAX_HEADS, d - FREE, k)
    if is_coarse(g.findings):  # and heads that the domain keeps faint are read with more noise
        g = g.averaged(2 * int(np.clip((soft / radius) ** 2, 1, MOST_PAIRS)))
    fit = search(_random_slice(g, soft), most, soft, g.rng)
    for _ in range(ROUNDS):
        _require_explained(fit)
        if not (count := len(fit.keys)):
            break
        # The carrier is a poor one at first, but good enough to show where the keys lie.
        along = _slice_along(g, _read_keys(g, fit, soft), soft)
        _require_explained(along, MISSED)
        if len((fit := search(along, min(most, count + MORE), soft, g.rng)).keys) <= count:
            break
    _require_explained(fit)
    if not len(fit.keys):
        return np.empty((0, d))
    keys = _read_keys(g, fit, soft)
    lost = min(AT_NOISE * 3 * g.findings.precision, UNIFORM) * np.sqrt(d) / min(soft, radius)
    return np.asarray(keys * (lengths(keys) > lost)[:, None])


def _require_explained(fit: SliceFit, share: float = 0) -> None:
    """The fit must be at the noise, or leave no more than this share of the answers."""
    if (misfit := fit.over_noise) > AT_NOISE and fit.misfit > share * norm(fit.data.target):
        raise Setback(
            f"the best fit, of {len(fit.keys)} heads, stays {misfit:.1e} times above the noise"
        )


def _random_slice(g: Differences, soft: float) -> SliceFit:
    """No heads yet, on steps from well below `soft` to well above it."""
    width, longest = min(FIRST_WIDTH, len(g.q)), min(6 * soft, g.access.domain.radius)
    sizes = np.geomspace(min(soft / 4, longest / 3), longest, FIRST_STEPS)[:, None]
    steps = sizes * g.rng.standard_normal((FIRST_STEPS, width)) / np.sqrt(width)
    return SliceFit(Slice.ask(g, orthonormal(width, len(g.q), g.rng), steps), np.empty((0, width)))


def _read_keys(g: Differences, fit: SliceFit, soft: float) -> Array:
    """The keys on the slice, as the fit has them, and off it, as new queries show them.

    No head scores the carrier c, so [q + e, q ± c, q] differ only by c's value and weight. That
    weight is 1 / (2 + exp(e·k_h)), and e's unknown value cancels.
    """
    basis, domain = fit.data.basis, g.access.domain
    others = np.linalg.qr(np.vstack([basis, g.basis[len(basis) :]]).T)[0].T[len(basis) :]
    carrier = svd(unit(fit.keys) * np.sqrt(lengths(fit.keys))[:, None], full_matrices=True)[2][-1]
    carrier *= CARRIER * soft
    carrier *= min(domain.room(g.q, sign * carrier @ basis) for sign in (1, -1))
    carried = (carrier @ fit.values()).T

    def slopes(rows: Array, length: float) -> Array:
        steps = length * np.vstack([rows, -rows[:OPPOSED]])
        steps *= domain.room(g.q, steps).min()
        c = np.broadcast_to(carrier @ basis, steps.shape)
        plus, minus = (g.with_steps(np.stack([steps, x], axis=1)) for x in (c, -c))
        weights = np.linalg.lstsq(carried, (plus - minus).T / 2)[0]
        scores = np.log((1 / weights.clip(min=1e-3) - 2).clip(min=0.03))
        forth, back = np.hsplit(scores, [len(rows)])
        start = (forth[:, : back.shape[1]] + back).mean(axis=1, keepdims=True) / 2
        return np.asarray((forth - start) / norm(steps[0]))

    if not len(others):
        return np.asarray(fit.keys @ basis)
    # The more of the keys that the slice holds, the longer the steps off it can be.
    sharpest = np.sqrt(np.mean(slopes(others[:OPPOSED], soft / 3) ** 2, axis=1).max())
    length = min(SPREAD / (sharpest or 1e-100), 2 * CARRIER * soft)
    return np.asarray(fit.keys @ basis + slopes(others, length) @ others)


def _slice_along(g: Differences, keys: Array, soft: float) -> SliceFit:
    """A slice along the keys, where a step scores √d times more, so that faint heads part too."""
    H, d = keys.shape
    basis = np.linalg.qr(np.vstack([keys, g.rng.standard_normal((FREE, d))]).T)[0].T
    inner, count = keys @ basis.T, 2 * (H + 2) * (H + FREE + 1) + 100
    dual, free = directions(inner, g.findings.precision)
    full = 2.5 / distinct_lengths(keys, dual)  # the step that turns a head, and no other
    longest = min(
        max(CARRIER * soft, min(np.median(full), 30 * soft)), 0.7 * g.access.domain.radius
    )
    # Where the domain keeps heads faint, a step turns only a few, and so turns them further.
    few = float(np.clip((longest / np.median(full)) ** 2, 2, H))
    turned = ((g.rng.random((count, H)) < few / H) + 0.2) / 1.2
    reach = np.minimum(full, longest / np.sqrt(few)) / lengths(dual).clip(min=1)
    steps = reach * turned * g.rng.standard_normal((count, H)) @ dual
    # Heads that are alike are turned together too, since their difference shows on the curve.
    steps += (
        1.5
        * g.rng.standard_normal((count, 1))
        * np.linalg.pinv(inner, rcond=0.1).sum(axis=1)
        * (lengths(dual).max() > 3)
    )
    steps += min(soft, longest / 3) / 2 * g.rng.standard_normal((count, len(free))) @ free
    return SliceFit(Slice.ask(g, basis, steps), inner).descended(40, 0.99)
