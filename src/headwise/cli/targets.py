"""From a TARGET on the command line to an oracle."""

import runpy
import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from headwise.adapters.onnx import from_onnx
from headwise.adapters.pretrained import from_pretrained
from headwise.adapters.torch import from_torch
from headwise.errors import OracleError
from headwise.models.kinds import load
from headwise.oracle.calls import Oracle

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
    kind = kind_of(target)
    if kind == "pretrained":
        return from_pretrained(target, layer or 0, dtype=dtype, positions=positions)
    if layer is not None:
        raise ValueError(f"--layer goes with a pretrained model, and {target} is a single layer")
    if kind == "script":
        oracle = _from_script(target)
        if "torch" in sys.modules and isinstance(oracle, sys.modules["torch"].nn.Module):
            return from_torch(oracle, dtype=dtype, positions=positions, dim=dim)
    else:
        oracle = from_onnx(target, dim=dim) if kind == "onnx" else load(target)
    if dtype is not None or positions is not None:
        raise ValueError("--dtype and --positions go with a pretrained model or a torch module")
    return oracle


def _from_script(target: str) -> Oracle:
    if target.endswith(".py"):
        raise ValueError(f"name the callable in the file, as in {target}:oracle")
    file, _, name = target.rpartition(":")
    sys.path.insert(0, str(Path(file).resolve(strict=True).parent))  # as `python file.py` does
    try:
        names = runpy.run_path(file)
    except Exception as error:
        raise OracleError(f"Running {file} raised {error!r}.") from error
    oracle: Oracle | None = names.get(name)
    if not callable(oracle):
        raise ValueError(f"{file} has no callable named {name!r}")
    return oracle
