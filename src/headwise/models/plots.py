"""A model's heads as pictures."""

from io import BytesIO
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headwise.arrays import Array, lengths
from headwise.models.base import Model, attention_of
from headwise.models.comparison import Comparison, compare
from headwise.models.head import Head

MAX_HEADS = 64
CHARACTERS = 38  # of the title, that fit over one column
REFERENCE: dict[str, Any] = {"color": "C1", "fillstyle": "none", "label": "reference"}


def heads_figure(
    model: Model, uncertainty: Array, reference: Model | None, units: Array | None = None
) -> Figure:
    """A row for each head. It is made without pyplot, so it needs no display and leaks nothing."""
    ours, theirs = _heads(model), () if reference is None else _heads(reference)
    pairs: list[tuple[int | None, int | None]] = [(h, None) for h in range(len(ours))]
    if found := None if reference is None else compare(model, reference):
        for match in found.matched:
            pairs[match.a] = match.a, match.b
        pairs += [(None, lone.head) for lone in found.unmatched if lone.model == "b"]
    if len(pairs) > MAX_HEADS:
        raise ValueError(f"a plot shows at most {MAX_HEADS} heads, and this has {len(pairs)}")
    rotary = any(len(head.angles) for head in ours + theirs)
    columns = (2 if reference is None else 4) + rotary
    rows = len(pairs) + (units is not None)
    figure = Shown((3.2 * columns, 2.6 * max(rows, 1)), layout="constrained")
    if title := _title(model, reference, CHARACTERS * columns):
        figure.suptitle(title, fontsize="medium")
        figure.set_figheight(figure.get_figheight() + 0.2 * len(title.splitlines()))
    if not rows:
        figure.text(0.5, 0.5, "No heads", ha="center")
        return figure
    grid = figure.subplots(rows, columns, squeeze=False)
    if units is not None:
        _units(grid[-1], model, units, reference, found)
    for (a, b), row in zip(pairs, grid, strict=False):
        *images, spectrum = row[: columns - rotary]
        if rotary:
            _angles(row[-1], None if a is None else ours[a], None if b is None else theirs[b])
        if a is not None:
            _image(images[0], ours[a].W.dense(), f"Head {a}: W")
            spectrum.plot(_positive(ours[a].W.singular_values()), ".", label="recovered")
            level = max(min(uncertainty[a], 1) * (ours[a].strength or 1), 1e-300)
            spectrum.axhline(level, color="grey", ls=":", label="uncertainty")
        if b is not None:
            _image(images[1], theirs[b].W.dense(), f"Reference head {b}")
            values = _positive(theirs[b].W.singular_values())
            spectrum.plot(values, "o", **REFERENCE)
        if a is not None and b is not None:
            _image(images[2], ours[a].W.dense() - theirs[b].W.dense(), "Difference")
        for axes in images:
            axes.axison = bool(axes.images)
        spectrum.set(title="Singular values", yscale="log")
        spectrum.legend(fontsize="small")
    return figure


def _units(
    row: Array, model: Model, uncertainty: Array, reference: Model | None, found: Comparison | None
) -> None:
    """Where each unit bends and how strong it is; and how well the units are known."""
    places, known, *unused = row
    for block, marker, style in (model, ".", {"label": "recovered"}), (reference, "o", REFERENCE):
        if block and (wired := block._wired_network()):
            weights, sizes = wired[0]._weights(), lengths(wired[0].outputs)
            reach = lengths(weights[..., :-1]).clip(min=1e-300)
            places.plot(-weights[0, :, -1] / reach[0], sizes * reach.prod(axis=0), marker, **style)
    places.set(
        title="Units", xlabel="bend, in standard deviations", ylabel="strength", yscale="log"
    )
    known.plot(np.sort(uncertainty.clip(max=1)), color="grey", ls=":", label="uncertainty")
    if found:
        known.plot(_positive(np.sort([x.error for x in found.units])), label="error")
    known.set(title="Units' errors", xlabel="unit, from the best", yscale="log")
    for axes in places, known:
        axes.legend(fontsize="small")
    for axes in unused:
        axes.axison = False


def _title(model: Model, reference: Model | None, width: int) -> str:
    layer = attention_of(model)
    lines = [f"{layer.norm}."] * bool(layer.norm) + ["W is shown at distance 0."] * layer.rotary
    caveats = dict.fromkeys(model.caveats + (reference.caveats if reference else ()))
    return "\n".join(fill(line, width) for line in (*lines, *caveats))


def _angles(axes: Axes, ours: Head | None, theirs: Head | None) -> None:
    """The planes that turn, fastest first. An angle's sign and whole turns mean nothing."""
    for head, marker, style in (ours, ".", {"label": "recovered"}), (theirs, "o", REFERENCE):
        if head:
            angles = np.abs(np.angle(np.exp(1j * head.angles)))
            axes.plot(_positive(np.sort(angles)[::-1]), marker, **style)
    turning = any(np.size(line.get_ydata()) for line in axes.lines)
    axes.set(title="Rotary angles", xlabel="plane", yscale="log" if turning else "linear")
    axes.set_ylabel("radians a position")


def _heads(model: Model) -> tuple[Head, ...]:
    return attention_of(model).rounded.heads


class Shown(Figure):
    """A figure that a notebook draws even if pyplot has not been imported."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def _image(axes: Axes, matrix: Array, title: str) -> None:
    limit = float(np.abs(matrix).max()) or 1.0
    axes.figure.colorbar(axes.imshow(matrix, "RdBu_r", vmin=-limit, vmax=limit), ax=axes)
    axes.set(title=title, xticks=[], yticks=[])


def _positive(values: Array) -> Array:
    return np.asarray(values[values > 0])
