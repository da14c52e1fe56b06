"""Checks on what the user passes, made before the first query."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from headwise.arrays import Array, real_array

Seed = int | np.random.SeedSequence | np.random.Generator | None


def whole(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def optional_whole(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole(name, value, least)


def tolerance(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"tol must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"tol must be finite and not negative, not {value}")
    return float(value)


def readout_vector(value: object, outputs: int) -> Array | None:
    vector = None if value is None else real_array("readout", value)
    if vector is not None and vector.shape != (outputs,):
        raise ValueError(f"readout must have shape ({outputs},), not {vector.shape}")
    return vector


@dataclass(frozen=True)
class Claims:
    """What the user says of the layer. A layer that contradicts it is refused."""

    heads: int | None = None
    max_heads: int | None = None
    rank: int | None = None

    def __post_init__(self) -> None:
        for name in ("heads", "max_heads", "rank"):
            optional_whole(name, getattr(self, name), 0)
        if self.heads is not None and self.max_heads is not None and self.heads > self.max_heads:
            raise ValueError(f"heads={self.heads} is more than max_heads={self.max_heads}")

    def against_heads(self, found: int) -> str | None:
        """How a count of `found` heads contradicts the claims, if it does."""
        if self.heads is not None and found != self.heads:
            return (
                f"The answers show {found} distinct heads, but heads={self.heads}. Equal heads "
                "count as one, and a head with no effect as none. Leave `heads` out to have "
                "the count found."
            )
        if self.max_heads is not None and found > self.max_heads:
            return (
                f"The answers show {found} heads, but max_heads={self.max_heads}. "
                "Raise `max_heads` or leave it out."
            )
        return None

    def against_rank(self, found: int) -> str | None:
        """How a head of rank `found` or more contradicts the claims, if it does."""
        if self.rank is not None and found > self.rank:
            return (
                f"A head's W has rank {found} or more, but rank={self.rank}. "
                "Raise `rank`, or leave it out to have each head's rank found."
            )
        return None
