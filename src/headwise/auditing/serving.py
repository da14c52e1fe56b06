"""The layer as a server would offer it, behind one setting."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from headwise.arrays import Array, floats, lengths, rounded_to
from headwise.auditing.settings import Setting
from headwise.oracle.answers import read_answers
from headwise.oracle.calls import Oracle


@dataclass
class Sent:
    """What went to the layer, and how many numbers came back."""

    queries: int = 0
    tokens: int = 0
    numbers: int = 0
    largest_norm: float = 0.0

    def add(self, X: Array) -> None:
        self.queries += len(X)
        self.tokens += X[..., 0].size
        self.largest_norm = max(self.largest_norm, float(lengths(X).max()))


@dataclass
class Served:
    """A layer with a setting's noise and rounding. The gateway keeps to the setting's limits."""

    make: Callable[[], Oracle]  # called at the first query, so that its failure is the oracle's
    setting: Setting
    rng: np.random.Generator
    sent: Sent

    def __call__(self, X: Array) -> Array:
        layer, setting = self._layer, self.setting
        self.sent.add(X)
        answers = read_answers(layer(X), X.shape, None)
        self.sent.numbers += answers.size
        if setting.noise:
            answers = self.rng.normal(floats(answers), setting.noise)
        if setting.decimals is None:
            return answers
        return np.round(floats(answers), setting.decimals) + 0.0  # −0.0 would give its sign away

    @cached_property
    def _layer(self) -> Oracle:
        return self.make()


def rounding_to(dtype: str, oracle: Oracle) -> Oracle:
    """The oracle with its inputs and outputs rounded, for one that cannot compute in this type."""

    def rounded(X: Array) -> Array:
        # A token that overflows gives NaN in the real type, but the function may raise on it.
        fits = np.isfinite(X := rounded_to(X, dtype)).all(axis=(1, 2), keepdims=True)
        answers = floats(read_answers(oracle(np.where(fits, X, 0)), X.shape, None))
        answers = rounded_to(answers, dtype)
        answers[~fits.ravel()] = np.nan
        return answers

    return rounded
