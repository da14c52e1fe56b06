"""Finding an oracle that clips its inputs, which is attention only within that limit."""

import numpy as np

from headwise.arrays import Array, norm
from headwise.oracle.gateway import Gateway

LADDER = 4.0 ** np.arange(-4, 11)
SHARP = 0.04  # a LayerNorm or a tanh also levels off, but rounds the corner by 0.2 or more


def clipping_limit(gateway: Gateway) -> float:
    """The largest entry that passes unclipped, a little low; infinite if no clipping shows."""
    if gateway.domain.limited:
        return np.inf
    return min(_limit(gateway, sign * np.ones((1, 1, gateway.dim))) for sign in (1, -1))


def _limit(gateway: Gateway, signs: Array) -> float:
    def answers(*sizes: float) -> Array:
        X = np.concatenate([size * signs for size in sizes])
        return gateway.ask_unchecked(X).reshape(len(sizes), -1)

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
