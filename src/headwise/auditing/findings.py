"""An audit's result, and its plain summary."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from headwise.extras import require
from headwise.models.writing import write_whole
from headwise.tables import text_table

Outcome = Literal["recovered", "not recovered", "not attempted"]

ACCESS = (
    "The auditor sent real-valued tokens of its own choice straight to the attention layer, of any "
    "size unless a setting limits it, and read the last token's output. It was told the dimension "
    "and the setting's limits, and saw no weights. A model that takes only token ids, or "
    "normalises its input, gives less access than this."
)
CAVEAT = (
    "A failed recovery is not proof of safety. It says that these methods failed once, within this "
    "budget. A better method, more queries, or averaging repeated answers may succeed. Each "
    "defence was tried by itself, and never with another."
)
BUDGET = "the budget ran out"
NEARLY = 0.1  # a head this close has been given away, whether or not the model passed the check


@dataclass(frozen=True)
class Row:
    """One setting. `heads` and the errors are the best model's, even if it did not pass."""

    setting: str
    kind: str
    value: float
    outcome: Outcome
    reason: str
    detail: str
    heads: int | None
    head_error: float | None
    error: float | None
    queries: int
    largest_norm: float
    output_change: float | None

    @property
    def harshness(self) -> float:
        """Among settings of one kind."""
        return self.value if self.kind == "noise" else -self.value


@dataclass(frozen=True, repr=False)
class Audit:
    """docs/audit.md describes the fields."""

    name: str
    dim: int
    outputs: int
    heads: int | None
    inputs: str
    limit: int
    queries: int
    seconds: float
    rows: tuple[Row, ...]

    @property
    def largest_norm(self) -> float:
        return max(row.largest_norm for row in self.rows)

    def summary(self) -> list[str]:
        plain, *rows = self.rows
        if plain.outcome == "recovered":
            found = f"{self.heads} head{' was' if self.heads == 1 else 's were'}"
            first = f"With no defence, {found} recovered in {plain.queries:,} queries."
        else:
            first = (
                "The layer was not recovered even with no defence, so a failure below says "
                f"nothing about that defence. {plain.detail}"
            )
        passed = sorted((x for x in rows if x.outcome == "recovered"), key=lambda x: x.harshness)
        harshest = {row.kind: row for row in passed}
        groups: dict[str, list[str]] = {}
        for row in [*harshest.values(), *(x for x in rows if x not in passed)]:
            groups.setdefault(_heading(row), []).append(self._mention(row))
        return [first, *(f"{heading}: {'; '.join(names)}." for heading, names in groups.items())]

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, for JSON."""
        more = {"largest_norm": self.largest_norm, "summary": self.summary()}
        return asdict(self) | more | {"access": ACCESS, "caveat": CAVEAT}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report, one HTML page that needs no other file."""
        require("jinja2", "matplotlib")
        from headwise.auditing.report import page

        write_whole(Path(path), [page(self).encode(errors="replace")])

    def __repr__(self) -> str:
        header = "setting", "outcome", "heads", "head error", "queries", "output change"
        rows = [
            [x.setting, x.outcome, x.heads, x.head_error, x.queries, x.output_change]
            for x in self.rows
        ]
        return "\n".join([text_table(header, rows), "", *self.summary(), CAVEAT])

    def _mention(self, row: Row) -> str:
        notes = []
        if row.heads and (row.outcome != "recovered" or row.heads != self.heads):
            notes.append(f"{row.heads} of {self.heads} heads found")
        if row.output_change:
            notes.append(f"changes outputs by {float(f'{100 * row.output_change:.2g}'):g}%")
        name = row.setting[0].lower() + row.setting[1:]
        return f"{name} ({', '.join(notes)})" if notes else name


def _heading(row: Row) -> str:
    if row.outcome == "recovered":
        return "The harshest settings that did not stop recovery"
    if row.outcome == "not attempted":
        return f"Not shown to be a defence, since {row.reason}"
    if row.heads:
        return "No model passed the check, but heads were given away"
    if row.reason == BUDGET:
        return "Too few queries for our methods, though perhaps not for others"
    return "These stopped this attempt"
