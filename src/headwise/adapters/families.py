"""Each kind of attention module: how to recognise it, run it, and find its projections."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LAST, EVERY = slice(-1, None), slice(None)  # the positions whose outputs are wanted


@dataclass(frozen=True)
class Family:
    classes: tuple[str, ...]  # exact names: a look-alike may add what these projections omit
    forward: Callable[..., Tensor]  # (batch, n, d) to the outputs at LAST or EVERY
    projections: tuple[str, ...] = ()  # Q, K and V, or one module for all three, and then O
    width: str = "head_dim"  # the attribute that holds a head's
    interleaved: bool = False  # whether each head's rows of Q, K and V lie together
    rotary: bool = False
    # Where `forward` calls the module's parts: the module's own output, and what they add up to.
    whole: Callable[[Any, Tensor], tuple[Tensor, Tensor]] | None = None


def is_patched(part: torch.nn.Module) -> bool:
    """Whether a module has a hook, or a `forward` that was set on the instance."""
    return bool(part._forward_hooks or part._forward_pre_hooks or "forward" in vars(part))


def is_bare(part: Any) -> bool:
    """Whether a part is its own weights alone, with no adapter, hook or patch."""
    kind = type(part)
    known = kind in (torch.nn.Linear, torch.nn.MultiheadAttention) or (
        kind.__module__ == "transformers.pytorch_utils"  # Conv1D
    )
    return known and not is_patched(part)


def _run(module: Any, x: Tensor, at: slice, **keywords: Any) -> Tensor:
    output: Tensor = module(x, **keywords)[0]
    return output[:, at]


def _run_multihead(module: Any, x: Tensor, at: slice) -> Tensor:
    axis = int(module.batch_first)
    x = x.movedim(1, axis)
    # The other queries can be left out only if nothing has been added that might look at them.
    query = x.narrow(axis, -1, 1) if at == LAST and is_bare(module) else x
    output: Tensor = module(query, x, x, need_weights=False)[0]
    return output.movedim(axis, 1)[:, at]


def _run_bert(module: Any, x: Tensor, at: slice, **keywords: Any) -> Tensor:
    """Leaves out the residual and the LayerNorm that the module's own forward adds."""
    mixed, dense = module.self(x, **keywords)[0], module.output.dense
    output: Tensor = dense(mixed[:, at]) if is_bare(dense) else dense(mixed)[:, at]
    return output


def _whole_bert(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    inner = module.output.dense(module.self(x)[0])
    return _run(module, x, LAST), module.output.LayerNorm(inner + x)[:, LAST]


PROJ = "q_proj", "k_proj", "v_proj"
FAMILIES = (
    Family(("MultiheadAttention",), _run_multihead),
    Family(("GPT2Attention",), _run, ("c_attn", "c_proj")),
    Family(
        ("BertAttention", "RobertaAttention", "XLMRobertaAttention", "ElectraAttention"),
        _run_bert,
        ("self.query", "self.key", "self.value", "output.dense"),
        "attention_head_size",
        whole=_whole_bert,
    ),
    Family(
        ("DistilBertSelfAttention",),
        _run,
        ("q_lin", "k_lin", "v_lin", "out_lin"),
        "attention_head_size",
    ),
    Family(("ViTAttention",), _run, (*PROJ, "o_proj")),
    Family(("WhisperAttention",), _run, (*PROJ, "out_proj")),
    Family(
        ("LlamaAttention", "MistralAttention", "Qwen2Attention"),
        _run,
        (*PROJ, "o_proj"),
        rotary=True,
    ),
    Family(
        ("GPTNeoXAttention",),
        _run,
        ("query_key_value", "dense"),
        "head_size",
        interleaved=True,
        rotary=True,
    ),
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
