"""The one result type."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from html import escape
from typing import TYPE_CHECKING, Any

import numpy as np

from headwise.arrays import Array, norm
from headwise.checking.verdict import LENGTHS, Verdict
from headwise.extras import require
from headwise.models.base import Model, attention_of
from headwise.models.files import Stored
from headwise.oracle.ledger import Ledger
from headwise.tables import Rows, html_table, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADER = ("head", "rank", "|W|", "|query bias|", "|v|", "uncertainty")
LIMITED = (
    "The oracle clips its inputs or overflows, and the model does not. It holds only for tokens "
    "whose entries are within ±{:.3g}."
)
BLOCK_CHECK = (
    "The check covered what the other tokens add to the output, beside last tokens that freeze the "
    "feed-forward network."
)


@dataclass(frozen=True, eq=False, repr=False)
class Recovery:
    """A model, what it cost, and how well it is known. docs/guarantees.md has the promises."""

    model: Model
    """In canonical form."""
    queries: int
    """How many sequences were asked."""
    tokens: int
    """How many tokens they held."""
    largest_norm: float
    """The norm of the longest token sent."""
    queries_by_stage: dict[str, int]
    """For "probe", "learn", "check" and a network's "units". They sum to `queries`."""
    verified: bool
    """True, except on `RecoveryError.partial`."""
    error: float
    """Relative RMS output error on fresh queries that the learner never used."""
    noise: float
    """The oracle's measured relative output noise."""
    uncertainty: Array
    """(H,): each head's estimated relative parameter error."""
    method: object
    """The method that ran, or None from `verify`."""
    checked_length: int = LENGTHS[-1]
    """The longest sequence on which the model was checked. Nothing is known of longer ones."""
    input_limit: float | None = None
    """If the oracle clips or overflows, the largest entry of a token for which the model holds."""
    unit_uncertainty: Array | None = None
    """(units,): for a `Block`, each unit's estimated relative parameter error."""

    def __repr__(self) -> str:
        return "\n".join([*self._summary(), text_table(HEADER, self._rows())])

    def _repr_html_(self) -> str:
        summary = "<br>".join(map(escape, self._summary()))
        return f"<p>{summary}</p>{html_table(HEADER, self._rows())}"

    def plot(self, reference: Model | None = None) -> Figure:
        """A Matplotlib figure of each head's W and singular values, beside `reference`'s.

        A block has one more row, for its units.
        """
        require("matplotlib")
        from headwise.models.plots import heads_figure

        return heads_figure(self.model, self.uncertainty, reference, self.unit_uncertainty)

    def _summary(self) -> list[str]:
        stages = ", ".join(f"{name} {count:,}" for name, count in self.queries_by_stage.items())
        parts = "".join(f" and {n} {name}" for name, n in self.model._other_parts().items())
        layer = attention_of(self.model)
        verb = "Recovered" if self.verified else "NOT VERIFIED:"
        heads = f"{self.model.heads} head{'s' * (self.model.heads != 1)}"
        return [
            f"{verb} {heads}{parts} in {self.queries:,} queries ({stages}).",
            f"Output error on fresh queries {self.error:.1e}; oracle's noise {self.noise:.1e}. "
            f"Checked up to {self.checked_length:,} tokens.",
            *(f"It has {part}." for part in layer.parts),
            *self._network(),
            *layer.caveats,
            *self._limits(),
            *[BLOCK_CHECK] * layer.of_block,
        ]

    def _network(self) -> list[str]:
        if not (wired := self.model._wired_network()) or (units := self.unit_uncertainty) is None:
            return []
        return [
            f"Its {'parallel ' * wired[1]}network is {wired[0]!r}. A unit's uncertainty is "
            f"{np.median(units):.1e} at the median, and {units.max():.1e} at worst."
        ]

    def _limits(self) -> list[str]:
        return [] if self.input_limit is None else [LIMITED.format(self.input_limit)]

    def _rows(self) -> Rows:
        heads = attention_of(self.model).heads
        return [
            [h, rank, head.W.norm, norm(head.bias), head.v.norm, self.uncertainty[h]]
            for h, (head, rank) in enumerate(zip(heads, ranks(self), strict=True))
        ]


def result_of(model: Model, verdict: Verdict, ledger: Ledger, method: object) -> Recovery:
    return Recovery(
        model=model,
        queries=ledger.queries,
        tokens=ledger.tokens,
        largest_norm=ledger.largest_norm,
        queries_by_stage=dict(ledger.by_stage),
        verified=verdict.objection is None,
        error=verdict.error,
        noise=verdict.noise,
        uncertainty=verdict.uncertainty,
        method=method,
        checked_length=verdict.length,
        input_limit=verdict.input_limit,
        unit_uncertainty=verdict.unit_uncertainty,
    )


def ranks(result: Recovery) -> list[int]:
    """For each head, how many singular values of W stand clear of its uncertainty."""
    heads = attention_of(result.model).heads
    levels = 10 * result.uncertainty.clip(1e-15, 1)
    return [
        int((head.W.singular_values() > level * head.strength).sum())
        for head, level in zip(heads, levels, strict=True)
    ]


def recovery_fields(result: Recovery) -> dict[str, Any]:
    """The result's fields as plain data, with the model's sizes in the place of the model."""
    layer, units = attention_of(result.model), result.unit_uncertainty
    sizes = {"dim": layer.dim, "heads": len(layer.heads), "outputs": layer.outputs}
    return {item.name: getattr(result, item.name) for item in fields(result)} | {
        "model": sizes | result.model._other_parts(),
        "uncertainty": result.uncertainty.tolist(),
        "unit_uncertainty": None if units is None else units.tolist(),
        "method": None if result.method is None else type(result.method).__name__,
    }


def stored_with_notes(result: Recovery, **notes: object) -> Stored:
    """The model as a file holds it, with the result's fields among its notes."""
    return replace(result.model._stored(), notes={"recovery": recovery_fields(result), **notes})
