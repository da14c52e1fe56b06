"""Choosing the last token, and the length of step at which the heads turn."""

from dataclasses import replace

import numpy as np

from headwise.arrays import norm, unit
from headwise.learners.scores.differences import Differences

LADDER = 3.0 ** np.arange(-5, 5)  # lengths of step, around the last token's
LINEAR = 0.25  # a bend below this still grows in proportion to the scores
FAINTEST = 1e-2
STEP_OVER_Q = 6  # the last token's own value is rounded too, so it should be the shorter
STEP_SHARE, Q_SHARE = 0.2, 0.6  # of the domain's radius, which leaves room to turn weaker heads


def choose_last_token(g: Differences) -> tuple[Differences, float]:
    """`g` at a random q of a good length, and the length of a random step that scores about one."""
    d, radius = len(g.q), g.access.domain.radius
    direction, usual = unit(g.rng.standard_normal(d)), g.findings.scale * np.sqrt(d)
    length = min(usual / 2, Q_SHARE * radius)
    for last in (False, True):
        g = replace(g, q=g.access.domain.project(length * direction / Q_SHARE) * Q_SHARE)
        soft = soft_length(g)
        if not last:
            product = soft * norm(g.q)  # which stays the same, unless biases make up the keys
            wanted = max(np.sqrt(product / STEP_OVER_Q), product / (STEP_SHARE * radius))
            length = min(wanted, Q_SHARE * radius, LADDER[-1] * usual)
    return g, soft


def soft_length(g: Differences) -> float:
    """The even part of g, over its odd part, is about half the scores while those are small."""
    u = norm(g.q) * LADDER[:, None, None] * unit(g.rng.standard_normal((3, len(g.q))))
    u *= np.minimum(*(g.access.domain.room(g.q, sign * u) for sign in (1, -1)))[..., None]
    sizes, kept = np.unique([norm(x) / np.sqrt(len(x)) for x in u], return_index=True)
    forth, back = g(u[kept]), g(-u[kept])
    bends = np.array([norm(a + b) / (norm(a - b) or 1) for a, b in zip(forth, back, strict=True)])
    # Short steps bend by their noise, so the longest one that is nearly linear is used.
    rung = np.flatnonzero(bends <= max(LINEAR, bends.min()))[-1]
    # With no bend at all, a free domain would let the steps grow without end.
    least = FAINTEST if g.access.domain.contains(g.q + 100 * u[-1]) else g.findings.precision
    return float(sizes[rung] * 0.45 / max(bends[rung], least))
