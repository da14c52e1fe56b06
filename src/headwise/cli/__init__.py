"""The `headwise` command: arguments and printing only."""

import typer

from headwise.cli.audit import audit
from headwise.cli.compare import compare
from headwise.cli.demo import demo
from headwise.cli.offline import plan, solve
from headwise.cli.recover import recover
from headwise.cli.reproduce import reproduce

app = typer.Typer(
    help="Recover the heads of an attention layer from its outputs on chosen inputs.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, recover, compare, audit, plan, solve, reproduce):
    app.command()(command)


def main() -> None:
    app(prog_name="headwise")
