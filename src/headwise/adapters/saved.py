"""Loading a Hugging Face checkpoint, and confirming that its layers come out as they were saved."""

import copy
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
from transformers import (
    CONFIG_MAPPING,
    MODEL_MAPPING,
    AutoConfig,
    AutoModel,
    PretrainedConfig,
    PreTrainedModel,
)
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file
from transformers.utils.peft_utils import find_adapter_config_file

from headwise.adapters.config_fields import YOURSELF, require_known_fields
from headwise.adapters.hosts import Absent
from headwise.adapters.sites import Site, site_at
from headwise.adapters.stacks import Stack, chosen_stack, stacks_of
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
ATTENTION = r"[\w.]*?(?i:attn|attention)"
TENSORS = {
    "attention": rf"{ATTENTION}\.(?!.*LayerNorm).*\.(weight|bias)",
    "sublayer": rf"({ATTENTION}\..*|\w*(norm|ln_1|ln_attn)\w*)\.(weight|bias|gamma|beta)",
    "block": r"(?!(attention|attn)\.bias).*\.(weight|bias|gamma|beta)",
}
SHARED_TABLES = re.compile("relative_|rel_(emb|pos)|distance_embedding|alibi|position_bias")
# A checkpoint may lack parts, such as a pooler, which are then allocated and filled at random.
MAX_UNSAVED = 10**8


def saved_blocks(
    name_or_folder: str | os.PathLike[str],
    layers: range,
    part: str,
    at_zero: bool,
    tower: str | None,
) -> tuple[torch.nn.ModuleList, list[Site]]:
    """These blocks with `part` as saved, and their sites. Or a `ValueError` or an `OSError`."""
    stack, sites = saved_stack(name_or_folder, layers, part, at_zero, tower)
    return stack.blocks[layers.start : layers.stop], sites


def saved_stack(
    name_or_folder: str | os.PathLike[str],
    layers: range,
    part: str,
    at_zero: bool,
    tower: str | None,
    needed: re.Pattern[str] = SHARED_TABLES,
) -> tuple[Stack, list[Site]]:
    """Likewise, in their tower, whose other blocks are `Absent`.

    Weights outside the blocks may be missing from the files, unless their names match `needed`.
    """
    name = os.fspath(name_or_folder)
    looks_local = isinstance(name_or_folder, os.PathLike) or name.startswith((".", "/", "~"))
    if looks_local or name.count("/") > 1 or Path(name).is_dir():
        name = str(Path(name).expanduser())
        if not any(Path(name, x).is_file() for x in ("config.json", "adapter_config.json")):
            raise FileNotFoundError(f"there is no folder {name} with a config.json in it")
    try:
        return _load(name, layers, part, at_zero, tower, needed)
    except (OSError, ValueError):
        raise
    except Exception as error:  # transformers raises many types for a bad value in a file
        raise FormatError(f"{name} cannot be loaded: {type(error).__name__}: {error}") from error


def _load(
    name: str, layers: range, part: str, at_zero: bool, tower: str | None, needed: re.Pattern[str]
) -> tuple[Stack, list[Site]]:
    # Read as plain data first, so that a repository's own model gets our message and not a prompt.
    if (kind := (fields := _read_fields(name)).get("model_type")) not in list(CONFIG_MAPPING):
        raise ValueError(
            f"{name} has the model type {kind!r}, which transformers does not ship. {YOURSELF}"
        )
    require_known_fields(name, fields, layers, at_zero)
    tensors = _read_headers(name, fields)
    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    empty = _empty_model(name, config, tensors)
    chosen = chosen_stack(name, empty, tower, layers[-1])
    with torch.device("cpu") if torch.empty(0).is_meta else nullcontext():
        model, report = _with_only(type(empty), chosen, layers).from_pretrained(
            name,
            **_kernels(type(empty), config),
            dtype=_exact_type(name, config, tensors, layers, part),
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    model.__class__ = type(empty)
    stack, sites = chosen._replace(tower=model.get_submodule(chosen.prefix.rstrip("."))), []
    for layer in layers:
        if not (site := site_at(stack, layer, at_zero)):
            kind = type(stack.blocks[layer]).__name__
            raise ValueError(f"Layer {layer} of {name}, a {kind}, has no attention.")
        layout, place = site.layout, f"{stack.prefix}{stack.path}.{layer}"
        joined = [layout.attention, layout.norm or layout.attention, *layout.after_attention]
        for path in {"attention": joined[:1], "sublayer": joined}.get(part, [""]):
            _require_all_loaded(name, fields, report, f"{place}.{path}".rstrip("."), needed)
        if site.positions and site.positions.angles is not None and not at_zero:
            ends = f"{place}.{layout.attention}.rotary_emb.inv_freq", "model.rotary_emb.inv_freq"
            keys = [key for key in tensors if key.endswith(ends)]
            _require_saved_angles(name, fields, keys, torch.tensor(site.positions.angles))
        sites.append(site)
    return stack, sites


def _with_only(kind: Any, chosen: Stack, layers: range) -> Any:
    """A model's class without the other blocks, so that transformers never reads their weights."""

    def build(model: Any, *args: Any, **kwargs: Any) -> None:
        kind.__init__(model, *args, **kwargs)
        for stack in list(stacks_of(model)):
            for layer, block in enumerate(stack.blocks):
                if stack[1:] != chosen[1:] or layer not in layers:
                    stack.blocks[layer] = Absent(block)
        # It would also warn of every weight that goes unused, such as the output head's.
        inside = rf"{re.escape(chosen.path)}\.({'|'.join(map(str, layers))})\."
        elsewhere = rf"^(?!.*({inside}|{SHARED_TABLES.pattern}))"
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, elsewhere}

    return type(kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__})


def _kernels(kind: Any, config: PretrainedConfig) -> dict[str, str]:
    """Plain torch's, whatever the config names. Its fused attention leaves out soft-capping."""
    capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
    attention = "sdpa" if kind._supports_sdpa and not capped else "eager"
    return {"attn_implementation": attention, "experts_implementation": "eager"}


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


def _empty_model(name: str, config: PretrainedConfig, tensors: dict[str, Tensor]) -> Any:
    """On the meta device, if the files can fill it."""
    if type(config) not in MODEL_MAPPING:
        raise ValueError(f"transformers has no base model for {name}, a {config.model_type}.")
    with torch.device("meta"):
        empty = AutoModel.from_config(  # type: ignore[no-untyped-call]
            copy.deepcopy(config), trust_remote_code=False, **_kernels(PreTrainedModel, config)
        )
    declared, held = empty.num_parameters(), sum(x.numel() for x in tensors.values())
    if declared > held + MAX_UNSAVED:
        width = config.get_text_config().hidden_size
        raise FormatError(
            f"The config.json of {name} does not match its weights: it declares a hidden size of "
            f"{width:,} and {declared:,} parameters, and they hold {held:,}."
        )
    return empty


def _exact_type(
    name: str, config: PretrainedConfig, tensors: dict[str, Tensor], layers: range, part: str
) -> torch.dtype | str:
    """The config's type, or a finer one if that would round the part's saved weights."""

    def types_of(part: str) -> dict[str, torch.dtype]:
        inside = re.compile(rf"\.({'|'.join(map(str, layers))})\.{TENSORS[part]}$")
        return {key: x.dtype for key, x in tensors.items() if inside.search(key)}

    # An attention with an unusual name is still among its block's tensors.
    types = types_of(part if types_of("attention") else "block")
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
    name: str, fields: dict[str, Any], report: dict[str, Any], place: str, needed: re.Pattern[str]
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
    if missing := sorted(
        key for key in report["missing_keys"] if key.startswith(f"{place}.") or needed.search(key)
    ):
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
