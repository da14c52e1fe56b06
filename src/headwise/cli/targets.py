"""From a TARGET on the command line to an oracle, or to its weights."""

import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from headwise.adapters.onnx import from_onnx
from headwise.adapters.pretrained import from_pretrained
from headwise.adapters.torch import from_torch
from headwise.adapters.weights import read_weights
from headwise.arguments import dimension
from headwise.cli.scripts import Runner, named_in_script, run_script
from headwise.models.base import Model
from headwise.models.files import Stored
from headwise.models.kinds import read_stored, restored
from headwise.oracle.calls import Oracle
from headwise.recovery.result import Recovery, stored_with_notes

Target = Annotated[
    str,
    Argument(help="A Hugging Face name or folder, an .onnx file, a saved model, or file.py:name."),
]
LayerNumber = Annotated[int | None, Option(help="The pretrained model's layer; 0 if unset.")]
Dim = Annotated[int | None, Option(help="The tokens' dimension, for file.py:name.")]
Scalar = Annotated[bool, Option("--scalar", help="Read a seeded random projection of the output.")]
Dtype = Annotated[str | None, Option(help="The type the layer computes in.")]
Positions = Annotated[
    str | None, Option(help="'zero' puts every token of a rotary layer at position 0.")
]
MaxNorm = Annotated[float | None, Option(help="A limit on each token's norm.")]
MaxLength = Annotated[int | None, Option(help="The longest sequence to send.")]
BatchSize = Annotated[int | None, Option(help="The most sequences in one call.")]


def kind_of(target: str) -> Literal["script", "onnx", "saved", "pretrained"]:
    if ".py:" in target or target.endswith(".py"):
        return "script"
    if target.lower().endswith(".onnx"):
        return "onnx"
    return "saved" if target.endswith(".safetensors") or Path(target).is_file() else "pretrained"


def file_of(target: str) -> Path:
    return Path(target.rpartition(":")[0] if ".py:" in target else target)


def open_target(
    target: str, dim: int | None, layer: int | None, dtype: str | None, positions: str | None
) -> Oracle:
    if kind_of(target) == "pretrained":
        return from_pretrained(target, layer or 0, dtype=dtype, positions=positions)
    if layer is not None:
        raise ValueError(f"--layer goes with a pretrained model, and {target} is a single layer")
    found = _single(target, dim)
    if not _is_module(found):
        _refuse_torch_options(dtype, positions)
    return restored(found) if isinstance(found, Stored) else _oracle(found, dim, dtype, positions)


def open_pair(
    a: str, b: str, dim: int | None, layer: int | None, dtype: str | None, positions: str | None
) -> tuple[Stored | Oracle, Stored | Oracle]:
    """Each target's weights if they can be read, and else its oracle."""
    run = cache(run_script)  # a second run might draw other weights
    single = {x: _single(x, dim, run) for x in dict.fromkeys([a, b]) if kind_of(x) != "pretrained"}
    if a in single and b in single:
        if layer is not None:
            raise ValueError("--layer goes with a pretrained model, and neither of these is one")
        if not any(map(_is_module, single.values())):
            _refuse_torch_options(dtype, positions)
    if layer is None:
        layer = next((x.notes.get("layer") for x in single.values() if isinstance(x, Stored)), None)

    def opened(target: str) -> Stored | Oracle:
        found: Any = single[target] if target in single else read_weights(target, layer or 0)
        if _is_module(found):
            with suppress(TypeError, ValueError):  # its answers can still be judged
                found = read_weights(found)
        if isinstance(found, Model):
            found = found._stored()
        if not isinstance(found, Stored):
            return _oracle(found, dim, dtype, positions)
        dimension(dim, found.layer.dim)  # comparing makes arrays of dim × dim
        return found

    return opened(a), opened(b)


def _single(target: str, dim: int | None, run: Runner = run_script) -> Any:
    """A `Stored`, a torch module or another callable, for a target that is one layer."""
    if kind_of(target) == "saved":
        return read_stored(target)
    if kind_of(target) == "onnx":
        return from_onnx(target, dim=dim)
    found = named_in_script(target, run)
    if isinstance(found, Recovery):
        return stored_with_notes(found)
    if not callable(found):
        raise ValueError(f"{target} is of type {type(found).__name__}, which is not callable")
    return found


def _oracle(found: Any, dim: int | None, dtype: str | None, positions: str | None) -> Oracle:
    oracle: Oracle = (
        from_torch(found, dtype=dtype, positions=positions, dim=dim) if _is_module(found) else found
    )
    return oracle


def _is_module(found: object) -> bool:
    torch = sys.modules.get("torch")  # a script that made a module has imported it
    return torch is not None and isinstance(found, torch.nn.Module)


def _refuse_torch_options(dtype: str | None, positions: str | None) -> None:
    if dtype is not None or positions is not None:
        raise ValueError("--dtype and --positions go with a pretrained model or a torch module")
