"""LayerNorm and RMSNorm, before the attention or after its residual."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import real_array
from headwise.arrays import Array, dots, read_only

Kind = Literal["layer", "rms"]
Place = Literal["before", "after"]

KINDS = {"layer": "LayerNorm", "rms": "RMSNorm"}
PLACES = {"before": "before the attention", "after": "after the residual"}


@dataclass(frozen=True, eq=False, init=False)
class Norm:
    """The map x ↦ gain · y / √(mean(y²) + eps) + bias.

    For the kind "layer", y is x less its mean, and for "rms" it is x. A norm "before" acts on the
    tokens that the heads see. A norm "after" acts on the output, with the skip and the offset.
    `gain` and `bias` are vectors or numbers. None means a gain of one, or no bias.

    A model folds the gain and bias of a norm before into its heads, which under a LayerNorm have a
    mean of zero along each axis that meets a token. A norm after hides the size of its input, so v,
    the skip and the offset are scaled, and eps with them, until the residual is the identity, or
    else to the identity's norm. Under a LayerNorm they have a mean of zero along the outputs.

    >>> Norm("rms", "before", eps=0, gain=[1, 2])(np.array([3.0, -3.0]))
    array([ 1., -2.])
    """

    kind: Kind
    where: Place
    eps: float
    gain: Array
    bias: Array

    def __init__(
        self,
        kind: Kind,
        where: Place = "before",
        eps: float = 1e-5,
        gain: ArrayLike | None = None,
        bias: ArrayLike | None = None,
    ) -> None:
        if kind not in tuple(KINDS):
            raise ValueError(f'a norm\'s kind must be "layer" or "rms", not {kind!r}')
        if where not in tuple(PLACES):
            raise ValueError(f'where must be "before" or "after", not {where!r}')
        if (number := real_array("eps", eps)).ndim or number < 0:
            raise ValueError(f"eps must be a number that is not negative, not {eps!r}")
        gain, bias = _vector("gain", gain, 1), _vector("bias", bias, 0)
        if gain.ndim and bias.ndim and len(gain) != len(bias):
            raise ValueError(f"the gain has {len(gain)} entries, but the bias has {len(bias)}")
        vars(self).update(kind=kind, where=where, eps=float(number), gain=gain, bias=bias)

    def __str__(self) -> str:
        return f"{KINDS[self.kind]} {PLACES[self.where]} (eps {self.eps:.3g})"

    @classmethod
    def plain(cls, kind: Kind, where: Place, eps: float, dim: int) -> "Norm":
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


def _vector(name: str, value: ArrayLike | None, default: float) -> Array:
    array = real_array(name, default if value is None else value)
    if array.ndim > 1:
        raise ValueError(f"{name} must be a vector or a number, but has shape {array.shape}")
    return read_only(array)
