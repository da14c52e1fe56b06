"""Putting a recovered layer back into its Hugging Face model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from headwise.adapters.pretrained import block_path, require_layer, require_supported
from headwise.arguments import whole
from headwise.extras import require
from headwise.models.attention import Attention, unwrap
from headwise.models.base import Model
from headwise.models.layer import Layer

if TYPE_CHECKING:
    import torch

    from headwise.adapters.blocks import Block

Host = TypeVar("Host", bound="torch.nn.Module")


class Result(Protocol):
    @property
    def model(self) -> Model: ...


def substitute(model: Host, recovered: Attention | Result, layer: int = 0) -> Host:
    """A copy of a Hugging Face model, with one layer's attention replaced by `recovered`.

    `recovered` is an `Attention` or a `Recovery`. If it has a norm it is a sublayer, and replaces
    the host's norm too. It takes the host's masks, positions and cache, so the copy can generate.
    """
    require("transformers", "torch")
    from transformers import PreTrainedModel

    from headwise.adapters.blocks import block_of
    from headwise.adapters.copies import Copy

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a Hugging Face model, not {type(model).__name__}")
    found, name = unwrap(getattr(recovered, "model", recovered)).rounded, type(model).__name__
    require_supported(name, model.config.model_type)
    require_layer(name, model.config, index := whole("layer", layer, 0))
    path = block_path(model.config.model_type, index)
    module = dict(model.base_model.named_modules()).get(path)
    if module is None or not (block := block_of(module)):
        raise ValueError(f"This {name} has no block of its family's own class at `{path}`.")
    _require_fit(found, model)
    _require_part(found, module, block)
    twin: Any = Copy(model).module
    _install(found, twin.base_model.get_submodule(path), block, twin.config)
    result: Host = twin
    return result


def _require_fit(found: Layer, model: Any) -> None:
    if (found.dim, found.outputs) != (size := model.config.hidden_size, size):
        raise ValueError(
            f"The host's tokens and outputs have {size} entries, but the recovered model maps "
            f"{found.dim} to {found.outputs}. Recover the layer's whole output, with no read-out."
        )
    rotary = hasattr(model.base_model, "rotary_emb")
    if rotary and found.heads and not found.rotary:
        raise ValueError(
            "The host has rotary positions, and the recovered model has none, so it holds at "
            'position 0 at most. Recover the layer without positions="zero".'
        )
    if not rotary and (found.rotary or found.at_position_zero):
        raise ValueError("The recovered layer has rotary positions, and the host has none.")
    if (kernel := model.config._attn_implementation) not in ("sdpa", "eager"):
        raise ValueError(
            f"The masks of {kernel!r} attention cannot be read. Load the host with "
            'attn_implementation="sdpa" or "eager".'
        )


def _require_part(found: Layer, module: torch.nn.Module, block: Block) -> None:
    from torch import nn

    attention, norm = map(module.get_submodule, (block.attention, block.norm))
    where = "before" if block.norm_first(module) else "after"
    if found.norm and found.norm.where != where:
        raise ValueError(
            f"The recovered model has its norm {found.norm.where} the attention, and the host "
            f"has it {where}."
        )
    if not found.norm and isinstance(norm, nn.Identity):
        raise ValueError(
            "This layer's norm went into the sublayer that was substituted earlier, so only "
            "another sublayer can take its place."
        )
    names = [name for part in (attention, norm) for name, _ in part.named_parameters()]
    if found.of_block and any(name.endswith(("bias", "offset")) for name in names):
        raise ValueError(
            "A model recovered from a whole block lacks the attention's constant offset, and the "
            'biases of this host give it one. Recover the layer with part="sublayer".'
        )


def _install(found: Layer, module: torch.nn.Module, block: Block, config: Any) -> None:
    """The block keeps its own forward, and with it the residual, which `found` must not repeat."""
    import torch
    from torch import nn

    from headwise.adapters.replacement import Replacement
    from headwise.models.torch_modules import NormModule

    parts: dict[str, nn.Module] = {}
    if found.norm and found.norm.where == "after":
        parts[block.norm] = NormModule(found.norm)
        found = replace(found, skip=found.skip - np.eye(found.dim), norm=None)
    elif found.norm:
        parts[block.norm] = nn.Identity()
        if np.trace(found.skip) > found.dim / 2:  # else it was recovered without the residual
            found = replace(found, skip=found.skip - np.eye(found.dim))
    place, *projections = block.pieces or (block.attention,)
    old = module.get_submodule(place)
    like = next(module.get_submodule(block.network_norm).parameters())
    parts = {path: x.to(like) for path, x in parts.items()}
    # Recovered factors need not be as well scaled as trained ones, so half precision is avoided.
    dtype = torch.promote_types(like.dtype, torch.float32)
    parts[place] = Replacement(found, old, config).to(like.device, dtype)
    for path, part in (parts | {path: nn.Identity() for path in projections}).items():
        module.set_submodule(path, part.train(module.training))
