"""The public model: a checked, read-only view of a `Layer`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
from mpmath import mp
from numpy.typing import ArrayLike

from headwise.arguments import (
    Seed,
    optional_whole,
    real_array,
    tokens,
    tolerance,
    whole,
    whole_digits,
)
from headwise.arrays import Array, dyadic, read_only
from headwise.extras import require
from headwise.models.base import Model
from headwise.models.canonical import canonical
from headwise.models.files import Format, Stored, oldest_version
from headwise.models.folding import with_norm
from headwise.models.head import Head
from headwise.models.layer import AT_POSITION_ZERO, Layer
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm
from headwise.models.precise import PreciseOracle
from headwise.models.projections import Pairing, from_projections, joined
from headwise.precision import FLOAT_DIGITS, MAX_DIGITS, balls, digits_held, mpfs

if TYPE_CHECKING:
    from headwise.models.torch_modules import AttentionModule


class Attention(Model):
    """Multi-head softmax attention, read at the last token q of x_1..x_n::

        score[h, i] = x_i · (W[h] @ q + query_bias[h])
        output      = Σ_h Σ_i softmax(score[h])[i] · (x_i @ v[h]) + q @ skip + offset

    W is (H, d, d) and query_bias (H, d). For a scalar output v is (H, d), skip (d,) and
    offset a number; for k outputs they are (H, d, k), (d, k) and (k,). None means zeros.
    Arrays that hold `mpmath.mpf` make a high-precision model, which answers in them too.

    With a `norm` before, the heads see normalised tokens and the skip sees the raw one. A norm
    after acts on the output. The model keeps the same function in the one form that answers can
    identify, so its arrays may differ from those given: see `Norm`. `from_qkv` can add rotary
    positions. A model is read-only, has its arguments as attributes, and is itself an oracle.

    >>> model = Attention(W=[[[0.0]]], v=[[2.0]])  # twice the mean token
    >>> model([[[1.0], [2.0]]])
    array([3.])
    """

    _format = Format("headwise.attention", newest=4)

    def __init__(
        self,
        W: ArrayLike,
        v: ArrayLike,
        *,
        query_bias: ArrayLike | None = None,
        skip: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        norm: Norm | None = None,
    ) -> None:
        W, v = real_array("W", W, long=True), real_array("v", v, long=True)
        if W.ndim != 3 or W.shape[1] != W.shape[2] or W.shape[1] == 0:
            raise ValueError(f"W must have shape (heads, dim, dim), not {W.shape}")
        H, d, _ = W.shape
        if v.ndim not in (2, 3) or v.shape[:2] != (H, d) or 0 in v.shape[2:]:
            raise ValueError(f"v must have shape ({H}, {d}) or ({H}, {d}, k), not {v.shape}")
        tail = v.shape[2:]
        parts = [
            W,
            v,
            _optional("query_bias", query_bias, (H, d)),
            _optional("skip", skip, (d, *tail)),
            _optional("offset", offset, tail, broadcast=True),
        ]
        digits = None
        if any(part.dtype == object for part in parts):
            parts = [balls(part) for part in parts]
            digits = min(max(mp.dps, FLOAT_DIGITS + 1, *map(digits_held, parts)), MAX_DIGITS)
            parts = [mpfs(part) for part in parts]
        W, v, biases, skip, offset = parts
        heads = (Head(Matrix(W[h]), biases[h], Matrix(v[h].reshape(d, -1))) for h in range(H))
        layer = Layer(tuple(heads), skip.reshape(d, -1), offset.reshape(-1), digits)
        self._layer = layer if norm is None else with_norm(layer, norm)
        self._scalar = not tail

    @classmethod
    def from_qkv(
        cls,
        q: ArrayLike,
        k: ArrayLike,
        v: ArrayLike,
        o: ArrayLike,
        heads: int,
        *,
        kv_heads: int | None = None,
        scale: float | None = None,
        q_bias: ArrayLike | None = None,
        k_bias: ArrayLike | None = None,
        v_bias: ArrayLike | None = None,
        o_bias: ArrayLike | None = None,
        norm: Norm | None = None,
        residual: bool = False,
        angles: ArrayLike | None = None,
        pairing: Pairing = "halves",
    ) -> Attention:
        """The model of a module's four projections, each stored (out, in) as in `nn.Linear`.

        Consecutive heads share each of the `kv_heads` keys and values; if None, k's shape gives
        the count. `scale` multiplies the scores, and is 1/√(a head's width) if None. `residual`
        adds the last token to the output, ahead of a norm after.

        `angles`, (p,) or (heads, p), gives rotary positions: the radians by which each of p planes
        turns from one position to the next. They are made of a head's first 2p coordinates. The
        `pairing` "halves" joins j with j + p, as Hugging Face's Llama does, and "adjacent" joins
        2j with 2j + 1.

        >>> eye = np.eye(4)
        >>> Attention.from_qkv(eye, eye, eye, eye, heads=2, angles=[0.1])
        Attention(dim=4, heads=2, outputs=4, rotary positions)
        """
        layer = from_projections(
            [*map(joined, "qkvo", [(q, q_bias), (k, k_bias), (v, v_bias), (o, o_bias)])],
            heads,
            kv_heads=kv_heads,
            scale=scale,
            angles=angles,
            pairing=pairing,
            residual=residual,
        )
        return wrap(layer if norm is None else with_norm(layer, norm), scalar=False)

    @classmethod
    def random(cls, dim: int, heads: int, rank: int | None = None, rng: Seed = None) -> Attention:
        """A scalar model with no bias, skip or offset, whose entries have variance 1/dim."""
        dim, heads = whole("dim", dim, 1), whole("heads", heads, 0)
        rank = optional_whole("rank", rank, 1)
        if rank is not None and rank > dim:
            raise ValueError(f"rank={rank} is more than dim={dim}")
        generator = np.random.default_rng(rng)

        def draw(rows: int, columns: int, terms: int = dim) -> Array:
            return generator.normal(0, terms**-0.5, (rows, columns))

        def head() -> Head:
            if rank is None:
                factors = [draw(dim, dim)]
            else:  # short entries make the product exact, so W has this rank at any precision
                left, right = draw(dim, rank), draw(rank, dim, rank)
                factors = [dyadic(left, dim**-0.5, 20), dyadic(right, rank**-0.5, 20)]
            return Head(Matrix(*factors), np.zeros(dim), Matrix(draw(dim, 1)))

        return wrap(Layer(tuple(head() for _ in range(heads)), np.zeros((dim, 1)), np.zeros(1)))

    @property
    def digits(self) -> int | None:
        """The digits that the parameters carry, or None if they are float64."""
        return self._layer.digits

    @property
    def W(self) -> Array:
        return _stack([head.W.dense() for head in self._layer.heads], (self.dim, self.dim))

    @property
    def query_bias(self) -> Array:
        return _stack([head.bias for head in self._layer.heads], (self.dim,))

    @property
    def v(self) -> Array:
        values = [head.v.dense() for head in self._layer.heads]
        return self._shaped(_stack(values, self._layer.skip.shape))

    @property
    def skip(self) -> Array:
        return self._shaped(read_only(self._layer.skip))

    @property
    def offset(self) -> Array:
        return self._shaped(read_only(self._layer.offset))[()]

    @property
    def norm(self) -> Norm | None:
        """The gain and bias of a norm before are folded into the heads, so it has none left."""
        return self._layer.norm

    @property
    def angles(self) -> tuple[Array, ...] | None:
        """Each head's rotary angles in radians a position, or None if there are no positions.

        Answers show neither their order nor their signs, so models are compared by their scores.
        """
        return tuple(read_only(x.angles) for x in self._layer.heads) if self._layer.rotary else None

    def at_distance(self, k: int) -> Attention:
        """A model without positions, whose heads are those met k places before the last token.

        `W` and `query_bias` are those at distance 0.
        """
        if whole("k", k, 0) and self._layer.at_position_zero:
            raise ValueError(f"Nothing is known of distance {k}. {AT_POSITION_ZERO}")
        self._layer.require_length(k + 1)
        return wrap(self._layer.at_distance(k), self._scalar)

    def __call__(self, X: ArrayLike) -> Array:
        """The last token's output for each sequence: (batch, n, dim) to (batch,) or (batch, k)."""
        if self.digits is not None:
            return self._precise(X)
        self._layer.require_length((X := tokens(X, self.dim)).shape[1])
        return self._shaped(self._layer(X))

    def oracle(self, digits: int = 180) -> PreciseOracle:
        """The same function, answering in `mpmath.mpf` rounded to `digits`. For plain heads."""
        return PreciseOracle(self._layer, whole_digits(digits), self._scalar)

    @cached_property
    def _precise(self) -> PreciseOracle:
        return self.oracle(self.digits or FLOAT_DIGITS)

    def __repr__(self) -> str:
        outputs = "" if self._scalar else f", outputs={self._layer.outputs}"
        digits = "" if self.digits is None else f", digits={self.digits}"
        parts = "".join(f", {part}" for part in self._layer.parts)
        summary = f"Attention(dim={self.dim}, heads={self.heads}{outputs}{digits}{parts})"
        return "\n".join([summary, *self.caveats])

    def canonical(self, tol: float = 0) -> Attention:
        """The same function with equal heads merged and zero heads dropped, largest W first.

        Heads are equal if their W and query bias agree, at every distance, to the relative
        tolerance `tol`. A head is zero if its v is at most `tol` times the largest.
        """
        return wrap(canonical(self._layer, tolerance(tol)), self._scalar)

    def to_torch(self, causal: bool = True) -> AttentionModule:
        """A float64 torch module that maps (batch, n, dim) to every position's output.

        Position i attends to the tokens up to i if `causal`, and else to all of them. The module
        is called as `module(x, mask=None, positions=None)`, where the mask is false for padding.
        To decode with a cache, keep what `module.keys_and_values(x, positions)` gives, and call
        `module.attend(x, positions, keys, values, allowed=None)`, where `allowed` broadcasts to
        (batch, heads, n, cached tokens). It answers in the input's type.
        """
        require("torch")
        from headwise.models.torch_modules import AttentionModule

        return AttentionModule(self._layer.rounded, self._scalar, causal)

    def _attention(self) -> Layer:
        return self._layer

    def _canonical(self) -> Attention:
        return wrap(canonical(self._layer))

    def _stored(self) -> Stored:
        return Stored(self._format, oldest_version(self._layer), self._layer, self._scalar)

    @classmethod
    def _restored(cls, stored: Stored) -> Attention:
        return wrap(stored.layer, stored.scalar)

    def _shaped(self, array: Array) -> Array:
        return array[..., 0] if self._scalar else array


def wrap(layer: Layer, scalar: bool | None = None) -> Attention:
    """The public view of a layer. One output is a scalar unless `scalar` says otherwise."""
    model = Attention.__new__(Attention)
    model._layer, model._scalar = layer, layer.outputs == 1 if scalar is None else scalar
    return model


def unwrap(model: object) -> Layer:
    if not isinstance(model, Attention):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        hint = "; its heads are in its .odd_part()" if hasattr(model, "odd_part") else hint
        hint = "; its heads are in its .attention" if hasattr(model, "parallel") else hint
        hint = "; open a file with headwise.load" if isinstance(model, str | PathLike) else hint
        raise TypeError(f"expected a headwise.Attention, not {type(model).__name__}{hint}")
    return model._layer


def _optional(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], broadcast: bool = False
) -> Array:
    array = np.zeros(shape) if value is None else real_array(name, value, long=True)
    if array.shape != shape and not (broadcast and array.ndim == 0):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return np.broadcast_to(array, shape)


def _stack(arrays: Sequence[Array], shape: tuple[int, ...]) -> Array:
    return read_only(np.array(arrays).reshape(len(arrays), *shape))
