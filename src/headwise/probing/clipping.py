"""Finding an oracle that clips its inputs, which is attention only within that limit."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, norm, rms
from headwise.oracle.access import Access
from headwise.probing.findings import Findings

LADDER = 4.0 ** np.arange(-4, 11)
MODERATE = 32
SHARP = 0.04  # a LayerNorm or a tanh also levels off, but rounds the corner by 0.2 or more


def clipping_limit(access: Access) -> float:
    """The largest entry that passes unclipped, a little low; infinite if no clipping shows."""
    if not access.domain.contains(np.full((1, 1, access.dim), 2 * LADDER[-1])):
        return np.inf
    return min(_limit(access, sign * np.ones((1, 1, access.dim))) for sign in (1, -1))


def within_linear_range(access: Access, findings: Findings, rng: np.random.Generator) -> Access:
    """Limit entries to `MODERATE` scales, or less if those overflow or are clipped."""
    signs = rng.choice([-1.0, 1.0], (4, 1, access.dim))
    size = MODERATE * findings.scale
    while size > findings.scale / 2:
        X = access.domain.shrink(size * signs)
        whole, half = np.split(access.ask_unchecked(np.vstack([X, X / 2])), 2)
        if np.isfinite(whole).all() and np.isfinite(half).all():
            noise = findings.expected_noise(np.array(rms(whole)))
            if rms(whole - 2 * half + findings.offset) < 30 * noise:
                break
        size /= np.sqrt(2)
    return access.within(replace(access.domain, entry=min(access.domain.entry, float(size))))


def _limit(access: Access, signs: Array) -> float:
    def answers(*sizes: float) -> Array:
        X = np.concatenate([size * signs for size in sizes])
        return access.ask_unchecked(X).reshape(len(sizes), -1)

    zero, far, farther = answers(0, LADDER[-1], 2 * LADDER[-1])
    if not np.isfinite([zero, far, farther]).all():
        return np.inf
    if norm(farther - far) >= SHARP * norm(level := far - zero):
        return np.inf
    shares = (answers(*LADDER) - zero) @ level / (level @ level)
    if not len(rising := np.flatnonzero((shares > 0.1) & (shares < 0.7))):
        return np.inf
    limit = float(LADDER[rising[-1]] / shares[rising[-1]])
    corner = answers(0.9 * limit, 1.05 * limit) - zero - np.outer([0.9, 1], level)
    return 0.9 * limit if norm(corner) < SHARP * norm(level) else np.inf
