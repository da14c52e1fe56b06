"""Oracles from Hugging Face models."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike

from headwise.adapters.torch import TorchOracle, float_type, from_torch, is_zero, part_name
from headwise.arguments import whole
from headwise.errors import FormatError
from headwise.extras import require

if TYPE_CHECKING:
    import torch

# For each `model_type`, where the base model keeps a layer's attention. Its parent is the block.
PLACES = {
    "bert": "encoder.layer.{}.attention",
    "distilbert": "transformer.layer.{}.attention",
    "electra": "encoder.layer.{}.attention",
    "gpt2": "h.{}.attn",
    "gpt_neox": "layers.{}.attention",
    "llama": "layers.{}.self_attn",
    "mistral": "layers.{}.self_attn",
    "qwen2": "layers.{}.self_attn",
    "vit": "layers.{}.attention",
    "roberta": "encoder.layer.{}.attention",
    "whisper": "encoder.layers.{}.self_attn",
    "xlm-roberta": "encoder.layer.{}.attention",
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    layer: int | range = 0,
    *,
    part: str = "attention",
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
) -> TorchOracle:
    """An oracle for one layer of a Hugging Face model, counted from 0.

    `part` is "attention", "sublayer" (with its norm and residual) or "block". With "block", `layer`
    may be a range of consecutive layers. The other keywords are as in `from_torch`. A repository's
    own code is never run.
    """
    require("transformers", "torch")
    import torch

    from headwise.adapters.parts import StackPart, choose

    asked = None if dtype is None else float_type(dtype)
    layers, part, at_zero = consecutive(layer), part_name(part), is_zero(positions)
    if layers[1:] and part != "block":
        raise ValueError('Several layers run as whole blocks: pass part="block" (--part block).')
    model = saved_model(name_or_folder, layers, part, at_zero)
    blocks = torch.nn.ModuleList(block_in(model, x) for x in layers)
    if not layers[1:]:
        return from_torch(blocks[0], part=part, readout=readout, dtype=asked, positions=positions)
    parts = [known for block in blocks if (known := choose(block, part, at_zero)[1])]
    return TorchOracle(blocks, StackPart(parts), readout, asked)


def consecutive(layer: object) -> range:
    if not isinstance(layer, range):
        return range(first := whole("layer", layer, 0), first + 1)
    if not layer or layer.start < 0 or layer.step != 1:
        raise ValueError(
            f"layer must hold one or more consecutive layers, as range(0, 2) does, not {layer}"
        )
    return layer


def saved_model(
    name_or_folder: str | os.PathLike[str], layers: range, part: str, at_zero: bool
) -> Any:
    """The base model, with `part` of these layers as saved, or a `ValueError` or an `OSError`."""
    require("transformers", "torch")
    name = os.fspath(name_or_folder)
    looks_local = isinstance(name_or_folder, os.PathLike) or name.startswith((".", "/", "~"))
    if looks_local or name.count("/") > 1 or Path(name).is_dir():
        name = str(Path(name).expanduser())
        if not any(Path(name, x).is_file() for x in ("config.json", "adapter_config.json")):
            raise FileNotFoundError(f"there is no folder {name} with a config.json in it")
    try:
        return _load(name, layers, part, at_zero)
    except (OSError, ValueError):
        raise
    except Exception as error:  # transformers raises many types for a bad value in a file
        raise FormatError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error


def require_supported(name: str, kind: object) -> None:
    from headwise.adapters.families import refuse_outside

    refuse_outside(kind)
    if kind not in list(PLACES):
        raise ValueError(
            f"{name} has the model type {kind!r}. Supported: {', '.join(sorted(PLACES))}."
        )


def require_layer(name: str, config: Any, layer: int) -> None:
    if layer >= config.num_hidden_layers:
        raise ValueError(f"{name} has layers 0 to {config.num_hidden_layers - 1}, not {layer}.")


def block_path(kind: str, layer: int) -> str:
    return PLACES[kind].format(layer).rpartition(".")[0]


def block_in(model: Any, layer: int) -> torch.nn.Module:
    block: torch.nn.Module = model.get_submodule(block_path(model.config.model_type, layer))
    return block


def _load(name: str, layers: range, part: str, at_zero: bool) -> Any:
    import torch
    from transformers import AutoConfig, AutoModel

    from headwise.adapters import saved
    from headwise.adapters.blocks import block_of

    # Read as plain data first, so that any other family gets our message and not a prompt.
    fields = saved.read_fields(name)
    require_supported(name, kind := fields.get("model_type"))
    saved.require_known_fields(name, fields, layers, at_zero)
    tensors = saved.read_headers(name, fields)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != kind:
        raise ValueError(f"{name} loads as the unsupported model type {config.model_type!r}.")
    require_layer(name, config, layers[-1])
    saved.require_room(name, config, tensors)
    with torch.device("cpu") if torch.empty(0).is_meta else nullcontext():
        model, report = AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="sdpa",
            dtype=saved.exact_type(name, config, tensors, layers, part),
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    for layer in layers:
        attention = PLACES[config.model_type].format(layer)
        place, block = block_path(config.model_type, layer), block_of(block_in(model, layer))
        assert block
        needed = {
            "attention": [attention],
            "sublayer": [attention, f"{place}.{block.norm}"],
            "block": [place],
        }
        for path in needed[part]:
            saved.require_all_loaded(name, fields, report, path)
        if hasattr(model, "rotary_emb") and not at_zero:
            ends = f"{attention}.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"
            keys = [key for key in tensors if key.endswith(ends)]
            saved.require_saved_angles(name, fields, keys, model.rotary_emb.inv_freq)
    return model
