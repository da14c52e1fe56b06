"""What a Hugging Face checkpoint holds, and whether transformers loads a layer of it as saved."""

import json
import re
from collections.abc import Container, Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModel, PretrainedConfig
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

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
# Fields by which other code changes the attention. transformers ignores those it does not know.
VARIANTS = re.compile(
    "position_embedding_type|alibi|relative_(att|pos)|rotary|(^|_)rope|attn_logit|clip_qkv|sinks?$"
    "|qk_?(layer_?)?norm|(sliding|attention)_window$|window_size|query_pre_attn"
    "|(attn|attention)_(multiplier|scale|temperature|softcap)"
)
ROTATES = re.compile(
    r"((use|apply|enable)_)?(rope|rotary)(_dim|_pct|_(pos\w*_)?emb(eddings?)?)?|position_embedding_type"
)
# Older names that transformers translates into `rope_parameters`, by the families that read them.
ROTARY = {"rope_theta", "rope_scaling"}
PARTIAL_ROTARY = {"gpt_neox": {"rotary_pct", "rotary_emb_base", "partial_rotary_factor"}}
# What follows the layer's number in the names of a part's tensors. `attn.bias` is a mask.
TENSORS = {
    "attention": r"(attention|attn|self_attn)\.(?!.*LayerNorm).*\.(weight|bias)",
    "sublayer": r"((attention|attn|self_attn)\..*|\w*(norm|ln_1)\w*)\.(weight|bias|gamma|beta)",
    "block": r"(?!(attention|attn)\.bias).*\.(weight|bias|gamma|beta)",
}
OFF: tuple[object, ...] = (None, False, -1, "", "none", "absolute", [], {})
SHARED_TABLES = re.compile("relative_|rel_(emb|pos)|distance_embedding|alibi|position_bias")
# A checkpoint may lack parts, such as a pooler, which are then allocated and filled at random.
MAX_UNSAVED = 10**8
YOURSELF = "If other code can load it, pass that module to from_torch."


def read_fields(name: str) -> dict[str, Any]:
    if find_adapter_config_file(name):
        raise ValueError(
            f"{name} holds an adapter, such as LoRA (adapter_config.json), which would be left "
            "out. Merge it and save the result, or load it and pass the layer to from_torch."
        )
    if file := _find(name, "config.json"):
        _read_json(file)
    return PretrainedConfig.get_config_dict(name)[0]


def require_known_fields(name: str, fields: dict[str, Any], layers: range, at_zero: bool) -> None:
    for key in ("quantization_config", "quantization", "compression_config"):
        if fields.get(key):
            raise ValueError(f"{name} is quantised: its config.json has a `{key}`. {YOURSELF}")
    for layer, heads in (fields.get("pruned_heads") or {}).items():
        if heads and int(layer) in layers:
            raise ValueError(
                f"Layer {layer} of {name} has pruned heads, {heads}, which transformers cannot "
                "load."
            )
    known = AutoConfig.for_model(fields["model_type"]).to_dict()
    translated = ROTARY | PARTIAL_ROTARY.get(fields["model_type"], set())
    for key, value in _flattened(fields, known):
        # No rotation has an effect at position 0.
        harmless = re.search("rotary|rope", key) if at_zero else key in translated
        whole = key == "partial_rotary_factor" and value == 1
        rotary = "rope_parameters" in known and (harmless or whole)
        unused = key == "sliding_window" and fields.get("use_sliding_window") is False
        # For most fields off is the usual state, but a rotary family's rotation is on.
        off = value in OFF and not (
            value is not None and "rope_parameters" in known and ROTATES.fullmatch(key)
        )
        if VARIANTS.search(key) and not (key in known or off or rotary or unused):
            raise ValueError(
                f"{name} sets {key}={value!r}, which transformers' {fields['model_type']} "
                f"ignores, so a different layer would be run. {YOURSELF}"
            )
    if any(key.startswith("AutoModel") for key in fields.get("auto_map") or ()):
        raise ValueError(
            f"{name} defines its model in code of its own (`auto_map`), which is never run here "
            f"and may attend differently. {YOURSELF}"
        )


def _flattened(fields: dict[str, Any], known: Container[str]) -> Iterator[tuple[str, Any]]:
    """The fields, and those inside each that transformers does not read."""
    for key, value in fields.items():
        yield key, value
        if isinstance(value, dict) and key not in known and key not in ROTARY:
            yield from _flattened(value, ())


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


def read_headers(name: str, fields: dict[str, Any]) -> dict[str, Tensor]:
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


def require_room(name: str, config: PretrainedConfig, tensors: dict[str, Tensor]) -> None:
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


def exact_type(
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


def require_saved_angles(name: str, fields: dict[str, Any], keys: list[str], used: Tensor) -> None:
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


def require_all_loaded(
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
