"""A scalar read-out: an oracle's output along a random unit vector.

It is applied where the oracle is called, and is not a view, so that workers return and
checkpoints store one number a query.
"""

import numpy as np

from headwise.arrays import Array, unit


def random_readout(seed: int, width: int) -> Array:
    """It depends on its arguments alone, so every worker finds the same one."""
    return (
        unit(np.random.default_rng([seed, 1]).standard_normal(width)) if width > 1 else np.ones(1)
    )
