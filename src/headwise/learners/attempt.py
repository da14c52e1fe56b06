"""What a learner hands to the check."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from headwise.arrays import Array
from headwise.models.layer import Head, Layer


@dataclass(frozen=True)
class Attempt:
    """A model; how sure a least-squares fit is of it; and how to draw inputs that are limited."""

    layer: Layer
    uncertainty: dict[Head, float] = field(default_factory=dict)
    draw: Callable[[int, int], Array] | None = None  # so many fresh sequences of a length
    fit: Layer | None = None  # the fit that the uncertainty rests on, if it is not `layer`

    def standard_errors(self, layer: Layer) -> Array:
        """For a canonical form's heads. Those that it merged were not told apart, and have none."""
        return np.array([self.uncertainty.get(head, np.inf) for head in layer.heads])
