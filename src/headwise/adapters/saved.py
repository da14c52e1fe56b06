"""Loading a Hugging Face checkpoint, and confirming that its layers come out as they were saved."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import nullcontext
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PretrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from headwise.adapters.config_fields import YOURSELF, require_known_fields
from headwise.adapters.families import family_named
from headwise.errors import FormatError
from headwise.models.files import require_contents

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
# What follows the layer's number in the names of a part's tensors. `attn.bias` is a mask.
TENSORS = {
    "attention": r"(attention|attn|self_attn)\.(?!.*LayerNorm).*\.(weight|bias)",
    "sublayer": r"((attention|attn|self_attn)\..*|\w*(norm|ln_1)\w*)\.(weight|bias|gamma|beta)",
    "block": r"(?!(attention|attn)\.bias).*\.(weight|bias|gamma|beta)",
}
SHARED_TABLES = re.compile("relative_|rel_(emb|pos)|distance_embedding|alibi|position_bias")
# A checkpoint may lack parts, such as a pooler, which are then allocated and filled at random.
MAX_UNSAVED = 10**8


def saved_blocks(
    name_or_folder: str | os.PathLike[str], layers: range, part: str, at_zero: bool
) -> tuple[Any, torch.nn.ModuleList]:
    """The base model, and these blocks with `part` as saved. Or a `ValueError` or an `OSError`."""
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


def require_layer(name: str, count: int, layer: int) -> None:
    if layer >= count:
        raise ValueError(f"{name} has layers 0 to {count - 1}, not {layer}.")


def _load(name: str, layers: range, part: str, at_zero: bool) -> tuple[Any, torch.nn.ModuleList]:
    # Read as plain data first, so that any other family gets our message and not a prompt.
    family = family_named(name, (fields := _read_fields(name)).get("model_type"))
    require_known_fields(name, family, fields, layers, at_zero)
    tensors = _read_headers(name, fields)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if config.model_type != family.model_type:
        raise ValueError(f"{name} loads as the unsupported model type {config.model_type!r}.")
    require_layer(name, config.num_hidden_layers, layers[-1])
    _require_room(name, config, tensors)
    with torch.device("cpu") if torch.empty(0).is_meta else nullcontext():
        model, report = AutoModel.from_pretrained(
            name,
            trust_remote_code=False,
            attn_implementation="sdpa",
            dtype=_exact_type(name, config, tensors, layers, part),
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    needed = {"attention": [family.attention], "sublayer": [family.attention, family.norm]}
    for place in (f"{family.blocks}.{layer}" for layer in layers):
        for path in needed.get(part, [""]):
            _require_all_loaded(name, fields, report, f"{place}.{path}".rstrip("."))
        if family.rotary and not at_zero:
            ends = f"{place}.{family.attention}.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"
            keys = [key for key in tensors if key.endswith(ends)]
            _require_saved_angles(name, fields, keys, model.rotary_emb.inv_freq)
    return model, model.get_submodule(family.blocks)[layers.start : layers.stop]


def _read_fields(name: str) -> dict[str, Any]:
    if find_adapter_config_file(name):
        raise ValueError(
            f"{name} holds an adapter, such as LoRA (adapter_config.json), which would be left "
            "out. Merge it and save the result, or load it and pass the layer to from_torch."
        )
    if file := _find(name, "config.json"):
        _read_json(file)
    return PretrainedConfig.get_config_dict(name)[0]


def _weight_files(name: str, fields: dict[str, Any]) -> Iterator[Path]:
    options = [fields["transformers_weights"]] if "transformers_weights" in fields else WEIGHT_FILES
    first = next(filter(None, (_find(name, option) for option in options)), None)
    if first is None:
        raise FileNotFoundError(f"{name} has no weights. Looked for: {', '.join(options)}.")
    files: dict[str, Path | None] = {first.name: first}
    if first.suffix == ".json":
        shards = _read_json(first)["weight_map"].values()
        files = {shard: _find(name, shard) for shard in set(shards)}
    for shard, file in files.items():
        if file is None:
            raise FileNotFoundError(f"{name} lacks {shard}, which its index lists.")
        yield file


def _read_headers(name: str, fields: dict[str, Any]) -> dict[str, Tensor]:
    """Every saved tensor's shape and type, without its values."""
    tensors: dict[str, Tensor] = {}
    for file in _weight_files(name, fields):
        try:
            tensors |= load_state_dict(file, map_location="meta")
        except Exception as error:
            raise FormatError(
                f"{file} cannot be read as weights. It may be damaged, or its download cut off. "
                f"The failure: {type(error).__name__}: {error}"
            ) from error
    for key in ("num_hidden_layers", "n_layer", "n_layers"):
        # Even an empty model takes time and memory for each of its layers.
        if isinstance(layers := fields.get(key), int) and layers > max(len(tensors), 1000):
            raise FormatError(f"{name} declares {layers:,} layers, but has {len(tensors)} tensors.")
    return tensors


def _require_room(name: str, config: PretrainedConfig, tensors: dict[str, Tensor]) -> None:
    with torch.device("meta"):
        empty = AutoModel.from_config(  # type: ignore[no-untyped-call]
            config, trust_remote_code=False, attn_implementation="sdpa"
        )
    declared, held = empty.num_parameters(), sum(x.numel() for x in tensors.values())
    if declared > held + MAX_UNSAVED:
        raise FormatError(
            f"The config.json of {name} does not match its weights: it declares a hidden size of "
            f"{config.hidden_size:,} and {declared:,} parameters, and they hold {held:,}."
        )


def _exact_type(
    name: str, config: PretrainedConfig, tensors: dict[str, Tensor], layers: range, part: str
) -> torch.dtype | str:
    """The config's type, or a finer one if that would round the part's saved weights."""
    inside = re.compile(rf"\.({'|'.join(map(str, layers))})\.{TENSORS[part]}$")
    types = {key: x.dtype for key, x in tensors.items() if inside.search(key)}
    for key, dtype in types.items():
        if dtype not in FLOATS:
            raise ValueError(f"{name} is quantised: {key} is saved as {dtype}. {YOURSELF}")
    declared = [config.dtype] if config.dtype in FLOATS else []
    return reduce(torch.promote_types, [*declared, *types.values()]) if types else "auto"


def _require_saved_angles(name: str, fields: dict[str, Any], keys: list[str], used: Tensor) -> None:
    """transformers drops the rotary frequencies that `keys` name, so they must be those `used`."""
    for file in _weight_files(name, fields) if keys else ():
        held = load_state_dict(file)  # mapped into memory, and read only where it is used
        for key in held.keys() & keys:
            kind = torch.finfo(held[key].dtype)
            slack = max(kind.eps, 1e-5), kind.smallest_normal * kind.eps
            if held[key].shape != used.shape or not used.allclose(held[key].to(used), *slack):
                raise ValueError(
                    f"{name} holds rotary frequencies of its own, {key}, and transformers would "
                    f"use others, from its config.json. {YOURSELF}"
                )


def _require_all_loaded(
    name: str, fields: dict[str, Any], report: dict[str, Any], place: str
) -> None:
    """`report` is transformers' loading info, and `place` is the path of a module that is run."""
    if report["mismatched_keys"]:
        key, found, declared = min(report["mismatched_keys"])
        pruned = " It has pruned heads, which transformers cannot load."
        raise FormatError(
            f"The config.json of {name} does not match its weights: {key} has the size "
            f"{tuple(found)}, not {tuple(declared)}.{pruned if fields.get('pruned_heads') else ''}"
        )
    # Older GPT-2 checkpoints hold the causal mask's fill value, as `masked_bias`.
    dropped = sorted(
        key
        for key in report["unexpected_keys"]
        if (f".{place}." in f".{key}" and not key.endswith(".masked_bias"))
        or (SHARED_TABLES.search(key) and not re.search(r"\.\d+\.", key))
    )
    if dropped:
        raise ValueError(
            f"{name} holds tensors for this layer that transformers would leave out: "
            f"{', '.join(dropped)}. {YOURSELF}"
        )
    if missing := sorted(key for key in report["missing_keys"] if key.startswith(f"{place}.")):
        raise ValueError(f"The checkpoint of {name} lacks weights for {', '.join(missing)}.")


def _find(name: str, filename: str) -> Path | None:
    found = cached_file(name, filename, _raise_exceptions_for_missing_entries=False)
    if found is None:
        return None
    require_contents(found)
    return Path(found)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        fields = json.loads(file.read_bytes())
    except ValueError as error:
        raise FormatError(f"{file} is damaged or cut off: it is not JSON ({error}).") from error
    if not isinstance(fields, dict):
        raise FormatError(f"{file} must hold a JSON object, not {type(fields).__name__}.")
    return fields
