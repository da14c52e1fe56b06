"""One line of the report."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from headwise.auditing.settings import harshness

Outcome = Literal["recovered", "not recovered", "not attempted"]
Finding = Literal["leaks", "stopped", "no conclusion"]

NEARLY = 0.1  # a head this close has been given away, whether or not the model passed the check
BUDGET = "the budget ran out"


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


def percent(share: float) -> str:
    """To two digits, and never with an exponent."""
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"


def about(count: float) -> str:
    """To two digits."""
    return f"{float(f'{count:.2g}'):,.0f}"
