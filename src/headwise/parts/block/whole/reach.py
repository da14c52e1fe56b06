"""Reaching a block's network with single tokens, once the attention's values are known.

On one token x the attention half gives h = x + N(x)·Σv + c, where N is the plain norm and c the
offset. So a token can be chosen for any wanted input of the network.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from headwise.arrays import Array, dots, norm, rms
from headwise.models.attention import unwrap
from headwise.models.block import Block
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.oracle.access import Access

PAST_EPS = 300  # tokens this many times the root of eps are normalised as if it were zero
PAST_GAIN = 8  # a token this many times what the block adds to it sets the network's input
ROWS = 16


@dataclass(frozen=True, eq=False)
class Reach:
    before: Norm
    summed: Array  # Σv
    offset: Array
    parallel: bool
    size: float  # of the tokens' entries. A larger one makes their rounding louder.

    @classmethod
    def of(cls, layer: Layer, parallel: bool, added: float) -> Self:
        """`added` is the length of what the block adds to a token."""
        assert layer.norm
        summed = sum((head.v.dense() for head in layer.heads), np.zeros(layer.skip.shape))
        summed, root = layer.norm.centred(summed.T).T, np.sqrt(layer.dim)
        radius = np.abs(np.linalg.eigvals(summed)).max()
        sizes = PAST_GAIN * norm(summed) / root, 2 * radius, PAST_GAIN / 2 * added / root
        size = max(PAST_EPS * np.sqrt(layer.norm.eps), *sizes)
        return cls(layer.norm, summed, layer.offset, parallel, size)

    @classmethod
    def into(cls, block: Block) -> Self:
        X = np.random.default_rng(0).standard_normal((ROWS, 1, block.dim))
        added = max(rms(block(X) - X[:, 0]), norm(block.attention.offset))
        return cls.of(unwrap(block.attention), block.parallel, added)

    def half(self, x: Array) -> Array:
        return np.asarray(x + self.before.normalised(x) @ self.summed + self.offset)

    def entering(self, x: Array) -> Array:
        """What the network's norm is given."""
        return x if self.parallel else self.half(x)

    def answers(self, access: Access, Z: Array) -> Array:
        """What the network adds, where its normalised input is Z."""
        parts = map(self.tokens, np.split(Z, range(count := access.chunk(1), len(Z), count)))
        return np.vstack([access.ask(x[:, None]) - self.half(x) for x in parts])

    def tokens(self, Z: Array, offsets: Array | None = None) -> Array:
        """Tokens of this size, for which the network's input is a multiple of Z."""
        if self.parallel:
            return self.size * Z
        along, start = (
            Z @ self.inverse,
            (self.offset if offsets is None else offsets) @ self.inverse,
        )
        u, v = self.before.centred(along), self.before.centred(start)
        spare = dots(v, v) - Z.shape[-1] * (self.size**2 - self.before.eps)
        root = np.sqrt(np.maximum(dots(u, v) ** 2 - dots(u, u) * spare, 0))
        return np.asarray(((dots(u, v) + root) / dots(u, u))[..., None] * along - start)

    @cached_property
    def inverse(self) -> Array:
        """From h − c to x, for tokens that the norm divides by `size`."""
        return np.linalg.inv(np.eye(len(self.summed)) + self.summed / self.size)

    def resized(self, size: float) -> Self:
        return replace(self, size=size)
