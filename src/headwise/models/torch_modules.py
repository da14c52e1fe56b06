"""A model as a torch module."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from headwise.arrays import Array
from headwise.models.feed_forward import QUICK, FeedForward
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix, stacked
from headwise.models.network import Network
from headwise.models.norms import Norm
from headwise.models.rotary import Rotary

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": nn.functional.gelu,
    "gelu_tanh": partial(nn.functional.gelu, approximate="tanh"),
    "quick_gelu": lambda t: t * (QUICK * t).sigmoid(),
    "silu": nn.functional.silu,
    "relu": nn.functional.relu,
}


class AttentionModule(nn.Module):
    """Maps (batch, n, d) to every position's output, (batch, n, k) or (batch, n) for a scalar.

    It computes in its own type, float64 unless converted, and answers in the input's. To decode
    with a cache, keep what `keys_and_values` gives, and pass all of it to `attend`.
    """

    def __init__(self, layer: Layer, scalar: bool, causal: bool) -> None:
        super().__init__()
        self.embed_dim, self.scalar, self.causal = layer.dim, scalar, causal
        self.require_length = replace(layer, heads=()).require_length
        d, k = layer.skip.shape
        self.rotation: Rotation | None = None
        if layer.rotary:
            rotaries = [Rotary.of(head) for head in layer.heads]
            key, query = stacked([Matrix(x.key, x.query) for x in rotaries], d + 1, d + 1)
            self.rotation = Rotation([x.angles for x in rotaries])
        else:
            key, query = stacked([head.W for head in layer.heads], d, d)
            # The bias is one more column of the keys, which meets a query entry that is always 1.
            biases = np.array([head.bias for head in layer.heads]).reshape(-1, d, 1)
            key = np.concatenate([key, biases], axis=2)
        value, output = stacked([head.v for head in layer.heads], d, k)
        self.key, self.query, self.value, self.output = map(_parameter, (key, query, value, output))
        self.skip, self.offset = _parameter(layer.skip), _parameter(layer.offset)
        self.norm = layer.norm and NormModule(layer.norm)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """`mask`, (batch, n), is true for real tokens. The outputs at padding mean nothing.

        `positions`, (batch, n), count the real tokens if left out.
        """
        self._require_shapes(x, mask, positions)
        n = x.shape[1]
        if positions is None:
            counts = x.new_ones((1, n), dtype=torch.long) if mask is None else mask.long()
            positions = counts.cumsum(1) - 1
        keys, values = self.keys_and_values(x, positions)
        if mask is None:
            return self.attend(x, positions, keys, values, causal=self.causal)
        real = mask.bool()[:, None, None]
        keys, values = (part.where(real.mT, 0) for part in (keys, values))  # padding may be NaN
        allowed = real.expand(-1, 1, n, n).tril() if self.causal else real
        return self.attend(x, positions, keys, values, allowed)

    def keys_and_values(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each (batch, heads, n, its width), for tokens at these positions, (batch or 1, n)."""
        seen = self._normed(x.to(self.skip.dtype), "before")
        values = torch.einsum("bnd,hdr->bhnr", seen, self.value)
        if self.rotation is None:
            return torch.einsum("bnd,hdr->bhnr", seen, self.key), values
        keys = torch.einsum("bnd,hdr->bhnr", _with_one(seen), self.key)
        return self.rotation(keys, positions), values

    def attend(
        self,
        x: Tensor,
        positions: Tensor,
        keys: Tensor,
        values: Tensor,
        allowed: Tensor | None = None,
        *,
        causal: bool = False,
    ) -> Tensor:
        """The outputs for n tokens x, given the keys and values of m tokens, their own included.

        `allowed` is true where a token of x may attend, and broadcasts to (batch, heads, n, m).
        Without it each attends to all m, or, if `causal`, token i attends to the first i + 1.
        """
        self.require_length(keys.shape[2])
        tokens = x.to(self.skip.dtype)
        seen = self._normed(tokens, "before")
        if self.rotation is None:
            queries = _with_one(torch.einsum("bnd,hrd->bhnr", seen, self.query))
        else:
            queries = torch.einsum("bnd,hrd->bhnr", _with_one(seen), self.query)
            queries = self.rotation(queries, positions)
        if allowed is not None:  # a row of padding that attends to nothing would give NaN
            allowed = allowed | ~allowed.any(-1, keepdim=True)
        mixed = nn.functional.scaled_dot_product_attention(
            queries, keys, values, allowed, is_causal=causal, scale=1.0
        )
        y = torch.einsum("bhnr,hrk->bnk", mixed, self.output) + tokens @ self.skip + self.offset
        return self._read(self._normed(y, "after")).to(x.dtype)

    def _normed(self, x: Tensor, where: str) -> Tensor:
        return self.norm(x) if self.norm and self.norm.where == where else x

    def _read(self, y: Tensor) -> Tensor:
        return y[..., 0] if self.scalar else y

    def _require_shapes(self, x: Tensor, mask: Tensor | None, positions: Tensor | None) -> None:
        if x.ndim != 3 or x.shape[2] != self.embed_dim or not x.is_floating_point():
            raise ValueError(
                f"x must be floats (batch, n, {self.embed_dim}), not {x.dtype} {tuple(x.shape)}"
            )
        for name, given in ("mask", mask), ("positions", positions):
            if given is not None and given.shape not in (x.shape[:2], (1, x.shape[1])):
                raise ValueError(
                    f"{name} must have shape {tuple(x.shape[:2])}, not {tuple(given.shape)}"
                )
        if mask is not None and not ((mask == 0) | (mask == 1)).all():
            raise ValueError("mask must be true or 1 for real tokens, and false or 0 for padding")


class TransformerModule(AttentionModule):
    """Maps (batch, n, d) to every position's output, (batch, n)."""

    def __init__(self, network: Network, causal: bool) -> None:
        super().__init__(network.layer, False, causal)
        self.w = _parameter(network.w)

    def _read(self, y: Tensor) -> Tensor:
        return y.relu() @ self.w


class BlockModule(nn.Module):
    """Maps (batch, n, d) to every position's output. It is called as `AttentionModule` is."""

    def __init__(self, attention: AttentionModule, network: FeedForward, parallel: bool) -> None:
        super().__init__()
        self.embed_dim, self.attention, self.parallel = attention.embed_dim, attention, parallel
        self.norm, self.activation = NormModule(network.norm), network.activation
        self.inputs = _parameter(network._weights().mT)
        self.outputs, self.offset = _parameter(network.outputs), _parameter(network.offset)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        tokens = x.to(self.offset.dtype) if x.is_floating_point() else x
        h: Tensor = self.attention(tokens, mask, positions)
        t = _with_one(self.norm(tokens if self.parallel else h))[..., None, :, :] @ self.inputs
        active = ACTIVATIONS[self.activation](t[:, 0]) * t[:, 1:].prod(1)
        return (h + active @ self.outputs + self.offset).to(x.dtype)


class Rotation(nn.Module):
    """Turns each plane of (batch, heads, n, 2p) by its angle times the token's position."""

    angle_bits: Tensor

    def __init__(self, angles: list[Array]) -> None:
        super().__init__()
        planes = max(map(len, angles))
        padded = np.array([np.pad(x, (0, planes - len(x))) for x in angles], np.float64)
        # As integers, which `.to(dtype)` leaves alone: a position multiplies an angle's rounding.
        self.register_buffer("angle_bits", torch.tensor(padded).view(torch.int64))

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        turns = positions[:, None, :, None] * self.angle_bits.view(torch.float64)[:, None]
        cos, sin, first, second = turns.cos().to(x), turns.sin().to(x), x[..., ::2], x[..., 1::2]
        return torch.stack([first * cos - second * sin, first * sin + second * cos], -1).flatten(-2)


class NormModule(nn.Module):
    def __init__(self, norm: Norm) -> None:
        super().__init__()
        self.kind, self.where, self.eps = norm.kind, norm.where, norm.eps
        self.gain, self.bias = _parameter(norm.gain), _parameter(norm.bias)

    def forward(self, x: Tensor) -> Tensor:
        y = x.to(torch.promote_types(x.dtype, torch.float32))  # squares overflow in float16
        if self.kind == "layer":
            y = y - y.mean(-1, keepdim=True)
        y = y * (y.square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.gain * y.to(x.dtype) + self.bias


def _with_one(x: Tensor) -> Tensor:
    return nn.functional.pad(x, (0, 1), value=1)


def _parameter(array: Array) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array))
