"""Telling what a torch module is."""

import inspect
from typing import Any

from torch import nn


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the wrapper that `torch.compile` puts around a module."""
    inner = module._modules.get("_orig_mod") if isinstance(module._modules, dict) else None
    return module if inner is None else unwrapped(inner)


def class_of(module: nn.Module) -> type:
    if not isinstance(module, nn.Module):
        raise TypeError(f"expected a torch module, not {type(module).__name__}")
    return type(unwrapped(module))


def forward_owner(module: nn.Module) -> type:
    """The class that defines the module's `forward`."""
    return next(kind for kind in class_of(module).__mro__ if "forward" in vars(kind))


def is_hugging_face(module: nn.Module) -> bool:
    """A subclass with a `forward` of its own is not."""
    return forward_owner(module).__module__.startswith("transformers.")


def is_attention(module: nn.Module) -> bool:
    return any("Attention" in kind.__name__ for kind in class_of(module).__mro__)


def is_norm(module: nn.Module) -> bool:
    return "Norm" in class_of(module).__name__


def attention_paths(module: nn.Module) -> list[str]:
    """Of the innermost attention modules in a module. A block's self-attention comes first."""
    found = []
    for name, child in unwrapped(module).named_children():
        inner = [f"{name}.{path}" for path in attention_paths(child)]
        has_matrix = any(x.ndim > 1 for x in child.parameters())
        found += inner or [name] * (is_attention(child) and has_matrix)
    return found


def is_block(module: nn.Module) -> bool:
    """Whether it is one block of torch's or of transformers', and not a list or a model of them."""
    if not is_hugging_face(module):
        return forward_owner(module) is nn.TransformerEncoderLayer
    lists = (x for x in unwrapped(module).children() if isinstance(x, nn.ModuleList))
    stacked = any(len(x) > 1 and all(map(attention_paths, x)) for x in lists)
    whole = stacked or hasattr(module, "main_input_name") or is_attention(module)
    return bool(attention_paths(module)) and not whole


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
    return TypeError(
        f"{class_of(module).__name__} is not a supported attention module, or a block that holds "
        "one. Those are torch's MultiheadAttention and TransformerEncoderLayer, and the blocks of "
        f"Hugging Face models, with their self-attention. {advice}"
    )


def require_self_contained(module: nn.Module) -> None:
    """Refuse a module of transformers' that its host may give more than tokens and padding."""
    if not class_of(module).__module__.startswith("transformers."):
        return
    if hasattr(module, "main_input_name"):
        raise unsupported(
            module,
            "A whole model takes token ids, and from_pretrained gives its layers. Or else pass one "
            "of its blocks.",
        )
    _, _, *named = inspect.signature(class_of(module).forward).parameters.values()  # type: ignore[attr-defined]
    others = {x.name for x in named if x.kind != x.VAR_KEYWORD} - {"attention_mask"}
    if others or any(getattr(part, "is_causal", False) for part in module.modules()):
        raise unsupported(module, "Pass `call`, to give it the masks and positions that it needs.")


def require_plain(module: Any) -> None:
    """Refuse the options of an attention module that take it outside the attention formula."""
    if hasattr(module, "bias_k") and (
        module.bias_k is not None or module.add_zero_attn or not module._qkv_same_embed_dim
    ):
        raise ValueError(
            "This MultiheadAttention is not plain self-attention: "
            "add_bias_kv, add_zero_attn, kdim and vdim are not supported."
        )
    # Whisper's decoder has one class for both, and only its self-attention is causal.
    in_decoder = getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True)
    if in_decoder or getattr(module, "is_cross_attention", False):
        raise ValueError("This module is cross-attention, and only self-attention is supported.")
