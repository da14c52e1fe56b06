"""A sweep as a picture: a row for each precision, with successes and queries side by side."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle
from statistics import median

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from headwise.models.plots import Shown
from headwise.sweeping.layers import Population, papers_queries
from headwise.sweeping.trials import Run
from headwise.tables import printable

MARKERS = "osD^vPX"
WIDTH = 0.7  # of the room between two populations, over which the methods' marks are spread
PARAMETERS, PAPER = "parameters", "the paper's 4Hd² − 2H + 1"


def sweep_figure(rows: Sequence[Run]) -> Figure:
    if not rows:
        raise ValueError("the sweep has no rows to plot")
    groups = defaultdict(list)
    for x in rows:
        groups[x.precision, x.method, Population(x.kind, x.dim, x.heads, x.outputs)].append(x)
    precisions, methods, populations = ([*dict.fromkeys(x)] for x in zip(*groups, strict=True))
    named = any(population.kind != "random" for population in populations)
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
        left.set(title=f"{precision}: success", ylabel="runs that succeeded", ylim=(-0.07, 1.07))
        left.yaxis.set_major_formatter(PercentFormatter(1))
        right.set(title=f"{precision}: queries", ylabel="median of the successes", yscale="log")
        for axes in left, right:
            _label(axes, populations, named)

    left, right = panels[0]
    hollow = right.plot([], "o", color="grey", fillstyle="none")
    labels = [*map(printable, methods), "learning queries alone", PARAMETERS, PAPER]
    handles = [*left.lines, *hollow, *right.collections]
    # The labels are set afterwards, since a legend may drop one that starts with an underscore.
    legend = figure.legend(handles, ["-"] * len(labels), loc="outside lower center", ncols=3)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False, usetex=False)
    return figure


def _marks(
    left: Axes, right: Axes, at: list[float], runs: list[list[Run]], marker: str, color: str
) -> None:
    """One method's marks. A failure can be cheap, so only successes count towards the queries."""
    good = [[x for x in rows if x.success] for rows in runs]
    shares = [
        len(some) / len(rows) if rows else np.nan for some, rows in zip(good, runs, strict=True)
    ]
    left.plot(at, shares, marker, color=color)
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
    labels = [f"{x.kind}, " * named + f"{x.dim}×{x.heads}" for x in populations]
    angle, side = (45, "right") if named or len(populations) > 8 else (0, "center")
    axes.set_xticks(
        range(len(populations)), labels, rotation=angle, ha=side, rotation_mode="anchor"
    )
    axes.set(xlabel="dimension d × heads H", xlim=(-0.5, len(populations) - 0.5))
    axes.set_xticks(np.arange(1, len(populations)) - 0.5, minor=True)
    axes.tick_params("x", which="minor", length=0)
    axes.grid(axis="x", which="minor", color="0.9")
