"""What every command shares: text or JSON on stdout, errors on stderr, and the exit status."""

import json
import math
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from headwise.errors import HeadwiseError, OracleError, RecoveryError
from headwise.models.base import attention_of
from headwise.models.files import write
from headwise.models.writing import try_writing
from headwise.recovery.result import Recovery, recovery_fields, stored_with_notes
from headwise.tables import text_table

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
Output = Annotated[Path | None, typer.Option("--output", "-o", help="Save the model here.")]
Seed = Annotated[int | None, typer.Option(min=0, help="Make the run repeatable.")]

INTERRUPTED = 130  # 128 + SIGINT, as a shell reports it
EXPECTED = (HeadwiseError, ImportError, MemoryError, OSError, TypeError, ValueError)


@dataclass
class Report:
    lines: list[str] = field(default_factory=list)
    data: dict[str, Any] = field(default_factory=dict)
    status: int = 0
    on_interrupt: str = "Run the command again to start afresh."

    def table(self, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
        self.lines.append(text_table(header, rows))

    def recovery(self, result: Recovery) -> None:
        norm, caveats = attention_of(result.model).norm, result.model.caveats
        described = norm and {"kind": norm.kind, "where": norm.where, "eps": norm.eps}
        self.data |= recovery_fields(result) | {"norm": described, "caveats": list(caveats)}
        self.lines.append(str(result))

    def save(self, result: Recovery, path: Path, **notes: object) -> None:
        write(path, stored_with_notes(result, **notes))
        self.data["output"] = str(path)
        self.lines.append(f"Saved to {path}")

    def fail(self, kind: type[BaseException], message: str, status: int) -> None:
        self.data |= {"failure": kind.__name__, "message": message}
        self.status = status
        typer.echo(f"headwise: {message}", err=True)


@contextmanager
def reporting(as_json: bool) -> Iterator[Report]:
    """Run a command's body, print its report, and exit with its status."""
    report = Report()
    try:
        with redirect_stdout(sys.stderr):  # a user's oracle may print
            yield report
    except KeyboardInterrupt:
        report.fail(KeyboardInterrupt, f"Interrupted. {report.on_interrupt}", INTERRUPTED)
    except RecoveryError as error:
        report.data |= recovery_fields(error.partial) if error.partial else {"verified": False}
        report.data["queries"] = error.queries  # of the whole run, which may outlast its best model
        report.fail(type(error), str(error), 1)
    except EXPECTED as error:
        if isinstance(error, OracleError) and error.__cause__:
            traceback.print_exception(error.__cause__)
        report.fail(type(error), str(error) or repr(error), 2)
    except SystemExit as error:  # as from a module's trial run, before it is an oracle
        traceback.print_exception(error)
        report.fail(OracleError, f"The target called sys.exit({error.code!r}).", 2)
    except Exception as error:  # Python's own status of 1 would read as a verdict on the layer
        traceback.print_exception(error)
        report.fail(type(error), f"The command stopped on an unexpected {error!r}.", 2)
    if as_json:
        typer.echo(json.dumps(_finite(report.data)))
    elif report.lines:
        typer.echo("\n".join(report.lines))
    raise typer.Exit(report.status)


def require_writable(path: Path, *inputs: Path) -> None:
    """Fail now, and not after the queries are spent."""
    if os.path.realpath(path) in map(os.path.realpath, inputs):
        raise ValueError(f"{path} is an input to this command; save the result elsewhere")
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name a file to write")
    try:
        try_writing(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error


def _finite(value: Any) -> Any:
    """JSON has no infinity, so it becomes null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
