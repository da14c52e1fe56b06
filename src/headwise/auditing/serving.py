"""The layer as a server would offer it, behind one setting."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from headwise.arrays import Array, floats, lengths, rounded_to
from headwise.auditing.settings import Setting
from headwise.oracle.answers import read_answers
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway


@dataclass
class Served:
    """The oracle with a setting's type, noise and rounding. The caller keeps to its limits."""

    oracle: Oracle
    setting: Setting
    rng: np.random.Generator
    queries: int = 0
    largest_norm: float = 0.0

    def __call__(self, X: Array) -> object:
        layer, setting = self._layer, self.setting
        self.queries += len(X)
        self.largest_norm = max(self.largest_norm, float(lengths(X).max()))
        if not setting.coarsens:
            return layer(X)
        answers = floats(read_answers(layer(X), X.shape, None))
        if setting.noise:
            answers = self.rng.normal(answers, setting.noise)
        return answers if setting.decimals is None else np.round(answers, setting.decimals)

    @cached_property
    def _layer(self) -> Oracle:
        return in_type(self.oracle, self.setting.dtype) if self.setting.dtype else self.oracle


def converts(oracle: Oracle) -> bool:
    """Whether the oracle can be made to compute in another type."""
    return hasattr(oracle, "in_type")


def in_type(oracle: Oracle, dtype: str) -> Oracle:
    """The oracle computing in this type if it can, and else with its inputs and outputs rounded."""
    if convert := getattr(oracle, "in_type", None):
        converted: Oracle = convert(dtype)
        return converted

    def imitation(X: Array) -> Array:
        # A token that overflows gives NaN in the real type, but the function may raise on it.
        fits = np.isfinite(X := rounded_to(X, dtype)).all(axis=(1, 2), keepdims=True)
        answers = floats(read_answers(oracle(np.where(fits, X, 0)), X.shape, None))
        answers = rounded_to(answers, dtype)
        answers[~fits.ravel()] = np.nan
        return answers

    return imitation


def scalar_output(oracle: Oracle, dim: int | None, seed: int) -> Oracle:
    """The output along a random direction. It can change its type if the oracle can."""
    access = Gateway(oracle, dim, readout_seed=seed).access
    scalar: Any = partial(access.ask_unchecked)
    scalar.dim = access.dim
    if convert := getattr(oracle, "in_type", None):
        scalar.in_type = lambda dtype: scalar_output(convert(dtype), dim, seed)
    return cast(Oracle, scalar)
