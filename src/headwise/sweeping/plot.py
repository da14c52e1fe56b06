"""A sweep as a picture: a row for each precision, with successes and queries side by side."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from statistics import median

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from headwise.models.plots import Shown
from headwise.sweeping.layers import Population, papers_queries
from headwise.sweeping.runs import Run, successes
from headwise.tables import printable

MARKERS = "osD^vPX"
WIDTH = 0.7  # of the room between two populations, over which the methods' marks are spread
PARAMETERS, PAPER = "parameters", "the paper's 4Hd² − 2H + 1"


def sweep_figure(rows: Sequence[Run]) -> Figure:
    groups = defaultdict(list)
    for x in rows:
        groups[x.precision, x.method, population_of(x)].append(x)
    precisions, methods, populations = ([*dict.fromkeys(x)] for x in zip(*groups, strict=True))
    named = any("," in label_of(population) for population in populations)
    width = max(4.5, len(populations) * max(0.3, 0.12 * len(methods)))
    height = (2.8 + 1.2 * named) * len(precisions) + 0.5 + 0.12 * len(methods)
    figure = Shown((2 * width, height), layout="constrained")

    panels = figure.subplots(len(precisions), 2, sharey="col", squeeze=False)
    for precision, (left, right) in zip(precisions, panels, strict=True):
        for index, (method, marker) in enumerate(zip(methods, cycle(MARKERS))):
            at = np.arange(len(populations)) + WIDTH * ((index + 0.5) / len(methods) - 0.5)
            runs = [groups[precision, method, population] for population in populations]
            _marks(left, right, at.tolist(), runs, marker, f"C{index}")
        _references(right, populations)
        left.set(
            title=f"{precision}: success", ylabel="successes, with 95% interval", ylim=(-0.07, 1.07)
        )
        left.yaxis.set_major_formatter(PercentFormatter(1))
        right.set(title=f"{precision}: queries", ylabel="median of the successes", yscale="log")
        for axes in left, right:
            _label(axes, populations, named)

    left, right = panels[0]
    hollow = right.plot([], "o", color="grey", fillstyle="none")
    labels = [*map(printable, methods), "learning queries alone", PARAMETERS, PAPER]
    add_legend(figure, [*left.lines, *hollow, *right.collections], labels)
    return figure


def population_of(run: Run) -> Population:
    return Population(run.kind, run.dim, run.heads, run.outputs, run.rank, run.form)


def label_of(x: Population) -> str:
    parts = [x.kind] * (x.kind != "random") + [x.form] * (x.form != "bare")
    return printable(", ".join([*parts, f"{x.dim}×{x.heads}", *[f"rank {x.rank}"] * bool(x.rank)]))


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    # The labels are set afterwards, since a legend may drop one that starts with an underscore.
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=3)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)


def _marks(
    left: Axes, right: Axes, at: list[float], runs: list[list[Run]], marker: str, color: str
) -> None:
    """One method's marks. A failure can be cheap, so only successes count towards the queries."""
    good = [[x for x in rows if x.success] for rows in runs]
    shares, *ends = np.transpose([successes(rows) if rows else [np.nan] * 3 for rows in runs])
    left.plot(at, shares, marker, color=color)
    left.vlines(at, *ends, color=color, alpha=0.4)
    for field, fill in ("queries", "full"), ("learning_queries", "none"):
        counts = [median(getattr(x, field) for x in rows) if rows else 0 for rows in good]
        right.plot(at, [count or np.nan for count in counts], marker, color=color, fillstyle=fill)


def _references(axes: Axes, populations: list[Population]) -> None:
    at = np.arange(len(populations))
    parameters = [max(x.parameters, 1) for x in populations]
    papers = [papers_queries(x.dim, x.heads) for x in populations]
    axes.hlines(parameters, at - 0.45, at + 0.45, "black", "solid", linewidth=1)
    axes.hlines(papers, at - 0.45, at + 0.45, "black", "dashed", linewidth=1)


def _label(axes: Axes, populations: list[Population], named: bool) -> None:
    labels = [label_of(x) for x in populations]
    angle, side = (45, "right") if named or len(populations) > 8 else (0, "center")
    axes.set_xticks(
        range(len(populations)),
        labels,
        rotation=angle,
        ha=side,
        rotation_mode="anchor",
        parse_math=False,
    )
    axes.set(xlabel="dimension d × heads H", xlim=(-0.5, len(populations) - 0.5))
    axes.set_xticks(np.arange(1, len(populations)) - 0.5, minor=True)
    axes.tick_params("x", which="minor", length=0)
    axes.grid(axis="x", which="minor", color="0.9")
