"""The model file: safetensors, with a version and a checksum. See docs/format.md."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from headwise.arguments import whole, whole_digits
from headwise.arrays import Array, floats, read_only
from headwise.errors import FormatError
from headwise.models.feed_forward import FeedForward, require_block
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm
from headwise.models.rotary import Rotary
from headwise.models.writing import write_whole
from headwise.precision import balls, from_binary, mpfs, to_binary

MARKS = ("of_block", "at_position_zero")


@dataclass(frozen=True)
class Format:
    name: str
    newest: int  # the latest version that can be read
    vectors: tuple[str, ...] = ()  # further tensors, each with an entry for each output
    has_network: bool = False


@dataclass(frozen=True)
class Stored:
    """A file's contents. `version` is the oldest that can hold them."""

    format: Format
    version: int
    layer: Layer
    scalar: bool
    vectors: dict[str, Array] = field(default_factory=dict)
    notes: dict[str, Any] = field(default_factory=dict)  # where a recovered model came from
    network: FeedForward | None = None
    parallel: bool = False


def oldest_version(layer: Layer) -> int:
    """The first version of the attention format that can hold this layer."""
    if layer.max_length < math.inf:
        return 4
    if layer.norm or layer.rotary or layer.of_block:
        return 3
    return 1 if layer.digits is None else 2


def write(path: str | os.PathLike[str], stored: Stored) -> None:
    layer = stored.layer
    tensors = {"skip": layer.skip, "offset": layer.offset, **stored.vectors}
    for h, head in enumerate(layer.heads):
        own = head.tensors() | {f"v.{i}": factor for i, factor in enumerate(head.v.factors)}
        tensors |= {f"heads.{h}.{name}": array for name, array in own.items()}
    described = {"heads": len(layer.heads), "scalar": stored.scalar, "notes": stored.notes}
    described |= {mark: True for mark in MARKS if getattr(layer, mark)}
    if layer.max_length < math.inf:
        described["max_length"] = layer.max_length
    if norm := layer.norm:
        described["norm"] = {"kind": norm.kind, "where": norm.where, "eps": norm.eps}
        if norm.where == "after":
            tensors |= {"norm.gain": norm.gain, "norm.bias": norm.bias}
    if network := stored.network:
        tensors |= {f"network.{name}": array for name, array in network._arrays().items()}
        fields = {"activation": network.activation, "parallel": stored.parallel}
        described["network"] = fields | {"norm": network.norm.kind, "eps": network.norm.eps}
    if layer.digits is None:
        # safetensors writes the buffer as it lies, which would scramble a transposed array.
        tensors = {name: np.ascontiguousarray(array, "<f8") for name, array in tensors.items()}
    else:
        tensors, described["digits"] = _split(tensors), layer.digits
    about = json.dumps(described)
    metadata = {
        "format": stored.format.name,
        "version": str(stored.version),
        "model": about,
        "sha256": _checksum(about, tensors),
    }
    write_whole(Path(path), [save(tensors, metadata)])


def require_contents(path: str | os.PathLike[str]) -> None:
    """Refuse a Git LFS pointer. A missing file or a folder gets the usual error."""
    with Path(path).open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise FormatError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull`.")


def read(path: str | os.PathLike[str], formats: Iterable[Format]) -> Stored:
    require_contents(path)
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            known, version = _format_of(path, metadata, formats)
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
    except (SafetensorError, AttributeError, TypeError) as error:  # or a type that NumPy lacks
        raise FormatError(
            f"{path} is truncated, damaged or not a safetensors file ({error})"
        ) from error
    about = metadata.get("model", "")
    if metadata.get("sha256") != _checksum(about, tensors):
        raise FormatError(f"{path} is damaged: its contents do not match its checksum")
    try:
        return _assemble(json.loads(about), tensors, known, version)
    except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise FormatError(f"{path} does not hold a valid model ({error!r})") from error


def _format_of(
    path: object, metadata: dict[str, str], formats: Iterable[Format]
) -> tuple[Format, int]:
    if not (known := next((x for x in formats if x.name == metadata.get("format")), None)):
        raise FormatError(
            f"{path} is a safetensors file, but not a headwise model. "
            "For a checkpoint, name its folder or use headwise.read_weights."
        )
    version, newest = metadata.get("version", ""), known.newest
    if version.isdecimal() and int(version) > newest:
        raise FormatError(
            f"{path} is in format version {version}, and this headwise reads up to {newest}. "
            "Upgrade headwise."
        )
    if version not in map(str, range(1, newest + 1)):
        raise FormatError(f"{path} is damaged: its format version is {version!r}")
    return known, int(version)


def _checksum(about: str, tensors: dict[str, Array]) -> str:
    digest = hashlib.sha256(about.encode())
    for name, array in sorted(tensors.items()):
        digest.update(f"{name}:{','.join(map(str, array.shape))}:".encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def _split(tensors: dict[str, Array]) -> dict[str, Array]:
    result = {}
    for name, array in tensors.items():
        result[f"{name}.mantissa"], result[f"{name}.exponent"] = to_binary(balls(array))
    return result


def _join(tensors: dict[str, Array]) -> dict[str, Array]:
    return {
        name: mpfs(from_binary(tensors[f"{name}.mantissa"], tensors[f"{name}.exponent"]))
        for name in {key.rpartition(".")[0] for key in tensors}
    }


def _assemble(
    about: dict[str, Any], tensors: dict[str, Array], known: Format, version: int
) -> Stored:
    digits = whole_digits(about["digits"]) if "digits" in about else None
    if digits is not None:
        tensors = _join(tensors)
    elif not all(a.dtype == np.float64 for a in tensors.values()):
        raise ValueError("a tensor is not float64")
    if not all(np.isfinite(floats(a)).all() for a in tensors.values()):
        raise ValueError("a tensor is not finite")
    d, k = tensors["skip"].shape

    def take(name: str, *shape: int) -> Array:
        if tensors[name].shape != shape:
            raise ValueError(f"{name} has the wrong shape")
        return tensors.pop(name)

    def matrix(name: str, columns: int) -> Matrix:
        factors = [tensors.pop(f"{name}.0")]
        if f"{name}.1" in tensors:
            factors.append(tensors.pop(f"{name}.1"))
        inner = factors[0].shape[-1:]
        wanted = [(d, columns)] if len(factors) == 1 else [(d, *inner), (*inner, columns)]
        if [factor.shape for factor in factors] != wanted:
            raise ValueError(f"{name} has the wrong shape")
        return Matrix(*factors)

    def head(name: str) -> Head:
        v = matrix(f"{name}.v", k)
        if f"{name}.angles" not in tensors:
            return Head(matrix(f"{name}.W", d), take(f"{name}.query_bias", d), v)
        p = tensors[f"{name}.angles"].size
        key, query = take(f"{name}.key", d + 1, 2 * p), take(f"{name}.query", 2 * p, d + 1)
        return Rotary(key, query, take(f"{name}.angles", p)).head(v)

    def norm(fields: dict[str, Any]) -> Norm:
        plain = Norm.plain(fields["kind"], fields["where"], fields["eps"], d)
        if plain.where == "before":
            return plain
        return replace(plain, gain=take("norm.gain", k), bias=take("norm.bias", k))

    heads = tuple(head(f"heads.{h}") for h in range(about["heads"]))
    layer = Layer(heads, tensors.pop("skip"), take("offset", k), digits)
    layer = replace(layer, **{mark: about[mark] for mark in MARKS if mark in about})
    if "max_length" in about:
        layer = replace(layer, max_length=whole("max_length", about["max_length"], 1))
    if "norm" in about:
        layer = replace(layer, norm=norm(about["norm"]))
    _require_consistent(layer, math.inf if known.has_network else version)
    block = _network(about["network"], tensors, layer) if known.has_network else ()
    vectors = {name: take(name, k) for name in known.vectors}
    if tensors or 0 in (d, k) or (about["scalar"] and k != 1):
        raise ValueError("the tensors do not match the description")
    return Stored(known, version, layer, bool(about["scalar"]), vectors, _notes(about), *block)


def _network(about: Any, tensors: dict[str, Array], layer: Layer) -> tuple[FeedForward, bool]:
    names = ["inputs", "outputs", "bias", "offset"]
    names += ["gates", "gate_bias"] * ("network.gates" in tensors)
    arrays = {name: tensors.pop(f"network.{name}") for name in names}
    norm = Norm(about["norm"], eps=about["eps"])
    network = FeedForward(**arrays, activation=about["activation"], norm=norm)
    require_block(layer, network, about["parallel"])
    # Centring again would change the last digits.
    vars(network).update({name: read_only(array) for name, array in arrays.items()})
    return network, about["parallel"]


def _require_consistent(layer: Layer, version: float) -> None:
    if any(type(getattr(layer, mark)) is not bool for mark in MARKS):
        raise ValueError(f"{' and '.join(MARKS)} must be true or false")
    if (needed := oldest_version(layer)) >= 3 and (version < needed or layer.digits):
        raise ValueError(f"its parts need version {needed}, in float64")
    if layer.rotary and layer.at_position_zero:
        raise ValueError("it has rotary positions, but is marked as seen only at position 0")


def _notes(about: dict[str, Any]) -> dict[str, Any]:
    """The notes, if those that a comparison relies on are sound."""

    def numbers(values: Any, least: float) -> bool:
        return type(values) is list and all(
            type(x) in (int, float) and math.isfinite(x) and x >= least for x in values
        )

    def recovery(fields: Any) -> bool:
        return (
            type(fields) is dict
            and numbers([fields.get("error")], 0)
            and numbers(fields.get("uncertainty"), 0)
            and len(fields["uncertainty"]) == about["heads"]
            and numbers(fields.get("unit_uncertainty") or [], 0)
            and type(length := fields.get("checked_length", 1)) is int
            and 0 < length < 2**53
        )

    notes = dict(about["notes"])
    tests: dict[str, Callable[[Any], bool]] = {
        "layer": lambda x: type(x) is int and x >= 0,
        "readout": lambda x: numbers(x, -math.inf),
        "recovery": recovery,
    }
    for name, sound in tests.items():
        if notes.get(name) is not None and not sound(notes[name]):
            raise ValueError(f"its note on the {name} is damaged")
    return notes
