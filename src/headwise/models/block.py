"""A whole pre-norm block."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import tokens
from headwise.arrays import Array, norm, relative
from headwise.extras import require
from headwise.models.attention import Attention, unwrap, wrap
from headwise.models.base import Model
from headwise.models.canonical import canonical
from headwise.models.feed_forward import FeedForward, after_norm, canonical_network, require_block
from headwise.models.files import Format, Stored
from headwise.models.layer import Layer
from headwise.models.sphere import Sphere

if TYPE_CHECKING:
    from headwise.models.torch_modules import BlockModule


@dataclass(frozen=True, eq=False, repr=False)
class Block(Model):
    """A pre-norm block, read at the last token q::

        h = attention(X)
        output = h + network(q if parallel else h)

    `attention` has a norm before it, and the identity as its skip, which is the residual.

    Answers cannot show the following, so a recovered block fixes them and `compare` ignores them.
    Units come in any order, and those with the same inputs come back as one. Where a unit's inputs
    can trade size with its outputs, they have length one with their bias. Any part of the
    attention's offset that the network does not see counts as the network's.

    >>> from headwise import Norm
    >>> eye, norm = np.eye(4), Norm("rms")
    >>> half = Attention.from_qkv(eye, eye, eye, eye, heads=2, norm=norm, residual=True)
    >>> Block(half, FeedForward(eye, eye, activation="relu", norm=norm))(np.ones((5, 3, 4))).shape
    (5, 4)
    """

    attention: Attention
    network: FeedForward
    parallel: bool = False

    _format: ClassVar[Format] = Format("headwise.block", newest=1, has_network=True)

    def __post_init__(self) -> None:
        require_block(unwrap(self.attention), self.network, self.parallel)

    def __call__(self, X: ArrayLike) -> Array:
        """The last token's output for each sequence: (batch, n, dim) to (batch, dim)."""
        h = self.attention(X := tokens(X, self.dim))
        return np.asarray(h + self.network(X[:, -1] if self.parallel else h))

    def __repr__(self) -> str:
        parts = [
            f"dim={self.dim}, heads={self.heads}",
            *self._attention().parts,
            repr(self.network),
        ]
        return "\n".join(
            [f"Block({', '.join(parts)}{', parallel' * self.parallel})", *self.caveats]
        )

    def to_torch(self, causal: bool = True) -> BlockModule:
        """A float64 torch module that gives every position's output, as `Attention.to_torch`."""
        require("torch")
        from headwise.models.torch_modules import BlockModule

        return BlockModule(self.attention.to_torch(causal), self.network, self.parallel)

    def _attention(self) -> Layer:
        """With the part of its offset that the network sees. No answer shows whose the rest is."""
        layer = unwrap(self.attention)
        return replace(layer, offset=self.network.norm.centred(layer.offset) * (not self.parallel))

    def _wired_network(self) -> tuple[FeedForward, bool]:
        offset = self.network.offset + self.attention.offset - self._attention().offset
        return replace(self.network, offset=offset), self.parallel

    def _canonical(self) -> Block:
        half = wrap(canonical(self._attention()), scalar=False)
        return Block(half, canonical_network(self._wired_network()[0]), self.parallel)

    def _other_parts(self) -> dict[str, int]:
        return {"units": self.network.units}

    def _output_gap(self, other: Self) -> float:
        """Relative to what `other` adds, on sequences of several sizes and at every unit's bend."""
        rng, gaps = np.random.default_rng(0), []
        longest = int(min(64, self._attention().max_length, other._attention().max_length))
        for size, length in (0.01, 3), (1, 1), (1, 8), (1, longest), (100, 3):
            X = size * rng.standard_normal((16, min(length, longest), self.dim))
            gaps.append(relative(norm(self(X) - (y := other(X))), norm(y - X[:, -1])))
        sphere = Sphere(self.dim, self.network.norm.kind == other.network.norm.kind == "layer", rng)
        Z = np.vstack([sphere.aimed(w := x.network._weights()[0], len(w)) for x in (self, other)])
        ours, theirs = (after_norm(x._wired_network()[0], Z) for x in (self, other))
        return max(*gaps, relative(norm(ours - theirs), norm(theirs - theirs.mean(axis=0))))

    def _stored(self) -> Stored:
        layer = unwrap(self.attention)
        return Stored(self._format, 1, layer, False, network=self.network, parallel=self.parallel)

    @classmethod
    def _restored(cls, stored: Stored) -> Block:
        assert stored.network
        return cls(wrap(stored.layer, scalar=False), stored.network, stored.parallel)
