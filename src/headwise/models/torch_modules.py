"""A model as a torch module."""

import numpy as np
import torch
from torch import Tensor, nn

from headwise.arrays import Array
from headwise.models.layer import Layer, Matrix
from headwise.models.network import Network


class AttentionModule(nn.Module):
    """Maps (batch, n, d) to every position's output, (batch, n, k) or (batch, n) for a scalar.

    It computes in its own type, float64 unless converted, and answers in the input's.
    """

    def __init__(self, layer: Layer, scalar: bool, causal: bool) -> None:
        super().__init__()
        self.embed_dim, self.scalar, self.causal = layer.dim, scalar, causal
        d, k = layer.skip.shape
        key, query = _stacked([head.W for head in layer.heads], d, d)
        value, output = _stacked([head.v for head in layer.heads], d, k)
        # The bias is one more column of the keys, which meets a query entry that is always 1.
        biases = np.array([head.bias for head in layer.heads]).reshape(-1, d, 1)
        self.key = _parameter(np.concatenate([key, biases], axis=2))
        self.query, self.value, self.output = map(_parameter, (query, value, output))
        self.skip, self.offset = _parameter(layer.skip), _parameter(layer.offset)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 3 or x.shape[2] != self.embed_dim or not x.is_floating_point():
            raise ValueError(
                f"x must be floats (batch, n, {self.embed_dim}), not {x.dtype} {tuple(x.shape)}"
            )
        return self._outputs(x.to(self.skip.dtype)).to(x.dtype)

    def _outputs(self, tokens: Tensor) -> Tensor:
        mixed = nn.functional.scaled_dot_product_attention(
            nn.functional.pad(torch.einsum("bnd,hrd->bhnr", tokens, self.query), (0, 1), value=1),
            torch.einsum("bnd,hdr->bhnr", tokens, self.key),
            torch.einsum("bnd,hdr->bhnr", tokens, self.value),
            is_causal=self.causal,
            scale=1.0,
        )
        y = torch.einsum("bhnr,hrk->bnk", mixed, self.output) + tokens @ self.skip + self.offset
        return y[..., 0] if self.scalar else y


class TransformerModule(AttentionModule):
    """Maps (batch, n, d) to every position's output, (batch, n)."""

    def __init__(self, network: Network, causal: bool) -> None:
        super().__init__(network.layer, False, causal)
        self.w = _parameter(network.w)

    def _outputs(self, tokens: Tensor) -> Tensor:
        return super()._outputs(tokens).relu() @ self.w


def _stacked(matrices: list[Matrix], rows: int, columns: int) -> tuple[Array, Array]:
    """Two factors for each matrix, padded with zeros to one width."""
    pairs = [(*m.factors, np.eye(columns))[:2] for m in matrices]
    width = max([1, *(len(right) for _, right in pairs)])
    lefts, rights = np.zeros((len(pairs), rows, width)), np.zeros((len(pairs), width, columns))
    for h, (left, right) in enumerate(pairs):
        lefts[h, :, : len(right)], rights[h, : len(right)] = left, right
    return lefts, rights


def _parameter(array: Array) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array))
