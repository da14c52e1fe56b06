"""A block's eps, which single tokens cannot show, since the feed-forward network acts on them.

Huge tokens land on the sphere whatever eps is, so the heads are first fitted on a slice of that.
Smaller tokens then agree with those heads at the true eps alone.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from headwise.arrays import dots, lengths, norm, unit
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.learners.separation.carriers import find_carrier
from headwise.learners.separation.growth import FINE, ROUGH, search
from headwise.learners.separation.keys import (
    FIRST_WIDTH,
    first_steps,
    keys_together,
    may_be_many,
    most_heads,
    require_explained,
)
from headwise.learners.separation.many_keys import find_many_keys
from headwise.learners.separation.slices import Keys, Slice, SliceFit
from headwise.models.norms import Norm

DEPTHS = 0.03, 0.7  # below the surface, over a token's distance from the spike
SECANTS = 6  # the most steps in eps at each depth
FIRST_STEP = 0.03  # in the logarithm of eps


def eps_and_keys(
    site_with: Callable[[Norm], Differences], guessed: Differences, soft: float, rough: Norm
) -> tuple[Norm, Differences, Keys]:
    """The norm with its true eps, the site under it, and the keys. `guessed` assumes `rough`."""

    def norm_with(change: float) -> Norm:
        return replace(rough, eps=rough.eps * np.exp(change))

    try:
        before, fit = find_eps(guessed, soft, rough)
        keys = keys_together(at := site_with(before), soft, fit)
        # A slice that miscounts the heads leaves errors in eps and the keys, above fine noise.
        if keys.vectors.any(axis=1).sum() != len(fit.keys) and not at.findings.coarse:
            before, fit = find_eps(guessed, soft, rough, keys)
            keys = keys_together(at := site_with(before), soft, fit)
    except Setback:
        if not may_be_many(guessed):
            raise
        # Only at the true eps do a carrier's answers cancel against that of the site's centre.
        carrier = find_carrier(guessed, soft, lambda change: site_with(norm_with(change)))
        before, at = norm_with(carrier.setting), carrier.g
        keys = find_many_keys(at, soft, carrier.step)
    return before, at, keys


def find_eps(
    g: Differences, soft: float, rough: Norm, known: Keys | None = None
) -> tuple[Norm, SliceFit]:
    """The norm with its true eps, and the heads on the slice.

    The site `g` assumes `rough`. The search for the heads starts from any keys that are `known`.
    """
    d, radius = len(g.q), np.sqrt(len(g.q))
    width = min(FIRST_WIDTH, d - 1)
    basis = np.linalg.qr(np.vstack([g.q, rough.centred(g.basis[: width - 1])]).T)[0].T
    basis[0], centre = unit(g.q), norm(g.q) * np.eye(width)[0]
    across = first_steps(width - 1, soft, 0.8 * radius, g.rng)
    # Where the heads are faint, the centre is far from the spike, and so are the tokens.
    surface = radius * unit(np.column_stack([np.full(len(across), centre[0]), across]))
    data = Slice.ask(g, basis, surface - centre)
    fit = SliceFit(data, data.keys_from(known)).descended(*FINE) if known else SliceFit.empty(data)
    fit = search(fit, most_heads(g), soft, g.rng)
    require_explained(fit)

    def at(change: float, data: Slice, near: SliceFit) -> SliceFit:
        """The fit if the logarithm of eps is so much above the rough one's."""
        sent = data.steps[:, :width] + centre
        square = np.minimum(dots(sent, sent)[:, None] / d, 1)
        true = sent / np.sqrt(square + np.exp(change) * (1 - square))
        moved = replace(data, steps=np.hstack([true - centre, data.steps[:, width:]]))
        return SliceFit(moved, moved.keys_from(near.in_full())).descended(*ROUGH)

    change = 0.0
    for depth in DEPTHS:
        below = depth * g.rng.random(len(across)) * np.minimum(lengths(across) / radius, 1)
        below[::2] = 0
        data = Slice.ask(g, basis, surface * (1 - below[:, None]) - centre)
        fit, step = at(change, data, fit), FIRST_STEP
        for _ in range(SECANTS):
            other = at(change + step, data, fit)
            slope = (other.residual - fit.residual) / step
            if other.misfit < fit.misfit:
                fit, change = other, change + step
            step = float(np.clip(-np.vdot(slope, fit.residual) / (norm(slope) ** 2 or 1), -1, 1))
            if abs(step) * norm(slope) <= fit.misfit / len(below):
                break
    return replace(rough, eps=rough.eps * np.exp(change)), fit.descended(*FINE)
