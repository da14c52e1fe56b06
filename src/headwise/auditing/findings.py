"""An audit's result."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from headwise.auditing import advice, prose
from headwise.auditing.rows import Row, unconfirmed
from headwise.extras import require
from headwise.models.writing import write_whole
from headwise.tables import text_table

Verdict = Literal["leaks", "not recovered", "no conclusion"]

HEADLINES = {
    "leaks": "This layer leaks its attention weights.",
    "not recovered": "Our methods did not recover this layer, which does not make it safe.",
    "no conclusion": "No conclusion: this audit says nothing about whether the layer leaks.",
}
MAY_LEAK = "This layer may well leak: we found a model that fits it, but could not confirm it."
RANDOM = "standard normal"  # what `inputs` calls the sequences, if the user gave none


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` returns. The first row has no defence. docs/audit.md describes the fields."""

    name: str
    dim: int
    outputs: int
    heads: int | None
    inputs: str
    limit: int
    queries: int
    seconds: float
    rows: tuple[Row, ...]
    block: bool
    norm: str | None
    rotary: bool
    imitated: bool
    seed: int
    version: str

    @property
    def verdict(self) -> Verdict:
        """For the undefended layer, which gives away whatever it does behind a defence."""
        if any(row.finding == "leaks" for row in self.rows):
            return "leaks"
        failed = self.rows[0].outcome == "not recovered" and not unconfirmed(self.rows)
        return "not recovered" if failed else "no conclusion"

    @property
    def headline(self) -> str:
        doubtful = self.verdict == "no conclusion" and unconfirmed(self.rows)
        return MAY_LEAK if doubtful else HEADLINES[self.verdict]

    @property
    def recommended(self) -> tuple[Row, ...]:
        """The cheapest settings that stopped every method, and then the largest such budgets."""
        return (*advice.cheapest(self.rows), *advice.budgets(self.rows))

    @property
    def largest_norm(self) -> float:
        return max(row.largest_norm for row in self.rows)

    def summary(self) -> list[str]:
        """What happened with no defence, and then under the defences."""
        groups = prose.groups(self.rows[1:], self.heads)
        fared = (f"{heading}: {'; '.join(names)}." for heading, names in groups.items())
        return [prose.opening(self.rows, self.heads), *fared]

    def notes(self) -> list[str]:
        """What the layer's own parts do for it, and whether other types were only imitated."""
        lines = [prose.ON_NORM.format(self.norm)] * bool(self.norm)
        lines += [prose.ON_ROTARY] * self.rotary
        if self.block and self.verdict == "leaks":
            lines += prose.on_block(self.rows)
        return lines + [prose.IMITATION] * self.imitated

    def advice(self) -> list[str]:
        """What to do, in sentences."""
        return advice.advice(self.rows, RANDOM in self.inputs)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, for JSON."""
        return asdict(self) | {
            "verdict": self.verdict,
            "headline": self.headline,
            "summary": self.summary(),
            "tally": prose.tally(self.rows[1:]),
            "untried": prose.untried(self.rows),
            "notes": self.notes(),
            "advice": self.advice(),
            "recommended": [row.setting for row in self.recommended],
            "largest_norm": self.largest_norm,
            "access": prose.ACCESS,
            "caveat": prose.CAVEAT,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report, one HTML page that needs no other file."""
        require("jinja2", "matplotlib")
        from headwise.auditing.report import page

        write_whole(Path(path), [page(self).encode(errors="replace")])

    def __repr__(self) -> str:
        header = "setting", "finding", "outcome", "heads", "head error", "queries", "output change"
        rows = [
            [x.setting, x.finding, x.outcome, x.heads, x.head_error, x.queries, x.output_change]
            for x in self.rows
        ]
        verdict = [self.headline, *self.summary(), *self.notes(), prose.untried(self.rows)]
        made = f"Made by headwise {self.version} with the seed {self.seed}."
        parts = [text_table(header, rows)], verdict, self.advice(), [prose.CAVEAT, made]
        return "\n\n".join(map("\n".join, parts))
