"""`headwise reproduce`."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Annotated

from rich.console import Console
from rich.progress import track
from typer import Option

from headwise.cli.output import AsJson, reporting
from headwise.paper import experiments
from headwise.paper.experiments import PAPER_BINARY64, PAPER_LARGEST, SIZES
from headwise.sweeping.choices import sizes_of
from headwise.sweeping.layers import papers_queries

QUICK, FULL = 5, 100


def reproduce(
    full: Annotated[
        bool, Option("--full", help="100 models a size, and (128,8) too: about an hour.")
    ] = False,
    sizes: Annotated[
        list[str] | None,
        Option(metavar="A,B", help="Dimension x heads, as in 3x4. Default: the paper's."),
    ] = None,
    trials: Annotated[
        int | None, Option(min=1, help=f"Models a size. Default: {QUICK}, or {FULL} with --full.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="Draw other models.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Rerun the experiments of arXiv 2608.03294, and print its figures beside ours."""
    runs, (largest, largest_error) = trials or (FULL if full else QUICK), PAPER_LARGEST
    console = Console(stderr=True)

    def steps(sizes: list[tuple[int, int]], name: str) -> Iterable[tuple[int, int]]:
        return track(sizes, name, console=console, disable=not console.is_terminal)

    with reporting(as_json) as report:
        chosen = sizes and sizes_of(",".join(sizes))
        exact = {
            size: experiments.exact(size, runs, seed)
            for size in steps(chosen or SIZES + [largest] * full, "180 digits")
        }
        report.lines.append(
            "Answers of 180 digits; success is an error below 1e-100. The paper reports\n"
            f"100 of 100 at each of its eight sizes; at the largest, {largest}, {largest_error}."
        )
        report.table(
            ["(d, H)", "paper's count", "our queries", "our successes", "our worst error"],
            [
                [(d, H), papers_queries(d, H), x.learning_queries, _of(x), x.worst_error]
                for (d, H), x in exact.items()
            ],
        )

        rounded = {
            size: experiments.binary64(size, runs, seed)
            for size in steps(chosen or [*PAPER_BINARY64], "binary64")
        }
        report.lines.append("\nAnswers rounded to binary64; success is an error below 1e-2.")
        rows = []
        for size, ours in rounded.items():
            standard, direct = [f"{n}/100" for n in PAPER_BINARY64.get(size, ())] or ["-", "-"]
            cells = [standard, _of(ours["standard"]), direct, _of(ours["direct"])]
            rows.append([size, *cells, _of(ours["isolation"]), ours["isolation"].worst_error])
        header = ["paper", "ours", "paper, direct", "ours, direct", "Isolation", "its worst error"]
        report.table(["(d, H)", *header], rows)
        report.lines.append(
            "\nWe do not know the paper's models. Ours have entries N(0, 1/d), a choice fitted to\n"
            "its binary64 table, so that table's agreement is a fit and not a confirmation."
        )
        report.data = {
            "exact": [{"size": size, **asdict(x)} for size, x in exact.items()],
            "binary64": [
                {"size": size, "paper": PAPER_BINARY64.get(size)}
                | {name: asdict(x) for name, x in ours.items()}
                for size, ours in rounded.items()
            ],
        }


def _of(outcome: experiments.Outcome) -> str:
    return f"{outcome.successes}/{outcome.runs}"
