"""Each kind of attention module: how to recognise it, run it, and find its projections."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Affine = tuple[Tensor, Tensor | None]  # a weight (out, in) and a bias


@dataclass(frozen=True)
class Projections:
    query: Affine
    key: Affine
    value: Affine
    output: Affine
    heads: int


@dataclass(frozen=True)
class Family:
    name: str
    matches: Callable[[Any], bool]
    dim: Callable[[Any], int]
    forward: Callable[[Any, Tensor], Tensor]  # (batch, n, d) to the last token's output
    projections: Callable[[Any], Projections]


def _is_multihead(module: Any) -> bool:
    if not isinstance(module, nn.MultiheadAttention):
        return False
    if module.bias_k is not None or module.add_zero_attn or module.in_proj_weight is None:
        raise ValueError(
            "This MultiheadAttention is not plain self-attention: "
            "add_bias_kv, add_zero_attn, kdim and vdim are not supported."
        )
    return True


def _run_multihead(module: Any, x: Tensor) -> Tensor:
    axis = int(module.batch_first)
    x = x if module.batch_first else x.transpose(0, 1)
    output: Tensor = module(x.narrow(axis, -1, 1), x, x, need_weights=False)[0]
    return output.squeeze(axis)


def _multihead_projections(module: Any) -> Projections:
    biases = (None,) * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    query, key, value = zip(module.in_proj_weight.chunk(3), biases, strict=True)
    return Projections(query, key, value, _affine(module.out_proj), module.num_heads)


def _affine(linear: Any) -> Affine:
    return linear.weight, linear.bias


def _has(module: Any, *paths: str) -> bool:
    return set(paths) <= dict(module.named_modules()).keys()


FAMILIES = (
    Family(
        "nn.MultiheadAttention",
        _is_multihead,
        lambda m: m.embed_dim,
        _run_multihead,
        _multihead_projections,
    ),
    Family(
        "a BERT-style layer's `attention`",
        lambda m: _has(m, "self.query", "self.key", "self.value", "output.dense"),
        lambda m: m.self.query.in_features,
        lambda m, x: m.output.dense(m.self(x)[0][:, -1]),
        lambda m: Projections(
            _affine(m.self.query),
            _affine(m.self.key),
            _affine(m.self.value),
            _affine(m.output.dense),
            m.self.num_attention_heads,
        ),
    ),
)


def family_of(module: object) -> Family:
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch module, not {type(module).__name__}")
    for family in FAMILIES:
        if family.matches(module):
            return family
    names = "; ".join(family.name for family in FAMILIES)
    raise TypeError(
        f"{type(module).__name__} is not a supported attention module. Those are: {names}."
    )
