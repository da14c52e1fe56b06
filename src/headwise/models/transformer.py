"""The public Transformer: a checked, read-only view of a `Network`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import real_array, tokens, whole_digits
from headwise.arrays import Array, read_only
from headwise.extras import require
from headwise.models.attention import Attention, unwrap, wrap
from headwise.models.base import Model
from headwise.models.files import Format, Stored
from headwise.models.layer import Layer
from headwise.models.network import Network, largest_gap
from headwise.models.precise import PreciseOracle
from headwise.precision import balls, mpfs, working

if TYPE_CHECKING:
    from headwise.models.torch_modules import TransformerModule


class Transformer(Model):
    """Attention and then a bias-free ReLU network, read at the last token q::

        output = Σ_j w[j] · relu(Σ_h B[j, h] · a_h + skip[j] · q)

    a_h is head h's weighted mean token. W is (H, d, d), B (m, H, d), w (m,) and skip (m, d).
    `compare`, `distance` and a result's `uncertainty` speak only of the heads of its `odd_part()`.

    >>> model = Transformer(W=[[[0.0]]], B=[[[1.0]]], w=[2.0])  # twice the mean, if positive
    >>> model([[[1.0], [2.0]], [[1.0], [-2.0]]])
    array([3., 0.])
    """

    _format = Format("headwise.transformer", newest=1, vectors=("w",))

    def __init__(
        self, W: ArrayLike, B: ArrayLike, w: ArrayLike, *, skip: ArrayLike | None = None
    ) -> None:
        W, B, w = real_array("W", W), real_array("B", B), real_array("w", w)
        if W.ndim != 3:
            raise ValueError(f"W must have shape (heads, dim, dim), not {W.shape}")
        if w.ndim != 1 or not len(w):
            raise ValueError(f"w must have shape (units,), with one unit or more, not {w.shape}")
        if B.shape != (shape := (len(w), *W.shape[:2])):
            raise ValueError(f"B must have shape {shape}, not {B.shape}")
        skip = np.zeros(shape[::2]) if skip is None else real_array("skip", skip)
        if skip.shape != shape[::2]:
            raise ValueError(f"skip must have shape {shape[::2]}, not {skip.shape}")
        self._network = Network(unwrap(Attention(W, B.transpose(1, 2, 0), skip=skip.T)), w)

    @property
    def units(self) -> int:
        return len(self._network.w)

    @property
    def W(self) -> Array:
        return wrap(self._network.layer).W

    @property
    def B(self) -> Array:
        return wrap(self._network.layer, scalar=False).v.transpose(2, 0, 1)

    @property
    def w(self) -> Array:
        return read_only(self._network.w)

    @property
    def skip(self) -> Array:
        return read_only(self._network.layer.skip.T)

    def __call__(self, X: ArrayLike) -> Array:
        """The last token's output for each sequence: (batch, n, dim) to (batch,)."""
        return self._network(tokens(X, self.dim))

    def __repr__(self) -> str:
        sizes = f"dim={self.dim}, heads={self.heads}, units={self.units}"
        return "\n".join([f"Transformer({sizes})", *self.caveats])

    def odd_part(self) -> Attention:
        """T(X) − T(−X): the same heads, with the effective values Σ_j w[j] · B[j, h]."""
        return wrap(self._attention())

    def oracle(self, digits: int = 180) -> PreciseNetwork:
        """The same function, answering in `mpmath.mpf` rounded to `digits`."""
        inner = PreciseOracle(self._network.layer, whole_digits(digits), scalar=False)
        return PreciseNetwork(inner, self._network.w, self.dim)

    def to_torch(self, causal: bool = True) -> TransformerModule:
        """A float64 torch module that maps (batch, n, dim) to every position's output."""
        require("torch")
        from headwise.models.torch_modules import TransformerModule

        return TransformerModule(self._network, causal)

    def _attention(self) -> Layer:
        return self._network.layer.projected(self._network.w[:, None])

    def _other_parts(self) -> dict[str, int]:
        return {"units": self.units}

    def _output_gap(self, other: Self) -> float:
        return largest_gap(self._network, other._network)

    def _stored(self) -> Stored:
        return Stored(self._format, 1, self._network.layer, False, {"w": self._network.w})

    @classmethod
    def _restored(cls, stored: Stored) -> Transformer:
        return wrap_network(Network(stored.layer, stored.vectors["w"]))


@dataclass(frozen=True)
class PreciseNetwork:
    inner: PreciseOracle
    w: Array
    dim: int

    def __call__(self, X: ArrayLike) -> Array:
        inputs = self.inner.balls(tokens(X, self.dim, long=True))
        with working(self.inner.digits):
            outputs = ((inputs + np.abs(inputs)) * balls(self.w / 2)).sum(axis=1)
        return mpfs(outputs, self.inner.digits)


def unwrap_network(model: object) -> Network:
    if not isinstance(model, Transformer):
        raise TypeError(f"expected a headwise.Transformer, not {type(model).__name__}")
    return model._network


def wrap_network(network: Network) -> Transformer:
    model = Transformer.__new__(Transformer)
    model._network = network
    return model
