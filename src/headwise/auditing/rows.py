"""One line of the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from headwise.auditing.settings import harshness

Outcome = Literal["recovered", "not recovered", "not attempted"]
Finding = Literal["leaks", "stopped", "no conclusion"]

NEARLY = 0.1  # a head this close has been given away, whether or not the model passed the check
BUDGET = "the budget ran out"
UNCONFIRMED = "a model fits the outputs, but the check could not confirm its heads"


@dataclass(frozen=True)
class Row:
    """One setting. `heads` and the errors are the best model's, even if it did not pass.

    docs/audit.md describes the fields.
    """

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
    finding: Finding
    defences: dict[str, Any] = field(hash=False)
    closest_error: float | None

    @property
    def harshness(self) -> float:
        """Among settings of one kind."""
        return harshness(self.kind, self.value)

    @property
    def phrase(self) -> str:
        """The setting, for the middle of a sentence."""
        return self.setting[0].lower() + self.setting[1:]


def unconfirmed(rows: Sequence[Row]) -> Row | None:
    """The first row whose model fits the outputs, and so may have the heads."""
    return next((row for row in rows if row.reason == UNCONFIRMED), None)


def percent(share: float) -> str:
    """To two digits, and never with an exponent."""
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"


def relative_error(share: float) -> str:
    """As `percent`, but without digits that tell a reader nothing."""
    return "<0.0001%" if 0 < share < 1e-6 else ">100%" if share > 1 else percent(share)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def about(count: float) -> str:
    """To two digits."""
    return f"{float(f'{count:.2g}'):,.0f}"
