"""Each kind of attention module: how to recognise it, run it, and find its projections."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

Affine = tuple[Tensor, Tensor | None]  # a weight (out, in) and a bias


@dataclass(frozen=True)
class Projections:
    query: Affine
    key: Affine  # with grouped queries, this and `value` have fewer heads
    value: Affine
    output: Affine
    width: int  # of a head
    scale: float  # of the scores


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]  # exact names: a look-alike may add what these projections omit
    forward: Callable[[Any, Tensor], Tensor]  # (batch, n, d) to the last token's output
    projections: Callable[[Any], Projections]
    rotary: bool = False


def _linears(width: str, *names: str, inside: str = "") -> Callable[[Any], Projections]:
    """For a module with four `nn.Linear`s, and an attribute `width` beside its `scaling`."""

    def read(module: Any) -> Projections:
        query, key, value, output = ((x.weight, x.bias) for x in attrgetter(*names)(module))
        size, scale = attrgetter(inside + width, inside + "scaling")(module)
        return Projections(query, key, value, output, size, scale)

    return read


def _run_last(module: Any, x: Tensor) -> Tensor:
    output: Tensor = module(x)[0]
    return output[:, -1]


def _run_multihead(module: Any, x: Tensor) -> Tensor:
    axis = int(module.batch_first)
    x = x if module.batch_first else x.transpose(0, 1)
    output: Tensor = module(x.narrow(axis, -1, 1), x, x, need_weights=False)[0]
    return output.squeeze(axis)


def _run_at_position_zero(module: Any, x: Tensor) -> Tensor:
    cosine = x.new_ones(1, x.shape[1], module.head_dim)
    output: Tensor = module(x, position_embeddings=(cosine, 0 * cosine), attention_mask=None)[0]
    return output[:, -1]


def _multihead(module: Any) -> Projections:
    if module.bias_k is not None or module.add_zero_attn or module.in_proj_weight is None:
        raise ValueError(
            "This MultiheadAttention is not plain self-attention: "
            "add_bias_kv, add_zero_attn, kdim and vdim are not supported."
        )
    biases = (None,) * 3 if module.in_proj_bias is None else module.in_proj_bias.chunk(3)
    query, key, value = zip(module.in_proj_weight.chunk(3), biases, strict=True)
    output = module.out_proj.weight, module.out_proj.bias
    return Projections(query, key, value, output, module.head_dim, module.head_dim**-0.5)


def _gpt2(module: Any) -> Projections:
    # Conv1D stores its weight as (in, out).
    joined = module.c_attn
    query, key, value = zip(joined.weight.T.chunk(3), joined.bias.chunk(3), strict=True)
    output = module.c_proj.weight.T, module.c_proj.bias
    return Projections(query, key, value, output, module.head_dim, module.scaling)


_PROJ = _linears("head_dim", "q_proj", "k_proj", "v_proj", "o_proj")

FAMILIES = (
    Family(("MultiheadAttention",), _run_multihead, _multihead),
    Family(("GPT2Attention",), _run_last, _gpt2),
    Family(
        ("BertAttention", "RobertaAttention", "XLMRobertaAttention", "ElectraAttention"),
        # The module's own forward adds a residual and a LayerNorm.
        lambda module, x: module.output.dense(_run_last(module.self, x)),
        _linears(
            "attention_head_size",
            *("self.query", "self.key", "self.value", "output.dense"),
            inside="self.",
        ),
    ),
    Family(
        ("DistilBertSelfAttention",),
        _run_last,
        _linears("attention_head_size", "q_lin", "k_lin", "v_lin", "out_lin"),
    ),
    Family(("ViTAttention",), _run_last, _PROJ),
    Family(
        ("LlamaAttention", "MistralAttention", "Qwen2Attention"),
        _run_at_position_zero,
        _PROJ,
        rotary=True,
    ),
)
CLASSES = [name for family in FAMILIES for name in family.classes]


def family_of(module: object) -> Family | None:
    """None for any other module, and for a subclass with a forward of its own."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch module, not {type(module).__name__}")
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if not owner.__module__.startswith(("torch.", "transformers.")):
        return None
    return next((family for family in FAMILIES if owner.__name__ in family.classes), None)
