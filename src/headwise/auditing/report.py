"""An audit as one HTML page."""

from base64 import b64encode
from io import BytesIO

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headwise.auditing.findings import Audit, Row

TITLES = {
    "decimals": "Decimals kept",
    "noise": "Noise added",
    "max_norm": "Largest token norm",
    "max_queries": "Query budget",
}
MARKS = {
    "recovered": ("o", "#b42318"),
    "not recovered": ("X", "#175cd3"),
    "not attempted": ("s", "#98a2b3"),
}
NO_HEADS = 30  # where a setting that left no head to judge is drawn


def page(audit: Audit) -> str:
    pages = Environment(
        loader=PackageLoader("headwise.auditing", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters["figure"] = lambda x: "–" if x is None else f"{x:.1e}" if x else "0"
    pages.filters["commas"] = "{:,}".format
    return pages.get_template("report.html").render(audit.to_dict(), plot=_plot(audit))


def _plot(audit: Audit) -> str:
    groups = {kind: rows for kind in TITLES if (rows := [x for x in audit.rows if x.kind == kind])}
    if not groups:
        return ""
    figure = Figure((10, 3.2), layout="constrained")
    panels = figure.subplots(1, len(groups), sharey=True, squeeze=False)[0]
    for axes, (kind, rows) in zip(panels, groups.items(), strict=True):
        _panel(axes, sorted(rows, key=lambda row: row.harshness))
        axes.set_xlabel(TITLES[kind])
    panels[0].set_ylabel("Relative size")
    lowest, _ = panels[0].set_ylim(top=NO_HEADS * 10)
    panels[0].set_yticks([y for y in panels[0].get_yticks() if lowest <= y <= 1])
    panels[0].minorticks_off()
    figure.legend(
        *panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False
    )
    figure.savefig(buffer := BytesIO(), format="png", dpi=160)
    return b64encode(buffer.getvalue()).decode()


def _panel(axes: Axes, rows: list[Row]) -> None:
    """The mildest setting is on the left."""
    for outcome, (marker, colour) in MARKS.items():
        own = [(i, row.head_error) for i, row in enumerate(rows) if row.outcome == outcome]
        heights = [NO_HEADS if error is None else min(max(error, 1e-17), 3) for _, error in own]
        axes.plot(
            [i for i, _ in own], heights, marker, color=colour, label=f"Head error, {outcome}"
        )
    changes = [row.output_change or float("nan") for row in rows]
    axes.plot(changes, ".--", color="#344054", label="Change in normal outputs")
    axes.axhspan(NO_HEADS / 5, NO_HEADS * 10, color="#f2f4f7", zorder=0)
    axes.text(
        0.02,
        NO_HEADS * 9,
        "no heads",
        va="top",
        fontsize="x-small",
        transform=axes.get_yaxis_transform(),
    )
    axes.set(yscale="log", xlim=(-0.6, len(rows) - 0.4))
    axes.set_xticks(range(len(rows)), [f"{row.value:,}".removesuffix(".0") for row in rows])
    axes.spines[["top", "right"]].set_visible(False)
