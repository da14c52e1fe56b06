"""What surrounds the attention: a norm before it, a norm after its residual, or a whole block."""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import Array
from headwise.models.folding import with_norm
from headwise.models.layer import Layer
from headwise.models.norms import Norm


@dataclass(frozen=True, eq=False)
class Structure:
    norm: Norm | None = None  # in a block, its eps is only a rough guess
    skip: Array | None = None  # past a norm before, from the raw last token
    linear: Array | None = None  # under a norm after, one token q gives q @ linear + offset
    spike: float = 0  # in a block, the size of the entries that freeze its network

    @property
    def obstacle(self) -> str | None:
        """What no view can undo, so that the learner must allow for it."""
        if self.spike:
            return "a block's feed-forward network"
        return None if self.linear is None else "a norm after the residual"

    def around(self, layer: Layer) -> Layer:
        """The model of the whole oracle, given what a learner made of the access that it got."""
        if self.norm and self.skip is not None and layer.norm is None:
            return with_norm(replace(layer.rounded, skip=self.skip), self.norm)
        if self.spike and layer.norm:
            return replace(layer, skip=np.eye(layer.dim), offset=np.zeros(layer.dim), of_block=True)
        return layer
