"""Each kind of Transformer block: where it keeps its attention, its norms and its network."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from headwise.adapters.families import class_of, is_patched, library_class
from headwise.arguments import real_array
from headwise.arrays import Array
from headwise.models.norms import Norm


@dataclass(frozen=True)
class Block:
    classes: tuple[str, ...]
    attention: str
    norm: str  # the attention's
    network_norm: str
    network_end: str  # the last module of the feed-forward network, before its residual
    pre_norm: bool = True
    arguments: tuple[None, ...] = ()  # that its forward requires after the tokens: an empty mask

    def norm_first(self, module: nn.Module) -> bool:
        return bool(getattr(module, "norm_first", self.pre_norm))  # torch's layer has a choice


BLOCKS = (
    Block(("TransformerEncoderLayer",), "self_attn", "norm1", "norm2", "linear2"),
    Block(("GPT2Block",), "attn", "ln_1", "ln_2", "mlp"),
    Block(
        ("BertLayer", "RobertaLayer", "XLMRobertaLayer", "ElectraLayer"),
        *("attention", "attention.output.LayerNorm", "output.LayerNorm", "output.dense"),
        pre_norm=False,
    ),
    Block(
        ("TransformerBlock",),  # DistilBERT's
        *("attention", "sa_layer_norm", "output_layer_norm", "ffn"),
        pre_norm=False,
    ),
    Block(("ViTLayer",), "attention", "layernorm_before", "layernorm_after", "mlp"),
    Block(
        ("WhisperEncoderLayer",),
        *("self_attn", "self_attn_layer_norm", "final_layer_norm", "fc2"),
        arguments=(None,),
    ),
    Block(
        ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer"),
        *("self_attn", "input_layernorm", "post_attention_layernorm", "mlp"),
    ),
    Block(("GPTNeoXLayer",), "attention", "input_layernorm", "post_attention_layernorm", "mlp"),
)


def block_of(module: nn.Module) -> Block | None:
    """None for any other module, and for a subclass with a forward of its own."""
    name = library_class(module)
    return next((block for block in BLOCKS if name in block.classes), None)


def position_axis(attention: Any) -> int:
    """The axis along which an attention module, and its block, take the tokens of a sequence."""
    return int(getattr(attention, "batch_first", True))


def keep_last(axis: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A pre-hook. The residual broadcasts the one position that is left, so the last is right."""
    return inputs[0].narrow(axis, -1, 1)


def drop_keep_last(module: nn.Module) -> None:
    for hooks in (part._forward_pre_hooks for part in module.modules()):
        for key in [key for key, x in hooks.items() if getattr(x, "func", None) is keep_last]:
            del hooks[key]


def is_unchanged(block: nn.Module) -> bool:
    """Whether every part is a library's own, with no hook or patch that might mix positions."""
    return all(
        type(part).__module__.startswith(("torch.nn.", "transformers.")) and not is_patched(part)
        for part in block.modules()
    )


def read_norm(module: Any, first: bool, dim: int) -> Norm:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    name = class_of(module).__name__
    if eps is None or not name.endswith(("LayerNorm", "RMSNorm")):
        raise ValueError(
            f"The block's norm, a {name}, cannot be read. It must be a LayerNorm or an RMSNorm "
            "with a fixed `eps`."
        )

    def vector(attribute: str, default: float) -> Array:
        found: Tensor | None = getattr(module, attribute, None)
        return np.full(dim, default) if found is None else real_array(attribute, found)

    return Norm(
        "rms" if name.endswith("RMSNorm") else "layer",
        "before" if first else "after",
        float(eps),
        vector("weight", 1.0),
        vector("bias", 0.0),
    )


@torch.no_grad()
def write_norm(module: Any, new: Norm) -> None:
    """Its gain and bias. The eps is the config's, so another would not outlast saving."""
    for name, values in ("weight", new.gain), ("bias", new.bias):
        if (parameter := getattr(module, name, None)) is not None:
            parameter.copy_(torch.tensor(values))
