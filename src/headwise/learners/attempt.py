"""What a learner hands to the check."""

from collections.abc import Callable
from dataclasses import dataclass

from headwise.arrays import Array
from headwise.models.layer import Head, Layer


@dataclass(frozen=True)
class Attempt:
    """A model. One learnt on limited inputs also says how to draw those, and how sure it is."""

    layer: Layer
    draw: Callable[[int, int], Array] | None = None  # so many fresh sequences of a length
    uncertainty: dict[Head, float] | None = None
