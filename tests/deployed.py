"""Small random models with norms and rotary positions."""

from dataclasses import replace

import numpy as np

from headwise import Attention, Norm
from headwise.models.attention import unwrap, wrap

NORMS = [None, *((kind, where) for kind in ("layer", "rms") for where in ("before", "after"))]


def arguments(seed=0, norm=None, rotary=True, d=8):
    """For `Attention.from_qkv`: two heads with every bias, and a residual."""
    rng = np.random.default_rng(seed)
    return {
        **{name: rng.normal(0, 0.5, (d, d)) for name in "qkvo"},
        **{f"{name}_bias": rng.normal(0, 0.5, d) for name in "qkvo"},
        "heads": 2,
        "residual": True,
        "norm": norm and Norm(*norm, 1e-3, rng.uniform(0.5, 2, d), rng.normal(size=d)),
        "angles": np.array([0.7, 0.01]) if rotary else None,
    }


def deployed(seed=0, norm=None, rotary=True, **changes):
    return Attention.from_qkv(**arguments(seed, norm, rotary) | changes)


def changed(model, **fields):
    return wrap(replace(unwrap(model), **fields))
