"""The defences that an audit tries, one at a time."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Literal

import numpy as np

from headwise.arguments import largest_norm, whole
from headwise.arrays import Array
from headwise.oracle.domain import Domain

Kind = Literal["none", "decimals", "noise", "max_norm", "max_queries"]

MAX_SETTINGS = 200
NAMES = {
    "none": "No defence",
    "decimals": "Outputs rounded to {:d} decimals",
    "noise": "Noise of {:g} added",
    "max_norm": "Token norms up to {:g}",
    "max_queries": "At most {:,d} queries",
}


@dataclass(frozen=True)
class Setting:
    kind: Kind
    value: float = 0

    def __str__(self) -> str:
        name = NAMES[self.kind].format(self.value)
        return name.replace(" 1 decimals", " 1 decimal").replace(" 1 queries", " 1 query")

    @property
    def coarsens(self) -> bool:
        return self.kind in ("decimals", "noise")

    @property
    def budget(self) -> float:
        return self.value if self.kind == "max_queries" else math.inf

    @property
    def max_norm(self) -> float:
        return self.value if self.kind == "max_norm" else math.inf

    def inputs(self, X: Array) -> Array:
        return Domain(X.shape[-1], self.max_norm).project(X)

    def outputs(self, answers: Array, rng: np.random.Generator) -> Array:
        if self.kind == "decimals":
            return np.round(answers, int(self.value))
        return rng.normal(answers, self.value) if self.kind == "noise" else answers


def sweep(
    dim: int,
    decimals: Iterable[int] | None,
    noise: Iterable[float] | None,
    max_norm: Iterable[float] | None,
    max_queries: Iterable[int] | None,
) -> list[Setting]:
    """The defaults apply only if no sweep is chosen at all."""
    if decimals is noise is max_norm is max_queries is None:
        usual = round(math.sqrt(dim))  # the norm of a standard normal token
        decimals, noise, max_norm = (5, 3, 1), (1e-4, 1e-2), (4 * usual, usual)
        max_queries = 100_000, 10_000, 1_000
    settings = [
        Setting("none"),
        *(Setting("decimals", _decimals(x)) for x in _listed("decimals", decimals)),
        *(Setting("noise", _deviation(x)) for x in _listed("noise", noise)),
        *(Setting("max_norm", _finite(largest_norm(x))) for x in _listed("max_norm", max_norm)),
        *(
            Setting("max_queries", whole("max_queries", x, 1))
            for x in _listed("max_queries", max_queries)
        ),
    ]
    if len(settings) > MAX_SETTINGS:
        raise ValueError(f"an audit takes at most {MAX_SETTINGS} settings, not {len(settings)}")
    return list(dict.fromkeys(settings))


def _listed(name: str, values: Iterable[object] | None) -> Iterable[object]:
    if isinstance(values, str) or not isinstance(values, Iterable | None):
        raise TypeError(f"{name} must be a list of numbers, not {values!r}")
    return () if values is None else values


def _decimals(value: object) -> int:
    if (decimals := whole("decimals", value, -15)) > 30:
        raise ValueError(f"decimals must be at most 30, not {decimals}")
    return decimals


def _deviation(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise ValueError(f"noise must be a positive standard deviation, not {value!r}")
    return float(value)


def _finite(limit: float) -> float:
    if limit == math.inf:
        raise ValueError("max_norm must be finite")
    return limit
