"""Checks on what the user passes, made before the first query."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from headwise.arrays import Array, floats, from_tensors
from headwise.errors import RecoveryError
from headwise.precision import MAX_DIGITS, balls

Seed = int | np.random.SeedSequence | np.random.Generator | None

MAX_COUNT = 10**18  # of anything that has no lower limit of its own: it fits in 64 bits
MAX_DIM = 16_384  # one dense d×d array, which learners need, then takes 2 GB
MAX_CHARACTERS = 2_000_000  # of text: twenty for each token that it may hold
MAX_BYTES = 32 * 10**9  # of heads that the user announces


def run_seed(rng: Seed) -> int:
    """One number that fixes all of a run's random choices, so that it can be stored."""
    return int(np.random.default_rng(rng).integers(2**63))


def whole(name: str, value: object, least: int, most: float = MAX_COUNT) -> int:
    """The argument called `name`, if it is an integer from `least` to `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    if (size := int(value)) > most:
        shown = f"{size:,}" if size < 10**30 else f"about 1e{math.log10(size):.0f}"
        raise ValueError(f"{name} must be at most {most:,}, not {shown}")
    return size


def optional_whole(name: str, value: object, least: int, most: float = MAX_COUNT) -> int | None:
    return None if value is None else whole(name, value, least, most)


def dimension(given: int | None, declared: object) -> int:
    if given is None and declared is None:
        raise TypeError(
            "dim is needed (--dim on the command line), since the oracle has no `dim` attribute"
        )
    dim = whole("dim", declared if given is None else given, 1)
    if isinstance(declared, int) and declared != dim:
        raise ValueError(f"dim is {dim}, but the oracle's own `dim` is {declared}")
    if dim > MAX_DIM:
        raise ValueError(
            f"dim={dim} is over the limit of {MAX_DIM}: "
            f"one dim × dim array would take {8 * dim**2 / 1e9:,.0f} GB"
        )
    return dim


def real_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} must be at most 1.7e308, the largest float") from None


def tolerance(value: object, name: str = "tol") -> float:
    if not 0 <= (number := real_number(name, value)) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return number


def largest_norm(value: object) -> float:
    if value is None:
        return math.inf
    if not (number := real_number("max_norm", value)) > 0:
        raise ValueError(f"max_norm must be positive, not {value}")
    return number


def whole_digits(value: object) -> int:
    return whole("digits", value, 1, MAX_DIGITS)


def step_size(value: object) -> float:
    if not 1e-250 < abs(number := real_number("t", value)) < 1e250:
        raise ValueError(f"t must not be zero: its size must be from 1e-250 to 1e250, not {value}")
    return number


def real_array(name: str, value: object, long: bool = False, copy: bool | None = True) -> Array:
    """A finite float64 copy of a user's array. With `long`, long numbers are kept, as balls."""
    try:
        array = np.asarray(from_tensors(value))
        numbers = balls(array) if array.dtype == object else array
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in "fiuO":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    rounded = np.array(floats(numbers), dtype=np.float64, order="C", copy=copy)
    if not np.isfinite(rounded).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return numbers if long and array.dtype == object else rounded


def tokens(value: object, dim: int, long: bool = False, name: str = "X") -> Array:
    X = real_array(name, value, long, copy=None)
    if X.ndim != 3 or X.shape[1] == 0 or X.shape[2] != dim:
        raise ValueError(f"{name} must have shape (batch, n, {dim}), n ≥ 1, not {X.shape}")
    return X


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

    def require_room(self, dim: int) -> None:
        size = 8 * (self.heads or 0) * dim * min(dim, 2 * (self.rank or 0))
        if size > MAX_BYTES:
            raise ValueError(
                f"{self.heads} heads of rank {self.rank} at dim={dim} would take "
                f"{size / 1e9:,.0f} GB; the limit is {MAX_BYTES / 1e9:.0f} GB"
            )

    def require_heads(self, found: int, or_more: bool = False) -> None:
        """With `or_more`, the layer may have heads that were not found."""
        if self.heads is not None and (found > self.heads or (found < self.heads and not or_more)):
            raise RecoveryError(
                f"The answers show {found} distinct heads, but heads={self.heads}. Equal heads "
                "count as one, and a head with no effect as none. Leave `heads` out to have "
                "the count found."
            )
        if self.max_heads is not None and found > self.max_heads:
            raise RecoveryError(
                f"The answers show {found} heads, but max_heads={self.max_heads}. "
                "Raise `max_heads` or leave it out."
            )

    def require_rank_with_bias(self, at_least: int) -> None:
        """For the rank of W with the query bias as one more column, which can be one higher."""
        self.require_rank(at_least - 1)

    def require_rank(self, at_least: int) -> None:
        if self.rank is not None and at_least > self.rank:
            raise RecoveryError(
                f"A head's W has rank {at_least} or more, but rank={self.rank}. "
                "Raise `rank`, or leave it out to have each head's rank found."
            )
