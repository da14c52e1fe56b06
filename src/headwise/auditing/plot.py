"""The report's picture: the copy error against the queries, under each defence."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headwise.auditing.rows import ROUGH, WORKING, Row

COLOURS = {"leaks": "#b42318", "stopped": "#175cd3", "no conclusion": "#475467"}
LEAST, MOST = 1e-3, 2.0  # errors beyond these are drawn at the edge


def picture(rows: Sequence[Row], narrow: bool) -> str | None:
    """A PNG in base 64, with a panel for each row that has a copy. `narrow` suits a phone."""
    if not (shown := [row for row in rows if row.curve]):
        return None
    columns = min(len(shown), 2 if narrow else 4)
    lines = -(-len(shown) // columns)
    figure = Figure((4.8 if narrow else 11, 0.5 + 2.1 * lines), layout="constrained")
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).ravel()
    for axes, row in zip(panels, shown, strict=False):
        _curve(axes, rows[0], "#d0d5dd")
        _curve(axes, row, COLOURS[row.finding])
        title = f"{fill(row.setting, 28)}\n({row.finding})"
        axes.set_title(title, fontsize=9, color=COLOURS[row.finding])
        _frame(axes)
    for axes in panels[len(shown) :]:
        axes.set_axis_off()
    counts = [queries for row in shown for queries, _ in row.curve]
    panels[0].set_xlim(min(counts) / 4, 4 * max(counts))
    figure.supxlabel("Queries", fontsize="medium")
    figure.supylabel("Copy error", fontsize="medium")
    figure.savefig(buffer := BytesIO(), format="png", dpi=130)
    return b64encode(buffer.getvalue()).decode()


def _curve(axes: Axes, row: Row, colour: str) -> None:
    errors = [min(max(error, LEAST), MOST) for _, error in row.curve]
    axes.plot([queries for queries, _ in row.curve], errors, "o-", color=colour, markersize=4)


def _frame(axes: Axes) -> None:
    axes.set(xscale="log", yscale="log", ylim=(LEAST / 1.5, 1.5 * MOST))
    axes.axhspan(LEAST / 2, WORKING, color="#fef3f2", zorder=0)
    axes.axhline(ROUGH, color="#98a2b3", linestyle=":", linewidth=1)
    axes.set_yticks([LEAST, 0.01, WORKING, 1], [f"≤{LEAST}", "0.01", f"{WORKING}", "1"])
    axes.minorticks_off()
    axes.tick_params(labelbottom=True, labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
