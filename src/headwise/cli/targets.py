"""From a TARGET on the command line to an oracle, or to its weights."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from headwise.adapters.entries import (
    from_pretrained,
    from_torch,
    is_module,
    is_zero,
    part_name,
    read_weights,
)
from headwise.adapters.onnx import from_onnx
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
Part = Annotated[
    str | None,
    Option(help="Of the layer: attention, sublayer (with norm and residual), block or whole."),
]
Dim = Annotated[int | None, Option(help="The tokens' dimension, for file.py:name.")]
Scalar = Annotated[bool, Option("--scalar", help="Read a seeded random projection of the output.")]
Dtype = Annotated[str | None, Option(help="The type the layer computes in.")]
Positions = Annotated[
    str | None, Option(help="'zero' puts every token of a rotary layer at position 0.")
]
Tower = Annotated[str | None, Option(help="Of a model with several: text, vision or audio.")]
MaxNorm = Annotated[float | None, Option(help="A limit on each token's norm.")]
MaxLength = Annotated[int | None, Option(help="The longest sequence to send.")]
BatchSize = Annotated[int | None, Option(help="The most sequences in one call.")]


@dataclass(frozen=True)
class Choice:
    """What to run of a pretrained model or a torch module, and how. None is the default."""

    layer: int | range | None
    part: str | None
    dtype: str | None
    positions: str | None
    tower: str | None

    def __post_init__(self) -> None:
        is_zero(self.positions)
        if self.part is not None:
            part_name(self.part)

    @property
    def flag_for_a_model(self) -> str | None:
        """One that was given, and that a single layer has no use for."""
        return "--layer" if self.layer is not None else self.tower and "--tower"

    def notes(self, target: str) -> dict[str, object]:
        """What a saved model keeps, so that `compare` can find the same layer again."""
        if kind_of(target) != "pretrained":
            return {"layer": None, "part": self.part, "positions": self.positions}
        part = self.part or "attention"
        tower = {"tower": self.tower} if self.tower else {}
        return {"layer": self.layer or 0, "part": part, "positions": self.positions, **tower}

    def matching(self, stored: Stored) -> "Choice":
        """With whatever was left unset as in a model's notes, or else as the model shows."""
        notes, found = stored.notes, stored.layer
        shown = "block" if found.of_block else "sublayer" if found.norm else None
        shown = "whole" if stored.network else shown
        # Files without a note on positions date from when a rotary layer ran only at position 0.
        older = notes.get("layer") is not None and "positions" not in notes
        zero = "zero" if found.at_position_zero or older else notes.get("positions")
        return replace(
            self,
            layer=notes.get("layer") if self.layer is None else self.layer,
            part=self.part or notes.get("part") or shown,
            positions=self.positions or zero,
            tower=self.tower or notes.get("tower"),
        )


def kind_of(target: str) -> Literal["script", "onnx", "saved", "pretrained"]:
    if ".py:" in target or target.endswith(".py"):
        return "script"
    if target.lower().endswith(".onnx"):
        return "onnx"
    return "saved" if target.endswith(".safetensors") or Path(target).is_file() else "pretrained"


def file_of(target: str) -> Path:
    return Path(target.rpartition(":")[0] if ".py:" in target else target)


def open_target(target: str, dim: int | None, choice: Choice) -> Oracle:
    if kind_of(target) == "pretrained":
        layer, part = 0 if choice.layer is None else choice.layer, choice.part or "attention"
        return from_pretrained(
            target,
            layer,
            part=part,
            dtype=choice.dtype,
            positions=choice.positions,
            tower=choice.tower,
        )
    if flag := choice.flag_for_a_model:
        raise ValueError(f"{flag} goes with a pretrained model, and {target} is a single layer")
    found = _single(target, dim)
    if not is_module(found):
        _refuse_torch_options(choice)
    return restored(found) if isinstance(found, Stored) else _oracle(found, dim, choice)


def open_pair(
    a: str, b: str, dim: int | None, choice: Choice
) -> tuple[Stored | Oracle, Stored | Oracle]:
    """Each target's weights if they can be read, and else its oracle."""
    run = cache(run_script)  # a second run might draw other weights
    single = {x: _single(x, dim, run) for x in dict.fromkeys([a, b]) if kind_of(x) != "pretrained"}
    single = {
        x: found._stored() if isinstance(found, Model) else found for x, found in single.items()
    }
    if a in single and b in single:
        if flag := choice.flag_for_a_model:
            raise ValueError(f"{flag} goes with a pretrained model, and neither of these is one")
        if not any(map(is_module, single.values())):
            _refuse_torch_options(choice)
    stored = next((x for x in single.values() if isinstance(x, Stored)), None)
    read = choice.matching(stored) if stored else choice

    def weights(source: Any, layer: Any, part: str) -> Stored:
        tower = None if is_module(source) else read.tower
        return read_weights(
            source, layer, part=read.part or part, positions=read.positions, tower=tower
        )._stored()

    def opened(target: str) -> Stored | Oracle:
        found = (
            single[target] if target in single else weights(target, read.layer or 0, "attention")
        )
        if is_module(found):
            with suppress(TypeError, ValueError):  # its answers can still be judged
                found = weights(found, 0, _whole(found))
        if not isinstance(found, Stored):
            return _oracle(found, dim, choice)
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


def _oracle(found: Any, dim: int | None, choice: Choice) -> Oracle:
    if not is_module(found):
        oracle: Oracle = found
        return oracle
    return from_torch(
        found, part=choice.part, dtype=choice.dtype, positions=choice.positions, dim=dim
    )


def _whole(module: Any) -> str:
    """The part that is all of a module."""
    from headwise.adapters.modules import is_block

    return "block" if is_block(module) else "attention"


def _refuse_torch_options(choice: Choice) -> None:
    if (choice.part, choice.dtype, choice.positions) != (None, None, None):
        raise ValueError(
            "--part, --dtype and --positions go with a pretrained model or a torch module"
        )
