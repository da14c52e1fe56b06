"""The sequences that may be sent to the oracle."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, dots, lengths
from headwise.errors import OutsideDomain

INSIDE = 1 - 1e-9  # so that rounding cannot take a norm past its limit


@dataclass(frozen=True)
class Domain:
    """All of R^dim, a ball of radius `norm`, a box of half-width `entry`, or their overlap."""

    dim: int
    norm: float = np.inf
    entry: float = np.inf
    max_length: int | None = None

    @property
    def free(self) -> bool:
        return min(self.norm, self.entry) == np.inf

    @property
    def largest_scale(self) -> float:
        """The largest standard deviation at which most normal tokens fit."""
        return float(min(self.norm / np.sqrt(self.dim), self.entry) / 2)

    @property
    def radius(self) -> float:
        """About the length of the longest token that fits in a random direction."""
        return float(min(self.norm, self.entry * np.sqrt(self.dim / np.log(8 * self.dim**2))))

    def length(self, wanted: int) -> int:
        """The nearest length that is allowed."""
        return min(wanted, self.max_length or wanted)

    def sample(
        self, count: int, length: int, scale: Array | float, rng: np.random.Generator
    ) -> Array:
        """Normal sequences with this standard deviation, projected into the domain."""
        return self.project(scale * rng.standard_normal((count, self.length(length), self.dim)))

    def project(self, X: Array) -> Array:
        """Scale down each token that is too large, until it fits."""
        return X if self.free else np.asarray(X / np.maximum(self._excess(X), 1)[..., None])

    def as_last(self, q: Array) -> Array:
        """The nearest tokens that may end a sequence."""
        return q

    def shrink(self, X: Array) -> Array:
        """Scale down all the tokens alike until they fit, which keeps their linear relations."""
        excess = float(self._excess(X).max())
        return X / 2 ** np.ceil(np.log2(excess)) if excess > 1 else X

    def room(self, centre: Array, steps: Array) -> Array:
        """The share of each step, at most 1, that can be taken from `centre` without leaving."""
        share = np.ones(steps.shape[:-1])
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            if self.norm < np.inf:
                along, square = dots(centre, steps), dots(steps, steps)
                spare = (INSIDE * self.norm) ** 2 - dots(centre, centre)
                share = np.fmin(share, (np.sqrt(along**2 + square * spare) - along) / square)
            if self.entry < np.inf:
                gaps = INSIDE * self.entry - np.sign(steps) * centre
                share = np.fmin(share, (gaps / np.abs(steps)).min(axis=-1))
        return share

    def contains(self, X: Array) -> bool:
        return self._violation(X) is None

    def require(self, X: Array) -> None:
        if violation := self._violation(X):
            raise OutsideDomain(violation)

    def _violation(self, X: Array) -> str | None:
        if X.shape[-2] > self.length(X.shape[-2]):
            return f"it needs {X.shape[-2]} tokens in a sequence, and max_length={self.max_length}"
        if self.norm < np.inf and (longest := lengths(X).max()) > self.norm:
            return f"it needs a token of norm {longest:.3g}, and max_norm={self.norm:g}"
        if self.entry < np.inf and np.abs(X).max() > self.entry:
            return f"it needs entries above {self.entry:.1e}, where the oracle clips its inputs"
        return None

    def _excess(self, X: Array) -> Array:
        by_norm, by_entry = lengths(X) / self.norm, np.abs(X).max(axis=-1) / self.entry
        return np.asarray(np.maximum(by_norm, by_entry) / INSIDE)
