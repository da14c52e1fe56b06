"""Refusing a config that asks for more than transformers would do."""

import dataclasses
import inspect
import re
from collections.abc import Container, Iterator
from typing import Any

from transformers import CONFIG_MAPPING

from headwise.adapters.families import family_of

# Fields by which other code changes the attention. transformers ignores those it does not know.
VARIANTS = re.compile(
    "position_embedding_type|alibi|relative_(att|pos)|rotary|(^|_)rope|attn_logit|clip_qkv|sinks?$"
    "|qk_?(layer_?)?norm|(sliding|attention)_window$|window_size|query_pre_attn"
    "|(attn|attention)_(multiplier|scale|temperature|softcap)"
)
ROTATES = re.compile(
    r"((use|apply|enable)_)?(rope|rotary)(_dim|_pct|_(pos\w*_)?emb(eddings?)?)?|position_embedding_type"
)
ROPE = {"rope_theta", "rope_scaling"}  # older fields that every rotary family translates
OFF: tuple[object, ...] = (None, False, -1, "", "none", "absolute", [], {})
YOURSELF = "If other code can load it, pass that module to from_torch."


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
    _require_read(name, fields, CONFIG_MAPPING[fields["model_type"]], at_zero)
    own_code = any(key.startswith("AutoModel") for key in fields.get("auto_map") or ())
    if own_code and not family_of(fields["model_type"]).upstreamed:
        raise ValueError(
            f"{name} defines its model in code of its own (`auto_map`), which is never run here "
            f"and may attend differently. {YOURSELF}"
        )


def _require_read(name: str, fields: dict[str, Any], kind: Any, at_zero: bool) -> None:
    """`kind` is the class of config that reads these fields."""
    known = {x.name for x in dataclasses.fields(kind)} | {*kind.attribute_map}
    # The class translates the older fields that its source names.
    old = {*ROPE, *re.findall(r'"(\w+)"', inspect.getsource(kind))}
    for key in kind.sub_configs:
        if isinstance(part := fields.get(key), dict) and part.get("model_type") in CONFIG_MAPPING:
            _require_read(name, part, CONFIG_MAPPING[part["model_type"]], at_zero)
    for key, value in _flattened(fields, known | old):
        # No rotation has an effect at position 0.
        harmless = re.search("rotary|rope", key) if at_zero else key in old
        whole = key == "partial_rotary_factor" and value == 1
        rotary = "rope_parameters" in known and (harmless or whole)
        unused = key == "sliding_window" and fields.get("use_sliding_window") is False
        # For most fields off is the usual state, but a rotary family's rotation is on.
        off = value in OFF and not (
            value is not None and "rope_parameters" in known and ROTATES.fullmatch(key)
        )
        if VARIANTS.search(key) and not (key in known | (old - ROPE) or off or rotary or unused):
            raise ValueError(
                f"{name} sets {key}={value!r}, which transformers' {fields['model_type']} "
                f"ignores, so a different layer would be run. {YOURSELF}"
            )


def _flattened(fields: dict[str, Any], known: Container[str]) -> Iterator[tuple[str, Any]]:
    """The fields, and those inside each that transformers does not read."""
    for key, value in fields.items():
        yield key, value
        if isinstance(value, dict) and key not in known:
            yield from _flattened(value, ())
