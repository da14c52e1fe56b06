"""What every command shares: text or JSON on stdout, errors on stderr, and the exit status."""

import json
import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryFile
from typing import Annotated, Any

import typer

from headwise.errors import HeadwiseError, OracleError, RecoveryError
from headwise.models.files import write
from headwise.recovery.result import Recovery, recovery_fields, stored_with_notes
from headwise.tables import text_table

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Save the model here.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Make the run repeatable.")]


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    status: int = 0

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self.lines.append(text_table(header, rows))

    def recovery(self, result: Recovery) -> None:
        self.data |= recovery_fields(result)
        self.lines.append(str(result))

    def save(self, result: Recovery, path: Path, **notes: object) -> None:
        write(path, stored_with_notes(result, **notes))
        self.data["output"] = str(path)
        self.lines.append(f"Saved to {path}")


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
