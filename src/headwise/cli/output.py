"""What every command shares: text or JSON on stdout, errors on stderr, and the exit status."""

import json
import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field, fields
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import typer

from headwise.arrays import norm
from headwise.errors import HeadwiseError, OracleError, RecoveryError
from headwise.models.attention import unwrap
from headwise.models.files import Stored, write
from headwise.result import Recovery, ranks

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Save the model here.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Make the run repeatable.")]


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    status: int = 0

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        cells = [
            header,
            *([f"{x:.2e}" if isinstance(x, float) else str(x) for x in r] for r in rows),
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        self.lines += ["  ".join(map(str.rjust, row, widths)) for row in cells]

    def recovery(self, result: Recovery) -> None:
        self.data |= recovery_fields(result)
        stages = ", ".join(f"{name} {count:,}" for name, count in result.queries_by_stage.items())
        self.lines += [
            f"Recovered {result.model.heads} heads in {result.queries:,} queries ({stages}).",
            f"Output error on fresh queries {result.error:.1e}; oracle's noise {result.noise:.1e}.",
        ]
        heads = zip(unwrap(result.model).heads, ranks(result), result.uncertainty, strict=True)
        self.table(
            ["head", "rank", "|W|", "|query bias|", "|v|", "uncertainty"],
            [[h, r, x.W.norm, norm(x.bias), x.v.norm, u] for h, (x, r, u) in enumerate(heads)],
        )

    def save(self, result: Recovery, path: Path, **notes: object) -> None:
        layer = unwrap(result.model)
        write(
            path, Stored(layer, layer.outputs == 1, {"recovery": recovery_fields(result), **notes})
        )
        self.data["output"] = str(path)
        self.lines.append(f"Saved to {path}")


def recovery_fields(result: Recovery) -> dict[str, Any]:
    layer = unwrap(result.model)
    return {item.name: getattr(result, item.name) for item in fields(result)} | {
        "model": {"dim": layer.dim, "heads": len(layer.heads), "outputs": layer.outputs},
        "uncertainty": result.uncertainty.tolist(),
        "method": result.method and type(result.method).__name__,
    }


@contextmanager
def reporting(as_json: bool) -> Iterator[Report]:
    """Run a command's body, print its report, and exit with its status."""
    report = Report()
    try:
        with redirect_stdout(sys.stderr):  # a user's oracle may print
            yield report
    except (HeadwiseError, ImportError, OSError, TypeError, ValueError) as error:
        if isinstance(error, OracleError) and error.__cause__:
            traceback.print_exception(error.__cause__)
        if isinstance(error, RecoveryError):
            report.data |= recovery_fields(error.partial) if error.partial else {"verified": False}
        report.data |= {"failure": type(error).__name__, "message": str(error)}
        report.status = 1 if isinstance(error, RecoveryError) else 2
        typer.echo(f"headwise: {error}", err=True)
    if as_json:
        typer.echo(json.dumps(_finite(report.data)))
    elif report.lines:
        typer.echo("\n".join(report.lines))
    raise typer.Exit(report.status)


def require_writable(path: Path, *inputs: Path) -> None:
    """Fail now, and not after the queries are spent."""
    if path.resolve() in map(Path.resolve, inputs):
        raise ValueError(f"{path} is an input to this command; save the result elsewhere")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file to write")
    try:
        TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
