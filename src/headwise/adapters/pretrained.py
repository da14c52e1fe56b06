"""Oracles from Hugging Face models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from headwise.adapters.torch import TorchOracle, float_type, from_torch
from headwise.arguments import whole
from headwise.extras import require

if TYPE_CHECKING:
    import torch

# For each `model_type`, where the base model keeps a layer's attention.
PLACES = {
    "bert": "encoder.layer.{}.attention",
    "distilbert": "transformer.layer.{}.attention",
    "electra": "encoder.layer.{}.attention",
    "gpt2": "h.{}.attn",
    "llama": "layers.{}.self_attn",
    "mistral": "layers.{}.self_attn",
    "qwen2": "layers.{}.self_attn",
    "vit": "layers.{}.attention",
    "roberta": "encoder.layer.{}.attention",
    "xlm-roberta": "encoder.layer.{}.attention",
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    layer: int = 0,
    *,
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
) -> TorchOracle:
    """An oracle for one attention layer of a Hugging Face model, counted from 0.

    The keywords are as in `from_torch`. A repository's own code is never run.
    """
    require("transformers", "torch")
    dtype = None if dtype is None else float_type(dtype)
    module = attention_module(name_or_folder, layer)
    return from_torch(module, readout=readout, dtype=dtype, positions=positions)


def attention_module(name_or_folder: str | os.PathLike[str], layer: int) -> torch.nn.Module:
    require("transformers", "torch")
    from transformers import AutoConfig, AutoModel, PretrainedConfig

    name, layer = os.fspath(name_or_folder), whole("layer", layer, 0)
    looks_local = isinstance(name_or_folder, os.PathLike) or name.startswith((".", "/", "~"))
    if looks_local or name.count("/") > 1 or Path(name).is_dir():
        name = str(Path(name).expanduser())
        if not Path(name, "config.json").is_file():
            raise FileNotFoundError(f"there is no folder {name} with a config.json in it")
    # Read as plain data first, so that any other family gets our message and not a prompt.
    kind = PretrainedConfig.get_config_dict(name)[0].get("model_type")
    if kind not in PLACES:
        raise ValueError(
            f"{name} has the model type {kind!r}. Supported: {', '.join(sorted(PLACES))}."
        )
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if (getattr(config, "rope_parameters", None) or {}).get("rope_type") in ("yarn", "longrope"):
        raise ValueError(f"{name} has rotary positions that rescale its scores even at position 0.")
    if layer >= config.num_hidden_layers:
        raise ValueError(f"{name} has layers 0 to {config.num_hidden_layers - 1}, not {layer}.")
    # Eager attention may run its softmax in float32 whatever the model's type; sdpa does not.
    model, report = AutoModel.from_pretrained(
        name, trust_remote_code=False, attn_implementation="sdpa", output_loading_info=True
    )
    place = PLACES[config.model_type].format(layer)
    if any(key.startswith(f"{place}.") for key in report["missing_keys"]):
        raise ValueError(f"The checkpoint of {name} lacks weights for {place}.")
    module: torch.nn.Module = model.get_submodule(place)
    return module
