"""What the probe has measured."""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative
from headwise.oracle.domain import Domain
from headwise.precision import FLOAT_DIGITS

LARGE = 1024  # tokens this many times larger than the layer's scale leave absolute noise behind
COARSEST = 3e-5  # past this relative noise, large tokens drown the scores in their own rounding


@dataclass(frozen=True)
class Findings:
    scale: float  # entries of this size give scores of order one
    noise: float  # relative to the outputs at that scale
    precision: float  # the part of the noise that grows with the tokens, as a fraction
    floor: float  # the part that need not shrink with them, in the output's units
    offset: Array  # the answer to one zero token
    digits: int  # that are right in each answer
    large_scale: float  # entries of this size leave the floor and the offset behind
    variation: float = np.inf  # how far answers at `scale` are from the offset
    rotary: bool = False  # whether order matters, as it does under rotary positions

    @classmethod
    def of_scalar(cls, scale: float, noise: float, digits: int) -> "Findings":
        """For an oracle with one output, of which only the scale and the noise are known."""
        return cls(scale, noise, max(noise, EPSILON), 0.0, np.zeros(1), digits, scale)

    @property
    def coarse(self) -> bool:
        """Whether single answers are too noisy for large tokens, and must be averaged."""
        return self.precision > COARSEST

    def allows_large(self, domain: Domain) -> bool:
        return domain.largest_scale >= LARGE * self.scale

    @property
    def ordinary_noise(self) -> float:
        """The noise on tokens at `scale`, which a large offset cannot make look small."""
        return max(self.noise, relative(self.floor, self.variation))

    def limited_to(self, digits: int) -> "Findings":
        """The findings as they apply to arithmetic that keeps only so many digits."""
        if digits >= self.digits:
            return self
        return replace(self, noise=max(self.noise, noise_at(digits)), digits=digits)

    def expected_noise(self, gain: Array) -> Array:
        """The noise in answers that have the given rounding gain. It is never zero."""
        floor = self.floor or self.precision * norm(self.offset) or 1e-150
        return np.asarray(np.hypot(self.precision * gain, floor))


def noise_at(digits: float) -> float:
    """The relative noise in answers with so many right digits, kept within a float's range."""
    return EPSILON if 16 <= digits <= FLOAT_DIGITS else float(10 ** -min(digits, 300.0))
