"""`headwise audit`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import numpy as np
from typer import Option

from headwise.adapters.entries import activations
from headwise.arguments import MAX_CHARACTERS
from headwise.arrays import Array
from headwise.auditing import running
from headwise.auditing.target import scalar_output
from headwise.cli.output import AsJson, Seed, reporting, require_writable
from headwise.cli.targets import (
    Choice,
    Dim,
    Dtype,
    Part,
    Positions,
    Scalar,
    Target,
    Tower,
    file_of,
    kind_of,
    open_target,
)
from headwise.extras import require
from headwise.models.files import require_contents

Number = TypeVar("Number", int, float)

LAYERS = "The pretrained model's layer, 0 if unset; or 0:2 for blocks 0 and 1."
TOGETHER = (
    "Defences together, such as dtype=float16,max_norm=20, or 'harshest'. It may be repeated."
)


def audit(
    target: Target,
    output: Annotated[Path, Option("--output", "-o", help="The report.")] = Path("report.html"),
    layer: Annotated[str | None, Option(help=LAYERS)] = None,
    part: Part = None,
    dim: Dim = None,
    scalar: Scalar = False,
    dtype: Dtype = None,
    positions: Positions = None,
    tower: Tower = None,
    block: Annotated[bool, Option("--block", help="The target is one pre-norm block.")] = False,
    sees: Annotated[str | None, Option(help="Which outputs are read: all or last.")] = None,
    decimals: Annotated[str | None, Option(help="Roundings to try, such as 5,3,1.")] = None,
    noise: Annotated[str | None, Option(help="Standard deviations of added noise.")] = None,
    max_norm: Annotated[str | None, Option(help="Limits on a token's norm.")] = None,
    max_queries: Annotated[str | None, Option(help="Query budgets.")] = None,
    max_tokens: Annotated[str | None, Option(help="Budgets in tokens.")] = None,
    dtypes: Annotated[str | None, Option(help="Types to serve in: float16,bfloat16.")] = None,
    combined: Annotated[list[str] | None, Option(help=TOGETHER)] = None,
    inputs: Annotated[Path | None, Option(help="A .npy file of sequences (batch, n, dim).")] = None,
    text: Annotated[Path | None, Option(help="Normal texts, one a line, in UTF-8.")] = None,
    limit: Annotated[int | None, Option(help="The most queries for any one attack.")] = None,
    steps: Annotated[int | None, Option(help="The most steps in one training of a copy.")] = None,
    device: Annotated[str | None, Option(help="Where copies are trained, such as cuda.")] = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Report whether a layer can be copied, which defences stop that, and what they cost."""
    with reporting(as_json) as report:
        report.on_interrupt = "An audit cannot be resumed. --limit and --steps make it shorter."
        require("jinja2", "matplotlib", extra="audit")
        require_writable(output, file_of(target), *filter(None, [inputs, text]))
        layers, pretrained = _layers(layer), kind_of(target) == "pretrained"
        if text and (inputs or not pretrained):
            raise ValueError("--text goes with a pretrained model, and takes the place of --inputs")
        texts, several = _texts(text) if text else None, isinstance(layers, range)
        if (block or several) and part is None and pretrained:
            part = "block"
        oracle = open_target(target, dim, Choice(layers, part, dtype, positions, tower))
        X = _sequences(inputs) if inputs else None
        X = activations(target, texts, layers or 0) if texts else X
        notes = [f"layer{'s' * several} {layer or 0}"] * pretrained
        notes += [f"the {part}{'s' * several}"] * bool(part)
        notes += [f"the {tower} tower"] * bool(tower)
        notes += [f"in {dtype}"] * bool(dtype) + ["at position zero"] * bool(positions)
        notes += ["read along one random direction"] * scalar
        if scalar:
            if sees == "all":
                raise ValueError("--scalar reads only the last position, so leave out --sees all")
            seed = seed or 0  # so that the report's seed gives the same direction again
            oracle = scalar_output(oracle, dim, seed)
        found = running.audit(
            oracle,
            dim,
            block=block or part in ("block", "whole") or None,
            sees=sees,
            decimals=_numbers("--decimals", decimals, int),
            noise=_numbers("--noise", noise, float),
            max_norm=_numbers("--max-norm", max_norm, float),
            max_queries=_numbers("--max-queries", max_queries, int),
            max_tokens=_numbers("--max-tokens", max_tokens, int),
            dtypes=None if dtypes is None else dtypes.replace(",", " ").split(),
            combined=combined == ["harshest"] or list(map(_defences, combined or [])) or None,
            inputs=X,
            limit=limit,
            steps=steps,
            device=device,
            name=", ".join([target, *notes]),
            rng=seed,
        )
        report.data |= found.to_dict()
        report.lines.append(str(found))
        found.save(output)
        report.data["output"] = str(output)
        report.lines.append(f"Saved to {output}")


def _layers(text: str | None) -> int | range | None:
    if text is None:
        return None
    if not (found := re.fullmatch(r"(\d+)(?::(\d+))?", text.strip())):
        raise ValueError(f"--layer takes a number, or a range such as 0:2, not {text!r}")
    return range(int(found[1]), int(found[2])) if found[2] else int(found[1])


def _texts(path: Path) -> list[str]:
    require_contents(path)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds NUL characters. Save it as UTF-8.")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{path} holds more than the limit of {MAX_CHARACTERS:,} characters.")
    if not text.strip():
        raise ValueError(f"{path} holds no text.")
    return [line.strip() for line in text.split("\n")]


def _defences(text: str) -> dict[str, Any]:
    found = {}
    for pair in text.split(","):
        kind, _, value = pair.strip().replace("max-", "max_").partition("=")
        if kind in found:
            raise ValueError(f"--combined names {kind} twice in {text!r}; repeat the flag instead")
        read = {"dtype": str, "decimals": int, "max_queries": int, "max_tokens": int}.get(
            kind, float
        )
        try:
            found[kind] = read(value)
        except ValueError:
            raise ValueError(
                f"--combined takes pairs such as dtype=float16,max_norm=20, not {text!r}"
            ) from None
    return found


def _numbers(flag: str, text: str | None, kind: Callable[[str], Number]) -> list[Number] | None:
    if text and re.search(r",0\d", text):
        raise ValueError(f"commas part the numbers in {flag}, so write 10000 and not 10,000")
    try:
        return None if text is None else [kind(word) for word in text.replace(",", " ").split()]
    except ValueError:
        whole = "whole " * (kind is int)
        raise ValueError(f"{flag} takes {whole}numbers with commas between, not {text!r}") from None


def _sequences(path: Path) -> Array:
    require_contents(path)
    with path.open("rb") as file:
        try:
            return np.lib.format.read_array(file, allow_pickle=False)
        except Exception as error:  # a damaged header raises many types, even MemoryError
            raise ValueError(
                f"{path} is not an array of numbers from numpy.save: {error}"
            ) from None
