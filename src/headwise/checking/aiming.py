"""Queries that turn one head from off to on, and leave the others alone."""

import numpy as np
from scipy.special import expit

from headwise.arrays import Array, dots, lengths
from headwise.models.layer import Layer
from headwise.models.response import query_scale

AIMS = 8
SCORES = np.array([-6.0, 0, 6]) + np.log(2)  # off, even and on, against two copies of q
AIMED_QUERIES = AIMS * len(SCORES)
CANDIDATES = 8 * AIMS


class Aimer:
    def __init__(self, layer: Layer, rng: np.random.Generator) -> None:
        self._heads, self._rng = layer.heads, rng
        self._q = rng.standard_normal((CANDIDATES, layer.dim))
        self._turned = [head.W.T.after(self._q) for head in layer.heads]

    def aim(self, h: int, radius: float) -> Array | None:
        """Sequences (3, AIMS, 3, d) with scores of about `radius`, or None if none isolate h."""
        head, d = self._heads[h], self._q.shape[1]
        scale = query_scale(head)
        every = [scale * Wq + x.bias for x, Wq in zip(self._heads, self._turned, strict=True)]
        keys = every[h]
        along = keys / dots(keys, keys)[:, None]
        u = radius * self._rng.standard_normal(keys.shape) / lengths(keys)[:, None]
        u = u - dots(u, keys)[:, None] * along + SCORES[:, None, None] * along
        own, size = lengths(head.v.after(u[1])), lengths(u[1])

        interference, moved = own.copy(), np.zeros(CANDIDATES)
        for other, other_keys in zip(self._heads, every, strict=True):
            if other is not head:
                weight = expit(dots(u, other_keys) - np.log(2))
                moved = np.maximum(moved, np.ptp(weight, axis=0))
                # A soft head adds its own score's error, which grows with the radius.
                soft = (weight * (1 - weight)).max(axis=0) * lengths(other_keys) * size
                interference += soft * size * other.v.norm / np.sqrt(d)
        with np.errstate(all="ignore"):
            quality = np.nan_to_num(np.minimum(own, np.median(own)) * own / interference) * (
                moved < 0.25
            )
        best = np.argsort(-quality)[:AIMS]
        if d == 1 or not quality[best].all():
            return None
        q = scale * self._q[best]
        return np.stack(np.broadcast_arrays(q + u[:, best], q, q), axis=2)
