"""Finding the lists of blocks in a Hugging Face model, and the towers that run them."""

import copy
import gc
import inspect
import sys
from collections.abc import Iterator
from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from headwise.adapters.modules import attention_paths, forward_owner, unwrapped

# What a tower takes, and the name by which a user chooses it.
INPUTS = {
    "input_ids": "text",
    "pixel_values": "vision",
    "input_features": "audio",
    "input_values": "audio",
}


class Stack(NamedTuple):
    """A list of blocks, and its tower: the least part of the model that takes a user's input."""

    tower: Any
    path: str  # of the list, in the tower
    prefix: str  # of the tower's paths, in the model

    @property
    def blocks(self) -> nn.ModuleList:
        found: nn.ModuleList = self.tower.get_submodule(self.path)
        return found

    @property
    def takes(self) -> str:
        return _inputs(self.tower)[0]


def stacks_of(model: nn.Module, prefix: str = "") -> Iterator[Stack]:
    """In the model's order. A list inside a block is not counted."""

    def below(module: nn.Module, path: str) -> Iterator[Stack]:
        for name, child in module.named_children():
            if isinstance(child, nn.ModuleList) and any(map(attention_paths, child)):
                yield from [Stack(model, path + name, prefix)] * bool(_inputs(model))
            elif _inputs(child):
                yield from stacks_of(child, f"{prefix}{path}{name}.")
            else:
                yield from below(child, f"{path}{name}.")

    return below(model, "")


def chosen_stack(name: str, model: nn.Module, tower: str | None, layer: int) -> Stack:
    """That of the `tower` asked for, or else the text's. An encoder goes before its decoder."""
    stacks = [x for x in stacks_of(model) if not _is_decoder(x)] or [*stacks_of(model)]
    kinds = [INPUTS[x.takes] for x in stacks]
    if not stacks:
        raise ValueError(f"{name} has no list of blocks with attention, for text, images or sound.")
    if tower not in (None, *kinds):
        raise ValueError(f"{name} has no {tower!r} tower, only: {', '.join(sorted({*kinds}))}.")
    stack = stacks[kinds.index(tower or ("text" if "text" in kinds else kinds[0]))]
    if layer >= len(stack.blocks):
        raise ValueError(f"{name} has layers 0 to {len(stack.blocks) - 1}, not {layer}.")
    return stack


def place_of(module: nn.Module) -> tuple[Stack, int] | None:
    """The stack and the layer that hold a block or its attention, since both can be changed.

    A layer has no link to its model, so that is looked for. Without one it has only its config.
    """
    module, objects, kinds = unwrapped(module), gc.get_objects(), _subclasses(PreTrainedModel)
    for model in compress(objects, map(kinds.__contains__, map(type, objects))):
        for stack in stacks_of(model) if "_modules" in vars(model) else ():
            for layer, block in enumerate(stack.blocks):
                if module in block.modules():
                    return stack, layer
    return _rebuilt_place(module)


def rebuilt(tower: Any) -> Any:
    """The tower as its config alone makes it, on the meta device."""
    kind = next(x for x in type(tower).__mro__ if x.__module__.startswith("transformers."))
    return _built(kind, tower.config)


def layer_number(module: nn.Module) -> int | None:
    """The place for which a layer was built, if it says."""
    numbers = (getattr(part, "layer_idx", None) for part in module.modules())
    return next((x for x in numbers if isinstance(x, int)), None)


def _rebuilt_place(module: nn.Module) -> tuple[Stack, int] | None:
    config = next((x.config for x in module.modules() if hasattr(x, "config")), None)
    kind, causal = forward_owner(module), getattr(module, "is_causal", None)
    for model in vars(sys.modules[kind.__module__]).values():
        if model in _subclasses(PreTrainedModel) if isinstance(model, type) else False:
            if model.config_class is not type(config) or not _inputs(model):
                continue
            for stack in stacks_of(_built(model, config)):
                layer = min(layer_number(module) or 0, len(stack.blocks) - 1)
                alike = (x for x in stack.blocks[layer].modules() if type(x) is kind)
                if any(getattr(x, "is_causal", None) == causal for x in alike):
                    _fill_buffers(stack.tower)
                    return stack, layer
    return None


def _built(kind: Any, config: Any) -> Any:
    with torch.device("meta"):
        return kind(copy.deepcopy(config)).eval()


def _fill_buffers(tower: Any) -> None:
    """Such as rotary angles, in the way that transformers fills them after loading."""
    for part in tower.modules():
        if buffers := [*part.named_buffers(recurse=False)]:
            for name, buffer in buffers:
                setattr(part, name, torch.zeros_like(buffer, device="cpu"))
            with torch.device("cpu"):
                tower._init_weights(part)


def _inputs(module: Any) -> list[str]:
    """Those of `INPUTS` that a module with a config takes. A class is asked like its modules."""
    if not (isinstance(module, type) or hasattr(module, "config")):
        return []
    kind: Any = module if isinstance(module, type) else type(module)
    names = inspect.signature(kind.forward)
    return [name for name in INPUTS if name in names.parameters]


def _is_decoder(stack: Stack) -> bool:
    return "decoder" in stack.prefix and any(attention_paths(x)[1:] for x in stack.blocks)


def _subclasses(kind: type) -> set[type]:
    return {kind}.union(*map(_subclasses, kind.__subclasses__()))
