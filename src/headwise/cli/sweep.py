"""`headwise sweep`."""

from dataclasses import asdict
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import Annotated

from typer import Option

from headwise import sweeping
from headwise.cli.executors import Scheduler, Workers, executor_for
from headwise.cli.output import AsJson, Report, reporting, require_writable
from headwise.cli.scripts import named_in_script, run_script
from headwise.cli.targets import MaxNorm, file_of
from headwise.extras import require
from headwise.models.writing import write_whole
from headwise.sweeping.choices import BUILT_IN, listed
from headwise.sweeping.layers import FORMS
from headwise.sweeping.result import Sweep

PICTURES = ("png", "pdf", "svg", "eps", "jpg", "jpeg")
Items = list[str] | None  # an option that may be repeated, and may hold commas


def _items(meaning: str) -> object:
    return Option(metavar="A,B", help=meaning)


def sweep(
    methods: Annotated[
        Items, _items(f"{', '.join(BUILT_IN)}, or file.py:name. Default: auto.")
    ] = None,
    sizes: Annotated[Items, _items(f"Dimension x heads. Default: {sweeping.SIZES}.")] = None,
    precisions: Annotated[
        Items, _items("Such as float32, 180digits, 6decimals, noise=1e-4. Default: float64.")
    ] = None,
    kinds: Annotated[
        Items, _items("Hard kinds of layer, such as rank-1, or all. Default: random.")
    ] = None,
    ranks: Annotated[
        Items, _items("Of each head. Default: d, or d/H in a real layer's form.")
    ] = None,
    forms: Annotated[Items, _items(f"{', '.join(FORMS)}. Default: bare.")] = None,
    outputs: Annotated[
        int | None, Option(help="The width of an answer. Default: 1, or d for rotary and block.")
    ] = None,
    layers: Annotated[
        Items, _items("Your own: saved models, or file.py:name of a model or a function.")
    ] = None,
    trials: Annotated[int, Option(help="Runs at each point of the axes.")] = sweeping.TRIALS,
    max_error: Annotated[
        float, Option(help="The largest true error of a success.")
    ] = sweeping.MAX_ERROR,
    tell_heads: Annotated[bool, Option(help="Tell the methods the head count.")] = True,
    tol: Annotated[float | None, Option(help="The largest output error to accept.")] = None,
    max_norm: MaxNorm = None,
    max_queries: Annotated[Items, _items("Each run's budget. Several make an axis.")] = None,
    max_seconds: Annotated[float | None, Option(help="Stop a run that takes longer.")] = None,
    seed: Annotated[int, Option(min=0, help="Draw other layers.")] = 0,
    output: Annotated[Path | None, Option("--output", "-o", help="Save the rows as CSV.")] = None,
    resume: Annotated[bool, Option("--resume", help="Keep the rows already in -o.")] = False,
    plot: Annotated[Path | None, Option(help="Save a picture, such as runs.png.")] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    as_json: AsJson = False,
) -> None:
    """Run several methods on the same seeded layers, and compare their successes and costs."""
    with reporting(as_json) as report:
        names = listed("--methods", ",".join(methods or ["auto"]))
        hidden = listed("--layers", ",".join(layers)) if layers else []
        scripts = [name for name in names + hidden if ".py" in name]
        _require_outputs(output, plot, [file_of(name) for name in scripts + hidden])
        if resume and output is None:
            raise ValueError("--resume needs the file of the rows so far, as -o runs.csv")
        run = cache(run_script)  # a file with several methods is run once
        own = {name: named_in_script(name, run, classes=True) for name in scripts}
        with executor_for(workers, scheduler) as executor:
            try:
                found = sweeping.sweep(
                    {name: own.get(name, name) for name in names},
                    sizes=",".join(sizes or [sweeping.SIZES]),
                    precisions=",".join(precisions or ["float64"]),
                    kinds=",".join(kinds or ["random"]),
                    ranks=",".join(ranks) if ranks else None,
                    forms=",".join(forms or ["bare"]),
                    layers={name: own.get(name, name) for name in hidden} or None,
                    trials=trials,
                    outputs=outputs,
                    max_error=max_error,
                    tell_heads=tell_heads,
                    tol=tol,
                    max_norm=max_norm,
                    max_queries=",".join(max_queries) if max_queries else None,
                    max_seconds=max_seconds,
                    rng=seed,
                    path=output,
                    resume=resume,
                    executor=executor,
                )
            except BaseException as error:
                if (found := getattr(error, "partial", Sweep(()))).rows:
                    report.on_interrupt = f"The {len(found.rows)} runs that finished are kept."
                    _present(report, found, output, plot)
                raise
        _present(report, found, output, plot)


def _require_outputs(output: Path | None, plot: Path | None, inputs: list[Path]) -> None:
    if output is not None:
        require_writable(output, *inputs)
    if plot is not None:
        require("matplotlib")
        if plot.suffix[1:].lower() not in PICTURES:
            raise ValueError(f"--plot must end in one of .{', .'.join(PICTURES)}, unlike {plot}")
        if output is not None and output.resolve() == plot.resolve():
            raise ValueError(f"-o and --plot both name {plot}")
        require_writable(plot, *inputs)


def _present(report: Report, found: Sweep, output: Path | None, plot: Path | None) -> None:
    """The rows come first, so that a file that cannot be written does not cost them."""
    report.data["rows"] = [asdict(row) for row in found.rows]
    report.lines.append(str(found))
    if output is not None:
        found.save(output)
        report.data["output"] = str(output)
        report.lines.append(f"Saved to {output}")
    if plot is not None:
        found.plot().savefig(picture := BytesIO(), format=plot.suffix[1:].lower(), dpi=150)
        write_whole(plot, [picture.getvalue()])
        report.data["plot"] = str(plot)
        report.lines.append(f"Plotted in {plot}")
