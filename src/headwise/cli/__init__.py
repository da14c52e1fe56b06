"""The `headwise` command: arguments and printing only."""

from typing import Annotated

import typer

from headwise import __version__
from headwise.cli.audit import audit
from headwise.cli.compare import compare
from headwise.cli.demo import demo
from headwise.cli.offline import plan, solve
from headwise.cli.recover import recover
from headwise.cli.reproduce import reproduce
from headwise.cli.sweep import sweep

app = typer.Typer(
    help="Recover the heads of an attention layer from its outputs on chosen inputs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, recover, compare, audit, sweep, plan, solve, reproduce):
    app.command()(command)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"headwise {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="headwise")
