"""LayerNorm and RMSNorm, before the attention or after its residual."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from headwise.arrays import Array, dots


@dataclass(frozen=True, eq=False)
class Norm:
    """The map x ↦ gain · y / √(mean(y²) + eps) + bias.

    For the kind "layer", y is x less its mean, and for "rms" it is x. A norm "before" acts on the
    tokens that the heads see. A norm "after" acts on the output, with the skip and the offset.
    """

    kind: Literal["layer", "rms"]
    where: Literal["before", "after"]
    eps: float
    gain: Array
    bias: Array

    @classmethod
    def plain(
        cls, kind: Literal["layer", "rms"], where: Literal["before", "after"], eps: float, dim: int
    ) -> "Norm":
        """With a gain of one and no bias."""
        return cls(kind, where, eps, np.ones(dim), np.zeros(dim))

    def centred(self, x: Array) -> Array:
        """The part of each row that the norm sees."""
        return np.asarray(x - x.mean(axis=-1, keepdims=True)) if self.kind == "layer" else x

    def normalised(self, x: Array) -> Array:
        """The norm's output without its gain and bias."""
        y = self.centred(x)
        return np.asarray(y / np.sqrt(dots(y, y)[..., None] / y.shape[-1] + self.eps))

    def __call__(self, x: Array) -> Array:
        return np.asarray(self.gain * self.normalised(x) + self.bias)
