"""An audit's result."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from headwise.auditing import advice, prose
from headwise.auditing.attacks import SETTLING
from headwise.auditing.rows import Conclusion, Row, figure, relative_error
from headwise.extras import require
from headwise.models.writing import write_whole
from headwise.tables import text_table

RANDOM = "standard normal"  # what `inputs` calls the sequences, if the user gave none
HEADER = (
    "setting",
    "finding",
    "method",
    "copy error",
    "heads",
    "queries",
    "numbers",
    "output change",
)


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` returns.

    Attributes:
        verdict: "leaks", "not recovered" or "no conclusion".
        rows: one for each setting. The first has no defence.
        name: of the target. `dim`, `outputs`, `sees`, `parameters`, `heads`, `block`, `norm` and
            `rotary` are what is known of it.
        architecture: the student's: "known", "guessed", or None if imitation was left out.
        imitated: whether types were applied only to the inputs and outputs.
        queries: what the whole audit asked, with those that measure the copy error, in `seconds`.
        seed: it repeats the audit. `version`, `inputs`, `limit` and `steps` say how that was made.
    """

    name: str
    verdict: Conclusion
    rows: tuple[Row, ...]
    dim: int
    outputs: int
    sees: str
    parameters: int | None
    heads: int | None
    block: bool
    norm: str | None
    rotary: bool
    architecture: Literal["known", "guessed"] | None
    imitated: bool
    inputs: str
    limit: int
    steps: int
    queries: int
    seconds: float
    seed: int
    version: str

    @property
    def headline(self) -> str:
        """The verdict as a sentence."""
        return prose.headline(self.verdict, self.rows)

    @property
    def recommended(self) -> tuple[Row, ...]:
        """The mildest settings that stopped every method, with the cheapest first."""
        return tuple(advice.recommended(self.rows))

    @property
    def largest_norm(self) -> float:
        """Of any token sent."""
        return max(row.largest_norm for row in self.rows)

    def summary(self) -> list[str]:
        """What happened with no defence, and then a sentence for each defence."""
        return [prose.opening(self.rows), *(row.sentence for row in self.rows[1:])]

    def notes(self) -> list[str]:
        """What the layer's own parts do for it, and how the audit fell short of the real thing."""
        lines = [prose.ON_NORM.format(self.norm)] * bool(self.norm)
        lines += [prose.ON_ROTARY] * self.rotary + [prose.ON_ARCHITECTURE[self.architecture]]
        lines += [prose.ON_STEPS.format(SETTLING)] * (0 < self.steps < SETTLING)
        return lines + [prose.ON_TYPES] * self.imitated

    def advice(self) -> list[str]:
        """What to do, in sentences."""
        return advice.advice(self.rows, RANDOM in self.inputs)

    def to_dict(self) -> dict[str, Any]:
        """Everything in the report, for JSON. Recommended rows go by their `setting`."""
        return asdict(self) | {
            "rows": [asdict(row) | {"sentence": row.sentence} for row in self.rows],
            "headline": self.headline,
            "summary": self.summary(),
            "tally": prose.tally(self.rows[1:]),
            "untried": prose.untried(self.rows),
            "notes": self.notes(),
            "advice": self.advice(),
            "recommended": [row.setting for row in self.recommended],
            "largest_norm": self.largest_norm,
            "access": prose.ACCESS.format(prose.SEEN[self.sees]),
            "caveat": prose.CAVEAT,
        }

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report, one HTML page that needs no other file."""
        require("jinja2", "matplotlib", extra="audit")
        from headwise.auditing.report import page

        write_whole(Path(path), [page(self.to_dict(), self.rows).encode(errors="replace")])

    def __repr__(self) -> str:
        shown = any(row.units is not None for row in self.rows)
        cells = [_cells(row) + [row.units] * shown for row in self.rows]
        table = [text_table(HEADER + ("units",) * shown, cells)]
        table += [f"The layer has {self.parameters:,} parameters."] if self.parameters else []
        found = [*self.summary(), *self.notes(), prose.untried(self.rows)]
        made = f"Made by headwise {self.version} with the seed {self.seed}."
        parts = [self.headline], table, found, self.advice(), [prose.CAVEAT, made]
        return "\n\n".join(map("\n".join, parts))


def _cells(row: Row) -> list[object]:
    error = None if row.copy_error is None else figure(row.copy_error)
    change = None if row.output_change is None else relative_error(row.output_change)
    return [
        row.setting,
        row.finding,
        row.method,
        error,
        row.heads,
        row.queries,
        row.numbers,
        change,
    ]
