"""Each kind of attention module: how to recognise it, run it, and find its projections."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

Affine = tuple[Tensor, Tensor | None]  # a weight (out, in) and a bias
LAST, EVERY = slice(-1, None), slice(None)  # the positions whose outputs are wanted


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
    forward: Callable[..., Tensor]  # (batch, n, d) to the outputs at LAST or EVERY
    projections: Callable[[Any], Projections]
    rotary: bool = False
    last: str | None = None  # the output projection, where nothing after it needs every position
    # Where `forward` calls the module's parts: the module's own output, and what they add up to.
    whole: Callable[[Any, Tensor], tuple[Tensor, Tensor]] | None = None


def is_patched(part: torch.nn.Module) -> bool:
    """Whether a module has a hook, or a `forward` that was set on the instance."""
    return bool(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))


def _is_bare(part: Any) -> bool:
    """Whether a part is its own weights alone, with no adapter, hook or patch."""
    kind = type(part)
    known = kind in (torch.nn.Linear, torch.nn.MultiheadAttention) or (
        kind.__module__ == "transformers.pytorch_utils"  # Conv1D
    )
    return known and not is_patched(part)


def _affine(linear: Any, module: Any, inputs: int) -> Affine:
    """What a projection computes, taking it to be affine."""
    if _is_bare(linear):
        # transformers' Conv1D stores its weight as (in, out).
        return linear.weight if type(linear) is torch.nn.Linear else linear.weight.T, linear.bias
    like = next(module.parameters())
    points = torch.eye(inputs + 1, inputs, dtype=like.dtype, device=like.device)  # the last is 0
    outputs = linear(points[None])[0]
    return (outputs[:-1] - outputs[-1]).T, outputs[-1]


def _linears(width: str, *names: str, inside: str = "") -> Callable[[Any], Projections]:
    """For a module with four `nn.Linear`s, and an attribute `width` beside its `scaling`."""

    def read(module: Any) -> Projections:
        *first, last = attrgetter(*names)(module)
        query, key, value = (_affine(x, module, token_dim(module)) for x in first)
        output = _affine(last, module, len(query[0]))
        size, scale = attrgetter(inside + width, inside + "scaling")(module)
        return Projections(query, key, value, output, size, scale)

    return read


def _run(module: Any, x: Tensor, at: slice, **keywords: Any) -> Tensor:
    output: Tensor = module(x, **keywords)[0]
    return output[:, at]


def _run_multihead(module: Any, x: Tensor, at: slice) -> Tensor:
    axis = int(module.batch_first)
    x = x.movedim(1, axis)
    # The other queries can be left out only if nothing has been added that might look at them.
    query = x.narrow(axis, -1, 1) if at == LAST and _is_bare(module) else x
    output: Tensor = module(query, x, x, need_weights=False)[0]
    return output.movedim(axis, 1)[:, at]


def _run_bert(module: Any, x: Tensor, at: slice, **keywords: Any) -> Tensor:
    """Leaves out the residual and the LayerNorm that the module's own forward adds."""
    mixed, dense = module.self(x, **keywords)[0], module.output.dense
    output: Tensor = dense(mixed[:, at]) if _is_bare(dense) else dense(mixed)[:, at]
    return output


def _whole_bert(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    inner = module.output.dense(module.self(x)[0])
    return _run(module, x, LAST), module.output.LayerNorm(inner + x)[:, LAST]


def _thirds(weight: Tensor, bias: Tensor | None) -> list[Affine]:
    return list(zip(weight.chunk(3), (None,) * 3 if bias is None else bias.chunk(3), strict=True))


def _multihead(module: Any) -> Projections:
    if hasattr(module, "linear_Q"):  # torch's quantizable layer never uses its `in_proj_weight`
        linears = module.linear_Q, module.linear_K, module.linear_V, module.out_proj
        query, key, value, output = (_affine(x, module, module.embed_dim) for x in linears)
    else:  # this one never calls `out_proj`, so the hooks there have no effect
        query, key, value = _thirds(module.in_proj_weight, module.in_proj_bias)
        output = module.out_proj.weight, module.out_proj.bias
    return Projections(query, key, value, output, module.head_dim, module.head_dim**-0.5)


def _gpt2(module: Any) -> Projections:
    query, key, value = _thirds(*_affine(module.c_attn, module, module.embed_dim))
    output = _affine(module.c_proj, module, len(query[0]))
    return Projections(query, key, value, output, module.head_dim, module.scaling)


def _neox(module: Any) -> Projections:
    size, width = token_dim(module), module.head_size
    weight, bias = _affine(module.query_key_value, module, size)
    # Each head's query, key and value lie together.
    rows = torch.arange(len(weight)).view(-1, 3, width).transpose(0, 1).flatten()
    query, key, value = _thirds(weight[rows], None if bias is None else bias[rows])
    output = _affine(module.dense, module, size)
    return Projections(query, key, value, output, width, module.scaling)


_PROJ = _linears("head_dim", "q_proj", "k_proj", "v_proj", "o_proj")

FAMILIES = (
    Family(("MultiheadAttention",), _run_multihead, _multihead),
    Family(("GPT2Attention",), _run, _gpt2, last="c_proj"),
    Family(
        ("BertAttention", "RobertaAttention", "XLMRobertaAttention", "ElectraAttention"),
        _run_bert,
        _linears(
            "attention_head_size",
            *("self.query", "self.key", "self.value", "output.dense"),
            inside="self.",
        ),
        whole=_whole_bert,
    ),
    Family(
        ("DistilBertSelfAttention",),
        _run,
        _linears("attention_head_size", "q_lin", "k_lin", "v_lin", "out_lin"),
    ),
    Family(("ViTAttention",), _run, _PROJ, last="o_proj"),
    Family(
        ("WhisperAttention",),
        _run,
        _linears("head_dim", "q_proj", "k_proj", "v_proj", "out_proj"),
        last="out_proj",
    ),
    Family(
        ("LlamaAttention", "MistralAttention", "Qwen2Attention"),
        _run,
        _PROJ,
        rotary=True,
        last="o_proj",
    ),
    Family(("GPTNeoXAttention",), _run, _neox, rotary=True, last="dense"),
)
CLASSES = [name for family in FAMILIES for name in family.classes]
# By `model_type`: well-known families, and the step of their attention that the formula lacks.
OUTSIDE = {
    "gemma2": "Gemma 2 passes its scores through a tanh (soft-capping)",
    "qwen3": "Qwen3 normalises each head's query and key (QK-norm)",
    "t5": "T5 adds a learned relative position bias to its scores",
}


def family_of(module: object) -> Family | None:
    """None for any other module, and for a subclass with a forward of its own."""
    name = library_class(module)
    return next((family for family in FAMILIES if name in family.classes), None)


def library_class(module: object) -> str | None:
    """The name of the class whose `forward` the module has, if torch or transformers wrote it."""
    if not isinstance(module, torch.nn.Module):
        raise TypeError(f"expected a torch module, not {type(module).__name__}")
    owner = forward_owner(module)
    return owner.__name__ if owner.__module__.startswith(("torch.", "transformers.")) else None


def forward_owner(module: torch.nn.Module) -> type:
    """The class that defines the module's `forward`."""
    return next(kind for kind in class_of(module).__mro__ if "forward" in vars(kind))


def refuse_outside(model_type: object) -> None:
    if feature := OUTSIDE.get(str(model_type)):
        raise ValueError(f"{feature}, which is outside the attention formula.")


def unsupported(module: torch.nn.Module, advice: str) -> TypeError:
    """The error for a module of no family. One that is known to be outside raises its cause."""
    kind = class_of(module)
    refuse_outside(kind.__module__.removeprefix("transformers.models.").partition(".")[0])
    return TypeError(
        f"{kind.__name__} is not a supported attention module, or a block that holds one. Those "
        f"are: {', '.join(CLASSES)}. {advice}"
    )


def require_self_contained(module: torch.nn.Module) -> None:
    """Refuse a module of transformers' that its host may give more than tokens and padding."""
    if not class_of(module).__module__.startswith("transformers."):
        return
    if hasattr(module, "main_input_name"):
        raise unsupported(
            module,
            "A whole model takes token ids, and from_pretrained gives the layers of a supported "
            "one. Or else pass one of its blocks.",
        )
    _, _, *named = inspect.signature(class_of(module).forward).parameters.values()  # type: ignore[attr-defined]
    others = {x.name for x in named if x.kind != x.VAR_KEYWORD} - {"attention_mask"}
    if others or any(getattr(part, "is_causal", False) for part in module.modules()):
        raise unsupported(module, "Pass `call`, to give it the masks and positions that it needs.")


def class_of(module: torch.nn.Module) -> type:
    """The module's class, looking through the wrapper that `torch.compile` puts around it."""
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return type(module) if inner is None else class_of(inner)


def token_dim(module: Any) -> int:
    """The tokens' dimension, for a module of one of the families."""
    if hasattr(module, "embed_dim"):
        return int(module.embed_dim)
    return int(getattr(module, "self", module).config.hidden_size)


def require_plain(module: Any) -> None:
    """Refuse the options of a family's module that take it outside the attention formula."""
    if hasattr(module, "bias_k") and (
        module.bias_k is not None or module.add_zero_attn or not module._qkv_same_embed_dim
    ):
        raise ValueError(
            "This MultiheadAttention is not plain self-attention: "
            "add_bias_kv, add_zero_attn, kdim and vdim are not supported."
        )
    # Whisper's decoder has one class for both, and only its self-attention is causal.
    in_decoder = getattr(module, "is_decoder", False) and not module.is_causal
    if in_decoder or getattr(module, "is_cross_attention", False):
        raise ValueError("This module is cross-attention, and only self-attention is supported.")
