"""A sweep over budgets as a picture: error against queries, for each layer and precision."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headwise.models.plots import Shown
from headwise.sweeping.plot import MARKERS, add_legend, label_of, population_of
from headwise.sweeping.runs import Run
from headwise.tables import printable

ACROSS = 3  # panels in a row
NO_MODEL = 10  # where an error of this or more is drawn, and a run without a model


def budget_figure(rows: Sequence[Run]) -> Figure:
    groups = defaultdict[tuple[str, str], list[Run]](list)
    for x in rows:
        groups[label_of(population_of(x)), x.precision].append(x)
    names = dict.fromkeys(x.method for x in rows)
    styles = {
        name: {"marker": marker, "color": f"C{index}"}
        for index, (name, marker) in enumerate(zip(names, cycle(MARKERS)))
    }
    across, down = min(len(groups), ACROSS), -(-len(groups) // ACROSS)
    figure = Shown((max(4.5 * across, 6.5), 3.4 * down + 0.8), layout="constrained")
    for place, (title, runs) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(down, across, place, xscale="log", yscale="log")
        for name, style in styles.items():
            _curve(axes, [x for x in runs if x.method == name], **style)
        budgets = sorted({x for line in axes.lines for x in np.ravel(line.get_xdata()) if x})
        axes.set_xticks(budgets, [f"{x:,}" for x in budgets], rotation=45)
        axes.set_xticks([], minor=True)
        axes.axhline(NO_MODEL, color="grey", linestyle="dotted", linewidth=1)
        axes.set(xlabel="queries allowed", ylabel="worst head's error: median and quartiles")
        axes.set_title(", ".join(title), parse_math=False)
    handles = [Line2D([], [], marker=x["marker"], color=x["color"]) for x in styles.values()]
    handles.append(Line2D([], [], color="grey", linestyle="dotted"))
    add_legend(figure, handles, [*map(printable, names), "no model, or wrong heads"])
    return figure


def _curve(axes: Axes, runs: list[Run], marker: str, color: str) -> None:
    """Runs without a budget stand at the most queries that any of them asked."""
    most = max((x.queries for x in runs if x.max_queries is None), default=0)
    errors = defaultdict(list)
    for x in runs:
        error = NO_MODEL if x.error is None else np.clip(x.error, np.finfo(float).tiny, NO_MODEL)
        errors[most if x.max_queries is None else x.max_queries].append(error)
    budgets = sorted(errors)
    quartiles = [np.quantile(errors[x], [0.25, 0.5, 0.75], method="higher") for x in budgets]
    low, middle, high = np.reshape(quartiles, (-1, 3)).T
    axes.plot(budgets, middle, marker=marker, color=color)
    axes.fill_between(budgets, low, high, color=color, alpha=0.2, linewidth=0)
