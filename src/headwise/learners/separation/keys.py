"""Each head's key at q: on a random slice, then along every direction, then on the keys' span."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from headwise.arrays import Array, lengths, norm, orthonormal, svd, unit
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.learners.separation.carriers import find_carrier
from headwise.learners.separation.growth import AT_NOISE, FINE, better, search
from headwise.learners.separation.many_keys import find_many_keys
from headwise.learners.separation.patterns import SHARE, centring, directions, distinct_lengths
from headwise.learners.separation.slices import COPIES, Keys, Slice, SliceFit

TOGETHER = 24  # heads that may be fitted together, since a step costs the fifth power of this
FIRST_WIDTH, FIRST_STEPS = 6, 400  # the first slice is small, so that the search is quick
MOST_PAIRS = 16  # of coarse answers averaged for each query
FEWEST = 1000  # steps along faint keys, whose curves are slight
FREE = 2  # directions beyond one for each head, which leave room for a step that no head scores
MORE = 2  # heads that a slice along the keys may add, where each one is costly
MISSED = 1e-2  # the most that heads which the first slice missed can add to the answers
ROUNDS = 3  # of reading the keys, should a slice along them show more heads
UNIFORM = 1e-3  # a head with scores below this, and lost in the noise, is taken to have none
CARRIER = 3  # its length over the soft one. Its own score is zero, but is rounded all the same.
KEY_SPREAD = 0.8  # of the sharpest head's scores on the steps that are read
OPPOSED = 8  # steps that also go the other way, whose mean is a reading at zero


def find_keys(g: Differences, soft: float, first: SliceFit | None = None) -> Keys:
    """`soft` is the length of a random step that scores about one.

    `first` is a slice to start from, if one has been asked already.
    """
    try:
        return keys_together(g, soft, first)
    except Setback:
        if not may_be_many(g):
            raise
    return find_many_keys(g, soft, find_carrier(g, soft).step)


def may_be_many(g: Differences) -> bool:
    """Whether there is room for more heads than can be fitted together, and they could be read."""
    return min(g.linear.shape) > 2 * TOGETHER and not g.findings.coarse


def keys_together(g: Differences, soft: float, first: SliceFit | None) -> Keys:
    d, radius, most = len(g.q), g.reach, most_heads(g)
    if g.findings.coarse:  # and heads that the domain keeps faint are read with more noise
        g = g.averaged(2 * int(np.clip((soft / radius) ** 2, 1, MOST_PAIRS)))
    fit = search(first or _random_slice(g, soft), most, soft, g.rng)
    for _ in range(ROUNDS):
        require_explained(fit)
        if not (count := len(fit.keys)):
            fit = _with_signs(fit)
            break
        # The carrier is a poor one at first, but good enough to show where the keys lie.
        along = _slice_along(g, _read_keys(g, fit, soft), soft).descended(40, 0.99)
        require_explained(along, MISSED)
        fit = _with_signs(search(along, min(most, count + MORE), soft, g.rng))
        if len(fit.keys) <= count:
            break
    require_explained(fit)
    if not len(fit.keys):
        return Keys(np.empty((0, d)), np.empty(0))
    # A wild first reading leaves its whole error along one step, which would now saturate a head.
    keys, shifts = _read_keys(replace(g, basis=g.basis.T), fit, soft)
    lost = min(AT_NOISE * 3 * g.findings.precision, UNIFORM) * np.sqrt(d) / min(soft, radius)
    seen = lengths(keys) > lost
    return Keys(keys * seen[:, None], np.where(seen, shifts, -np.log(COPIES) * g.shifted))


def _with_signs(fit: SliceFit) -> SliceFit:
    """The fit with its keys' signs settled, and with a uniform head only if it needs one."""
    if not fit.data.linear:
        return fit
    signed = fit.with_signs()
    without = SliceFit(signed.data, signed.keys[:-1]).descended(*FINE)
    return signed.descended(*FINE) if better(fit, without, 1) else without


def most_heads(g: Differences) -> int:
    d, k = g.linear.shape
    return int(min(TOGETHER, d - FREE, k))


def require_explained(fit: SliceFit, share: float = 0) -> None:
    """The fit must be at the noise, or leave no more than this share of the answers."""
    if (misfit := fit.over_noise) > AT_NOISE and fit.misfit > share * norm(fit.data.target):
        raise Setback(
            f"the best fit, of {len(fit.keys)} heads, stays {misfit:.1e} times above the noise"
        )


def first_steps(width: int, soft: float, radius: float, rng: np.random.Generator) -> Array:
    """Random steps from well below `soft` to well above it."""
    longest = min(6 * soft, radius)
    sizes = np.geomspace(min(soft / 4, longest / 3), longest, FIRST_STEPS)[:, None]
    return np.asarray(sizes * rng.standard_normal((FIRST_STEPS, width)) / np.sqrt(width))


def _random_slice(g: Differences, soft: float) -> SliceFit:
    steps = first_steps(min(FIRST_WIDTH, len(g.q)), soft, g.reach, g.rng)
    return SliceFit.empty(Slice.ask(g, orthonormal(steps.shape[1], len(g.q), g.rng), steps))


def _read_keys(g: Differences, fit: SliceFit, soft: float) -> Keys:
    """The keys on the slice, as the fit has them, and off it, as new queries show them.

    No head scores the carrier c, so the answers to the steps e ± c differ only by c's value times
    the weight σ(e·k_h). The unknown value of e cancels.
    """
    basis, domain, (inner, shifts) = fit.data.basis, g.access.domain, fit.on_slice()
    others = np.linalg.qr(np.vstack([basis, g.basis[len(basis) :]]).T)[0].T[len(basis) :]
    if not len(others):
        return fit.in_full()
    carrier = svd(unit(inner) * np.sqrt(lengths(inner))[:, None], full_matrices=True)[2][-1]
    carrier *= CARRIER * soft
    carrier *= min(domain.room(g.q, sign * carrier @ basis / SHARE) for sign in (1, -1))
    (carried, linear), c = np.split(carrier @ fit.values(), [len(inner)]), carrier @ basis
    base = centring(Keys(inner, shifts), norm(c) / 3, g.findings.precision) @ basis
    base *= len(inner) < len(basis)  # a narrower slice cannot turn the heads one by one
    base *= SHARE * min(domain.room(g.q + x, base / SHARE) for x in (c, -c))

    def slopes(rows: Array, length: float) -> Array:
        steps = length * np.vstack([rows, -rows[:OPPOSED]])
        steps *= min(domain.room(g.q + base + x, steps).min() for x in (c, -c))
        carrying = (g(base + c + steps) - g(base - c + steps)) / 2 - linear.sum(axis=0)
        weights = np.linalg.lstsq(carried.T, carrying.T)[0]
        least = np.clip(g.findings.precision, 1e-5, 1e-2)
        forth, back = np.hsplit(logit(weights.clip(least, 1 - least)), [len(rows)])
        start = (forth[:, : back.shape[1]] + back).mean(axis=1, keepdims=True) / 2
        return np.asarray((forth - start) / norm(steps[0]))

    # The more of the keys that the slice holds, the longer the steps off it can be.
    sharpest = np.sqrt(np.mean(slopes(others[:OPPOSED], soft / 3) ** 2, axis=1).max())
    length = min(KEY_SPREAD / (sharpest or 1e-100), 2 * CARRIER * soft)
    return Keys(inner @ basis + slopes(others, length) @ others, shifts)


def _slice_along(g: Differences, found: Keys, soft: float) -> SliceFit:
    """A slice along the keys, where a step scores √d times more, so that faint heads part too."""
    H, d = (keys := found.vectors).shape
    basis = np.linalg.qr(np.vstack([keys, g.rng.standard_normal((FREE, d))]).T)[0].T
    inner, count = (
        keys @ basis.T,
        max(2 * (H + 2) * (H + FREE + 1) + 100, FEWEST * (soft > g.reach)),
    )
    dual, free = directions(inner, g.findings.precision)
    full = 2.5 / distinct_lengths(keys, dual)  # the step that turns a head, and no other
    longest = min(max(CARRIER * soft, min(np.median(full), 30 * soft)), 0.7 * g.reach)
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
    steps += centring(Keys(inner, found.shifts), longest / 3, g.findings.precision)
    data = Slice.ask(g, basis, steps)
    return SliceFit(data, data.keys_from(found))
