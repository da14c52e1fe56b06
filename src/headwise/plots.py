"""A model's heads as pictures."""

from io import BytesIO

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from headwise.arrays import Array
from headwise.models.attention import unwrap
from headwise.models.comparison import compare
from headwise.models.transformer import Model, attention_of

MAX_HEADS = 64


def heads_figure(model: Model, uncertainty: Array, reference: Model | None) -> Figure:
    """A row for each head. It is made without pyplot, so it needs no display and leaks nothing."""
    heads = unwrap(attention_of(model)).rounded.heads
    if len(heads) > MAX_HEADS:
        raise ValueError(f"a plot shows at most {MAX_HEADS} heads, and this has {len(heads)}")
    partners = {}
    if reference is not None:
        theirs = unwrap(attention_of(reference)).rounded.heads
        partners = {match.a: theirs[match.b] for match in compare(model, reference).matched}
    columns = 2 if reference is None else 4
    figure = _Shown((3.2 * columns, 2.6 * max(len(heads), 1)), layout="constrained")
    if not heads:
        figure.text(0.5, 0.5, "No heads", ha="center")
        return figure
    for h, (head, row) in enumerate(
        zip(heads, figure.subplots(len(heads), columns, squeeze=False), strict=True)
    ):
        W, spectrum = head.W.dense(), row[-1]
        _image(row[0], W, f"Head {h}: W", W)
        spectrum.plot(_positive(head.W.singular_values()), ".", label="recovered")
        if h in partners:
            wanted = partners[h].W.dense()
            _image(row[1], wanted, "Reference", W)
            _image(row[2], W - wanted, "Difference", W - wanted)
            spectrum.plot(_positive(partners[h].W.singular_values()), lw=1, label="reference")
        for unused in row[1:-1] if h not in partners else []:
            unused.set_axis_off()
        level = max(uncertainty[h] * (head.strength or 1), 1e-300)
        spectrum.axhline(level, color="grey", ls=":", label="uncertainty")
        spectrum.set(title="Singular values", yscale="log")
        spectrum.legend(fontsize="small")
    return figure


class _Shown(Figure):
    def _repr_png_(self) -> bytes:
        """A notebook draws a plain figure only after pyplot has been imported."""
        self.savefig(buffer := BytesIO(), format="png")
        return buffer.getvalue()


def _image(axes: Axes, matrix: Array, title: str, like: Array) -> None:
    limit = float(np.abs(like).max()) or 1.0
    axes.figure.colorbar(axes.imshow(matrix, "RdBu_r", vmin=-limit, vmax=limit), ax=axes)
    axes.set(title=title, xticks=[], yticks=[])


def _positive(values: Array) -> Array:
    return np.asarray(values[values > 0])
