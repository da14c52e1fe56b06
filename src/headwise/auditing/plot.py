"""The report's picture: how well the heads were found under each setting, and what it costs."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from headwise.auditing.rows import NEARLY, Row, percent

MARKS = {"leaks": ("o", "#b42318"), "stopped": ("X", "#175cd3"), "no conclusion": ("s", "#98a2b3")}
LEAST, MOST = 1e-6, 1.0  # figures beyond these are drawn at the edge
TICKS = 1e-6, 1e-4, 1e-2, 1.0


def picture(rows: Sequence[Row], narrow: bool) -> str:
    """A PNG in base 64. The `narrow` one is for a phone, and has one panel above the other."""
    height = 0.9 + len(rows) * (0.36 if narrow else 0.26)
    figure = Figure((4.6, 2 * height) if narrow else (11, height + 0.3), layout="constrained")
    heads, cost = figure.subplots(2, 1) if narrow else figure.subplots(1, 2, sharey=True)
    heads.axvspan(LEAST / 10, NEARLY, color="#fef3f2", zorder=0)
    _panel(heads, rows, [row.closest_error for row in rows], narrow)
    _panel(cost, rows, [row.output_change for row in rows], narrow)
    heads.set_title("Error in the closest head\n(it leaks in the red area)", fontsize="medium")
    cost.set_title("Change in normal outputs\n(less is cheaper)", fontsize="medium")
    keys = [Line2D([], [], ls="", marker=m, color=c, label=x) for x, (m, c) in MARKS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(buffer := BytesIO(), format="png", dpi=150)
    return b64encode(buffer.getvalue()).decode()


def _panel(axes: Axes, rows: Sequence[Row], figures: list[float | None], narrow: bool) -> None:
    for place, (row, figure) in enumerate(zip(rows, figures, strict=True)):
        marker, colour = MARKS[row.finding]
        shown = 30 * MOST if figure is None else min(max(figure, LEAST), MOST)
        axes.plot(shown, place, marker, color=colour)
    axes.set(xscale="log", xlim=(LEAST / 5, 150 * MOST), ylim=(len(rows) - 0.5, -0.5))
    labels = [f"≤{percent(LEAST)}", *map(percent, TICKS[1:]), "no\nfigure"]
    axes.set_xticks([*TICKS, 30 * MOST], labels, fontsize="x-small" if narrow else "medium")
    names = [fill(row.setting, 32) if narrow else row.setting for row in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=8 if narrow else "medium")
    axes.minorticks_off()
    axes.grid(axis="y", color="#eaecf0")
    axes.spines[["top", "right"]].set_visible(False)
