"""The defences, and the settings that hold one or more of them."""

import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from headwise.arrays import BITS

NAMES = {
    "dtype": "computing in {}",
    "noise": "noise of {:g} added",
    "decimals": "outputs rounded to {:d} decimals",
    "max_norm": "token norms up to {:g}",
    "max_queries": "at most {:,d} queries",
    "max_tokens": "at most {:,d} tokens",
}
IMITATED = "inputs and outputs rounded to {}"


@dataclass(frozen=True)
class Setting:
    """A way to serve the layer. None leaves that defence out."""

    dtype: str | None = None
    noise: float | None = None
    decimals: int | None = None
    max_norm: float | None = None
    max_queries: int | None = None
    max_tokens: int | None = None

    @property
    def defences(self) -> dict[str, Any]:
        return {kind: value for kind, value in asdict(self).items() if value is not None}

    @property
    def kind(self) -> str:
        return "combined" if len(self.defences) > 1 else next(iter(self.defences), "none")

    @property
    def value(self) -> float:
        """The one defence's size, or else the number of defences."""
        if self.kind in ("none", "combined"):
            return len(self.defences)
        size: float = BITS[self.dtype] if self.dtype else self.defences[self.kind]
        return size

    @property
    def coarsens(self) -> bool:
        return (self.dtype, self.noise, self.decimals) != (None, None, None)

    @property
    def coarseness(self) -> float:
        """The standard deviation of what the noise and the rounding add to an output."""
        step = 0 if self.decimals is None else 10.0**-self.decimals
        return math.hypot(self.noise or 0, step / math.sqrt(12))

    @property
    def limits(self) -> dict[str, Any]:
        """The defences that the gateway enforces."""
        return {kind: x for kind, x in self.defences.items() if kind.startswith("max_")}

    def allows(self, length: int) -> float:
        """How many queries of this length the budgets allow, which is inf if there is none."""
        by_tokens = self.max_tokens // length if self.max_tokens else math.inf
        return min(self.max_queries or math.inf, by_tokens)

    def within(self, limit: int) -> int:
        """The most queries that an exact method may ask."""
        return min(self.max_queries or limit, limit)

    def name(self, imitated: bool) -> str:
        """With `imitated`, the layer cannot be made to compute in another type."""
        names = NAMES | {"dtype": IMITATED} if imitated else NAMES
        parts = [names[kind].format(value) for kind, value in self.defences.items()]
        name = " + ".join(parts).capitalize() or "No defence"
        return re.sub(r"( 1 (decimal|token))s", r"\1", name).replace(" 1 queries", " 1 query")


def harshness(kind: str, value: Any) -> float:
    """A number that is larger for the stronger of two defences of one kind."""
    if value is None:
        return -math.inf
    return float(value if kind == "noise" else -BITS.get(value, value))


def includes(harsh: Mapping[str, Any], mild: Mapping[str, Any]) -> bool:
    """Whether `harsh` has each defence of `mild`, at least as strongly."""
    return all(harshness(kind, harsh.get(kind)) >= harshness(kind, x) for kind, x in mild.items())
