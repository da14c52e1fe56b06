"""Spikes: last tokens that are huge on a few coordinates, and zero elsewhere.

A pre-norm block gives h + network(norm(h)), where h is the last token plus the attention. Beside
a spike the attention cannot move norm(h), so the network adds only a constant. Rounding goes by
coordinate, so the spike's own outputs are lost and the others stay exact.
"""

import numpy as np
from scipy.linalg import hadamard

from headwise.arrays import Array, floats
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.oracle.domain import INSIDE
from headwise.parts.normed import SurfaceDomain, norm_undone

NARROW, WIDE = (16, 8), (8, 64)  # a spike takes one coordinate in so many, and at most so many


def spike_width(dim: int, wide: bool) -> int:
    one_in, most = WIDE if wide else NARROW
    return int(2 ** np.floor(np.log2(np.clip(dim / one_in, 1, most))))


def spike_signs(x: Array) -> Array:
    """A spike near each row, with entries of ±1. Normalising a spike does not change this."""
    x = x - np.median(x, axis=-1, keepdims=True)
    sizes, widest = np.abs(x), spike_width(x.shape[-1], wide=True)
    least = np.partition(sizes, -widest)[..., -widest, None]
    return np.asarray(np.sign(x) * (sizes >= np.maximum(least, sizes.max(-1, keepdims=True) / 2)))


def spanning_spikes(dim: int, wide: bool, rng: np.random.Generator) -> Array:
    """The signs of about `dim` spikes that span every direction evenly.

    The first few cover every coordinate. Wide ones lose more outputs, but dilute a coordinate that
    has outlying weights.
    """
    width = spike_width(dim, wide)
    supports = np.resize(rng.permutation(dim), (-(-dim // width), width))
    signs = np.zeros((len(supports), width, dim))
    np.put_along_axis(signs, supports[:, None], hadamard(width), axis=2)
    return np.asarray(signs.swapaxes(0, 1).reshape(-1, dim) * rng.choice([-1, 1], dim))


def spiked(access: Access, size: float) -> Access:
    """The block with its last token replaced by the nearest spike. The lost outputs are zero."""

    def answers(ask: Ask, X: Array) -> Array:
        X[:, -1] = size * (signs := spike_signs(X[:, -1]))
        return np.where(signs, 0, floats(ask(X)))

    return access.through(answers)


class SpikeDomain(SurfaceDomain):
    """Normalised sequences that end in a spike."""

    def as_last(self, q: Array) -> Array:
        return super().as_last(spike_signs(q))


def inside_block(access: Access, before: Norm, size: float) -> Access:
    """The block on normalised tokens, the last of which is a spike."""
    return normalised(spiked(access, size), before, size)


def normalised(beside_spikes: Access, before: Norm, size: float) -> Access:
    d, longest = beside_spikes.dim, beside_spikes.domain.max_length
    domain = SpikeDomain(d, np.sqrt(d) / INSIDE, max_length=longest, under=before)
    return norm_undone(beside_spikes, before, largest=size).within(domain)
