"""One line of the report."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

Outcome = Literal["recovered", "not recovered", "not attempted"]
Finding = Literal["leaks", "stopped", "no conclusion"]
Conclusion = Literal["leaks", "not recovered", "no conclusion"]

NEARLY = 0.1  # a head this close has been given away, whether or not the model passed the check
WORKING, ROUGH = 0.1, 0.5  # the copy error of a working copy, and the least that counts as none
COSTLY = 0.1  # a change in the outputs that few models would bear
IMITATION = "imitation"


@dataclass(frozen=True)
class Row:
    """What one setting gave away. A field is None if it is unknown.

    Attributes:
        setting: in words. `defences` is the same as a dictionary such as `combined` takes.
        kind: a key of `defences`, or else "none" or "combined".
        value: its size, which for a type is the bits in its significand, or the count of defences.
        finding: "leaks", "stopped" or "no conclusion". `reason` says why, `sentence` joins the two,
            and `detail` says what each method did.
        method: the one that did best, such as "imitation", "separation" or "whole block".
        copy_error: the best copy's. An exact model of a block's attention alone is no copy.
        curve: pairs of a count of queries and the best copy error there.
        queries: what that method sent, with its `tokens`, and the `numbers` that came back. If
            nothing leaked, they are those of the attack that sent the most.
        heads: how many were exposed. `units` is the same for a block's units.
        closest_error: the relative error in the best matched head. `head_error` is the worst's.
        outcome: of the exact methods alone: "recovered", "not recovered" or "not attempted".
        error: their model's relative error in its outputs.
        unconfirmed: whether nothing was shown to leak, but an exact model fits the outputs to 5%.
        largest_norm: of any token sent.
        output_change: the relative RMS change to the outputs on `inputs`. Under `max_norm`, longer
            tokens are scaled down to it.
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
    method: str | None
    copy_error: float | None
    tokens: int
    numbers: int
    curve: tuple[tuple[int, float], ...]
    unconfirmed: bool
    units: int | None = None

    @property
    def sentence(self) -> str:
        return f"{self.setting}: {self.finding}, since {self.reason}."

    @property
    def may_leak(self) -> bool:
        """Whether it came near to a leak, with a rough copy or with heads that are unconfirmed."""
        return self.unconfirmed or (self.copy_error or ROUGH) < ROUGH

    @property
    def usable(self) -> bool:
        return self.output_change is not None and self.output_change <= COSTLY

    @property
    def phrase(self) -> str:
        """The setting, for the middle of a sentence."""
        return self.setting[0].lower() + self.setting[1:]


def percent(share: float) -> str:
    """To two digits, and never with an exponent."""
    return np.format_float_positional(100 * share, 2, fractional=False, trim="-") + "%"


def relative_error(share: float) -> str:
    """As `percent`, but without digits that tell a reader nothing."""
    return "<0.0001%" if 0 < share < 1e-6 else ">100%" if share > 1 else percent(share)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun if count == 1 else noun.replace('query', 'querie') + 's'}"


def figure(error: float) -> str:
    """A copy error, to two digits, or three where two would land on a threshold."""
    digits = 3 if float(f"{error:.2g}") in (WORKING, ROUGH) else 2
    return f"{error:.{digits}g}" if error < 100 else about(error)


def about(count: float) -> str:
    """To two digits."""
    return f"{float(f'{count:.2g}'):,.0f}"
