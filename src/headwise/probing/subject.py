"""An oracle under diagnosis, and the margins by which its causes are told apart."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array
from headwise.oracle.access import Access
from headwise.probing.findings import LARGE

ROWS = 6
APART = 10  # the size of an effect on so few rows is known to a factor of about 3, either way
SMALL = 1 / 32  # of the scale: scores shrink 32 times or more, and the values stay above the noise


@dataclass(frozen=True)
class Subject:
    """An oracle that is about to be refused."""

    access: Access
    scale: float  # entries of this size give scores of order one
    size: float  # how far answers vary at that scale
    noise: float  # in those answers
    limit: float  # a larger change in them is not noise
    rng: np.random.Generator

    def draw(self, length: int, rows: int = ROWS) -> Array:
        return self.access.domain.sample(rows, length, self.scale, self.rng)

    @property
    def far(self) -> float:
        """The factor that makes drawn tokens dwarf every bias."""
        return LARGE / min(self.scale, 1)
