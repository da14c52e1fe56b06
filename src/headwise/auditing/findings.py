"""An audit's result, and its plain summary."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from headwise.adapters.extras import require
from headwise.models.files import write_whole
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
    "budget. A better method, more queries, or averaging repeated answers may succeed."
)
NEARLY = 0.1  # a model this close has given the heads away, though it did not pass the check


@dataclass(frozen=True)
class Row:
    setting: str
    kind: str
    value: float
    outcome: Outcome
    error: float | None
    """The output error on fresh queries, of the best model even if it did not pass."""
    head_error: float | None
    """That model's worst head against the undefended recovery; for that one, its uncertainty."""
    queries: int
    largest_norm: float
    output_change: float | None
    """The relative RMS change that the setting makes to the outputs for the sample inputs."""
    reason: str


@dataclass(frozen=True, repr=False)
class Audit:
    name: str
    dim: int
    heads: int | None
    """As found with no defence."""
    inputs: str
    """Which sample inputs were used."""
    queries: int
    seconds: float
    rows: tuple[Row, ...]

    @property
    def largest_norm(self) -> float:
        return max(row.largest_norm for row in self.rows)

    def summary(self) -> list[str]:
        plain, *rows = self.rows
        if plain.outcome != "recovered":
            return [
                "The layer was not recovered even with no defence, so a failure below says "
                "nothing about that defence."
            ]
        lines = [
            f"With no defence, {self.heads} heads were recovered in {plain.queries:,} queries."
        ]
        if passed := [row for row in rows if row.outcome == "recovered"]:
            lines.append(f"These did not stop recovery: {_names(passed)}.")
        failed = [row for row in rows if row.outcome == "not recovered"]
        if near := [x for x in failed if x.head_error is not None and x.head_error < NEARLY]:
            lines.append(
                f"Under these, no model passed the check but one came close: {_names(near)}."
            )
        if stopped := [row for row in failed if row not in near]:
            lines.append(f"These stopped this attempt: {_names(stopped, with_cost=True)}.")
        if skipped := [row for row in rows if row.outcome == "not attempted"]:
            lines.append(
                f"These are past the auditor's own limits, and so are not shown to be defences: "
                f"{_names(skipped)}."
            )
        return lines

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
        header = "setting", "outcome", "head error", "queries", "output change"
        rows = [
            [x.setting, x.outcome, x.head_error or "-", x.queries, x.output_change or "-"]
            for x in self.rows
        ]
        return "\n".join([text_table(header, rows), "", *self.summary(), CAVEAT])


def _names(rows: list[Row], with_cost: bool = False) -> str:
    def name(row: Row) -> str:
        shown = with_cost and row.output_change
        cost = f" (which changes outputs by {100 * (row.output_change or 0):.2g}%)" if shown else ""
        return row.setting[0].lower() + row.setting[1:] + cost

    return "; ".join(map(name, rows))
