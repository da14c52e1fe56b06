"""Fresh answers, beside the model's."""

from collections.abc import Callable
from typing import NamedTuple

from headwise.arrays import Array, floats
from headwise.models.layer import Layer
from headwise.models.precise import PreciseOracle
from headwise.oracle.access import Access
from headwise.oracle.calls import not_finite
from headwise.precision import as_balls, working


class Sample(NamedTuple):
    X: Array
    answers: Array
    residual: Array


Sampler = Callable[[Array, Array], Sample]  # from sequences and the oracle's answers to them


def sampler(layer: Layer) -> Sampler:
    """A function that compares answers with the model's.

    Residuals are small, so floats hold them well enough.
    """
    digits = layer.digits
    if digits is None:
        return lambda X, answers: Sample(X, floats(answers), floats(answers) - layer(X))
    precise = PreciseOracle(layer, digits, scalar=False)

    def sample(X: Array, answers: Array) -> Sample:
        predicted, answers = precise.balls(X), as_balls(answers)
        with working(digits):
            return Sample(X, floats(answers), floats(answers - predicted))

    return sample


def finite_sample(access: Access, sample: Sampler, X: Array) -> tuple[Array, Sample | None]:
    """Ask X. Give the rows whose answers are finite, and their sample if there are any."""
    finite = ~not_finite(answers := access.ask_raw(X.copy()))
    return finite, sample(X[finite], answers[finite]) if finite.any() else None
