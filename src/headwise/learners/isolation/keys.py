"""Rough keys: near its jump, and at the right radius, a head is the only one that is not linear."""

import numpy as np

from headwise.arrays import Array, lengths
from headwise.errors import Setback
from headwise.learners.isolation.jumps import Jumps
from headwise.learners.isolation.pairs import Pairs, score, share, slopes

BACK = 1000  # score units behind a jump, where there is room: no step brings the head back on


def rough_keys(g: Pairs, jumps: Jumps) -> Array:
    """Each head's k_h(q), (H, d), to a relative error of a few times 1/sharpness."""
    d, H = len(g.q), len(jumps.angles)
    if not H:
        return np.empty((0, d))
    centre = jumps.at(jumps.angles)
    step = jumps.at(jumps.angles + np.pi / 2) / g.sharpness
    back = np.minimum(jumps.gaps() * g.sharpness / 3, BACK)[:, None] * step

    def rise(u: Array, back: Array, copies: int = 1) -> Array:
        # A second difference removes the other heads, and leaves this one's value × weight.
        return np.asarray(np.diff(g(np.stack([u - 2 * back, u - back, u]), copies), 2, axis=0)[0])

    jump = rise(jumps.radius * (centre + step), jumps.radius * back) / jumps.radius
    if not lengths(jump).all():
        raise Setback("a jump in the answers cannot be found again")

    def weight(which: Array, radius: Array, steps: float, copies: int = 1) -> Array:
        r = radius[:, None]
        return share(
            rise(r * (centre + steps * step)[which], r * back[which], copies) / r, jump[which]
        )

    # Bisect for the radius at which one step from the jump gives a score of about one.
    radius, which = np.empty(H), np.arange(H)
    low = np.log(np.maximum(100 * g.findings.floor / lengths(jump), 1e-20 * jumps.radius))
    high = np.full(H, np.log(jumps.radius))
    for _ in range(10):
        middle = (low + high) / 2
        s = score(weight(which, np.exp(middle), 1))
        soft = (s > 0.7) & (s < 3)
        radius[which[soft]] = np.exp(middle[soft]) / s[soft]
        low, high = np.where(s > 1, low, middle)[~soft], np.where(s > 1, middle, high)[~soft]
        which = which[~soft]
        if not len(which):
            break
    else:
        raise Setback("a jump in the answers does not soften into a softmax on smaller tokens")

    # Two tokens cannot tell (k, v) from (−k, −v). A third moves the score by ln 2 against k.
    every = np.arange(H)
    start = score(weight(every, radius, 0))
    shift = (start - score(weight(every, radius, 0, copies=2))) / np.log(2)
    if np.any(np.abs(np.abs(shift) - 1) > 0.2):
        raise Setback("a jump in the answers is not one head's softmax")

    def key(h: int) -> Array:
        u, behind = radius[h] * centre[h], radius[h] * back[h]
        size = radius[h] / g.sharpness
        drift = g(u - behind) - g(u - 2 * behind)

        def read(which: Array, fraction: Array) -> Array:
            moved = u + size * fraction[:, None] * g.basis[which]
            return score(share(g(moved) - g(moved - behind) - drift, radius[h] * jump[h]))

        return np.asarray(np.sign(shift[h]) * slopes(read, np.full(d, start[h])) @ g.basis / size)

    return np.array([key(h) for h in range(H)])
