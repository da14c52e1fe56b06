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
    layer: int = 0,
    *,
    part: str = "attention",
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
) -> TorchOracle:
    """An oracle for one layer of a Hugging Face model, counted from 0.

    `part` is "attention", "sublayer" (with its norm and residual) or "block". The other keywords
    are as in `from_torch`. A repository's own code is never run.
    """
    require("transformers", "torch")
    dtype = None if dtype is None else float_type(dtype)
    block = saved_block(name_or_folder, layer, part_name(part), is_zero(positions))
    return from_torch(block, part=part, readout=readout, dtype=dtype, positions=positions)


def saved_block(
    name_or_folder: str | os.PathLike[str], layer: int, part: str, at_zero: bool
) -> torch.nn.Module:
    """One block, with `part` of it exactly as it was saved, or a `ValueError` or an `OSError`."""
    require("transformers", "torch")
    name, layer = os.fspath(name_or_folder), whole("layer", layer, 0)
    looks_local = isinstance(name_or_folder, os.PathLike) or name.startswith((".", "/", "~"))
    if looks_local or name.count("/") > 1 or Path(name).is_dir():
        name = str(Path(name).expanduser())
        if not any(Path(name, x).is_file() for x in ("config.json", "adapter_config.json")):
            raise FileNotFoundError(f"there is no folder {name} with a config.json in it")
    try:
        return _load(name, layer, part, at_zero)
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


def _load(name: str, layer: int, part: str, at_zero: bool) -> torch.nn.Module:
    import torch
    from transformers import AutoConfig, AutoModel

    from headwise.adapters import saved
    from headwise.adapters.blocks import block_of

    # Read as plain data first, so that any other family gets our message and not a prompt.
    fields = saved.read_fields(name)
    require_supported(name, kind := fields.get("model_type"))
    saved.require_known_fields(name, fields, layer, at_zero)
    tensors = saved.read_headers(name, fields)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != kind:
        raise ValueError(f"{name} loads as the unsupported model type {config.model_type!r}.")
    require_layer(name, config, layer)
    saved.require_room(name, config, tensors)
    with torch.device("cpu") if torch.empty(0).is_meta else nullcontext():
        model, report = AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="sdpa",
            dtype=saved.exact_type(name, config, tensors, layer, part),
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    attention, place = PLACES[config.model_type].format(layer), block_path(config.model_type, layer)
    module: torch.nn.Module = model.get_submodule(place)
    block = block_of(module)
    assert block
    needed = {
        "attention": [attention],
        "sublayer": [attention, f"{place}.{block.norm}"],
        "block": [place],
    }
    for path in needed[part]:
        saved.require_all_loaded(name, fields, report, path)
    return module
