"""The inner form of an attention model: heads as factors, always with an output axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from headwise.arrays import Array, floats
from headwise.models.head import Head
from headwise.models.norms import Norm

OF_BLOCK = (
    "The feed-forward network and the constant offset were not recovered, so the model is the "
    "block's attention half, x + attention(norm(x)), up to a constant."
)
AT_POSITION_ZERO = (
    "The layer has rotary positions, but was seen with every token at position 0, so the model "
    "holds only there."
)
UP_TO = (
    "The layer has a sliding window, or changes its rotary angles, past {:,} tokens, so the model "
    "holds only up to that length."
)


@dataclass(frozen=True, eq=False)
class Layer:
    heads: tuple[Head, ...]
    skip: Array  # (d, k)
    offset: Array  # (k,)
    digits: int | None = None  # if set, the arrays are dense and hold `mpf`; see `precise`
    norm: Norm | None = None  # in the form that `folding.with_norm` gives
    of_block: bool = False  # if so, the block's network and the offset are unknown, and left out
    at_position_zero: bool = False  # if so, it rotates, but was seen and holds only at position 0
    max_length: float = np.inf  # past which the real layer is another function

    @property
    def dim(self) -> int:
        return int(self.skip.shape[0])

    @property
    def outputs(self) -> int:
        return len(self.offset)

    @property
    def rotary(self) -> bool:
        return any(len(head.angles) for head in self.heads)

    @property
    def parts(self) -> list[str]:
        """What it has beside plain heads, in words."""
        return [str(self.norm)] * bool(self.norm) + ["rotary positions"] * self.rotary

    @property
    def caveats(self) -> tuple[str, ...]:
        found = (OF_BLOCK,) * self.of_block + (AT_POSITION_ZERO,) * self.at_position_zero
        return found + (UP_TO.format(self.max_length),) * (self.max_length < np.inf)

    def require_length(self, length: int) -> None:
        if length > self.max_length:
            raise ValueError(f"{length:,} tokens are too many. {self.caveats[-1]}")

    def at_distance(self, distance: int) -> Layer:
        return replace(self, heads=tuple(head.at_distance(distance) for head in self.heads))

    @cached_property
    def rounded(self) -> Layer:
        """The layer in float64. Long numbers matter only for comparing, checking and storing."""
        if self.digits is None:
            return self
        heads = tuple(Head(h.W.rounded, floats(h.bias), h.v.rounded) for h in self.heads)
        skip, offset = floats(self.skip), floats(self.offset)
        return replace(self, heads=heads, skip=skip, offset=offset, digits=None)

    def projected(self, readout: Array) -> Layer:
        """The layer whose outputs are this one's times `readout`, (k, m)."""
        if self.norm and self.norm.where == "after":
            raise ValueError("A layer with a norm after it cannot be read along one direction.")
        heads = tuple(replace(head, v=head.v.times(readout)) for head in self.heads)
        skip, offset = self.skip @ readout, self.offset @ readout
        return replace(self, heads=heads, skip=skip, offset=offset, digits=None)

    def __call__(self, X: Array) -> Array:
        """(batch, n, d) to (batch, k)."""
        seen = self.norm(X) if self.norm and self.norm.where == "before" else X
        y = np.asarray(sum((head(seen) for head in self.heads), X[:, -1] @ self.skip + self.offset))
        return self.norm(y) if self.norm and self.norm.where == "after" else y
