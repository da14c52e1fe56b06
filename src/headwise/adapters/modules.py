"""Telling what a torch module is."""

import inspect
from typing import Any

from torch import nn

from headwise.adapters.families import FAMILIES, Family, refuse_outside


def class_of(module: nn.Module) -> type:
    """The module's class, looking through the wrapper that `torch.compile` puts around it."""
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch module, not {type(module).__name__}")
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return type(module) if inner is None else class_of(inner)


def forward_owner(module: nn.Module) -> type:
    """The class that defines the module's `forward`."""
    return next(kind for kind in class_of(module).__mro__ if "forward" in vars(kind))


def family_of(module: nn.Module, role: str) -> Family | None:
    """The family whose "attention" or "block" it is. A subclass with its own forward has none."""
    if not (owner := forward_owner(module)).__module__.startswith(("torch.", "transformers.")):
        return None
    return next((x for x in FAMILIES if getattr(x, f"{role}_class") == owner.__name__), None)


def is_patched(module: nn.Module) -> bool:
    """Whether a module has a hook, or a `forward` that was set on the instance."""
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_bare(part: Any) -> bool:
    """Whether a part is its own weights alone, with no adapter, hook or patch."""
    conv1d = type(part).__module__ == "transformers.pytorch_utils"
    return (conv1d or type(part) in (nn.Linear, nn.MultiheadAttention)) and not is_patched(part)


def is_unchanged(block: nn.Module) -> bool:
    """Whether every part is a library's own, with no hook or patch that might mix positions."""
    return all(
        type(part).__module__.startswith(("torch.nn.", "transformers.")) and not is_patched(part)
        for part in block.modules()
    )


def unsupported(module: nn.Module, advice: str) -> TypeError:
    """The error for a module of no family. One that is known to be outside raises its cause."""
    kind = class_of(module)
    refuse_outside(kind.__module__.removeprefix("transformers.models.").partition(".")[0])
    return TypeError(
        f"{kind.__name__} is not a supported attention module, or a block that holds one. Those "
        f"are: {', '.join(sorted(x.attention_class for x in FAMILIES))}. {advice}"
    )


def require_self_contained(module: nn.Module) -> None:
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
