"""The sweep's hard kinds of layer, behind oracles that share no arithmetic with headwise."""

import numpy as np
from harness import plain_attention, random_weights

import headwise
from headwise.sweeping.kinds import CLIPS, KINDS, UNSTABLE


def hard_layer(kind, dim, heads, dtype, rng, outputs=None):
    """An oracle that computes in `dtype`, and the model that it stands for."""
    W, v = random_weights(dim, heads, rng)
    if outputs:  # heads of a random rank, as a real layer has
        rank = rng.integers(2, dim // 2 + 1)
        K, Q, V = rng.normal(0, dim**-0.5, (3, heads, dim, rank))
        W, v = (
            K @ Q.mT * (dim / rank) ** 0.5 / 2,
            V @ rng.normal(0, rank**-0.5, (heads, rank, outputs)),
        )
    parts = {"W": W, "v": v} | KINDS[kind](W, v, random_weights(dim, heads, rng)[0])
    parts = {name: np.asarray(array, dtype) for name, array in parts.items()}
    answer = plain_attention(**parts, dtype=dtype, stable=kind != UNSTABLE)
    limit = CLIPS.get(kind, np.inf)
    return lambda X: answer(X.clip(-limit, limit)), headwise.Attention(**parts)


def coarsened(exact, precision, rng):
    """The oracle with its answers rounded, or with noise added, as `precision` says."""
    return {
        "6 decimals": lambda X: exact(X).round(6),
        "noise": lambda X: rng.normal(exact(X), 1e-4),
        "float16": lambda X: exact(X).astype(np.float16),
    }.get(precision, exact)
