"""Limits on the tokens that may be sent."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, lengths

INSIDE = 1 - 1e-9  # so that rounding cannot take a norm past its limit


@dataclass(frozen=True)
class Domain:
    norm: float = np.inf
    entry: float = np.inf

    @property
    def limited(self) -> bool:
        return min(self.norm, self.entry) < np.inf

    def widest(self, dim: int) -> float:
        """The size of normal entries that mostly fit."""
        return float(min(self.norm / np.sqrt(dim), self.entry) / 2)

    def project(self, X: Array) -> Array:
        """Each token that is too large, scaled down to fit."""
        return np.asarray(X / np.maximum(self.excess(X), 1)[..., None])

    def shrink(self, X: Array) -> Array:
        """All the tokens scaled down alike until they fit, which keeps their linear relations."""
        excess = float(self.excess(X).max())
        return X / 2 ** np.ceil(np.log2(excess)) if excess > 1 else X

    def excess(self, X: Array) -> Array:
        by_norm, by_entry = lengths(X) / self.norm, np.abs(X).max(axis=-1) / self.entry
        return np.asarray(np.maximum(by_norm, by_entry) / INSIDE)
