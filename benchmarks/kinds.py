"""Kinds of layer that random draws never give. The tests use this list too."""

import numpy as np
from harness import plain_attention, random_weights

import headwise


def _set(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def _disjoint(W):
    owner = np.arange(W.shape[1]) % len(W)
    own = owner == np.arange(len(W))[:, None]
    return W * own[:, :, None] * own[:, None]


def _rank_one(W):
    return W[:, :, :1] * W[:, 1:2] * np.sqrt(W.shape[1])


# From random W and v, and a second draw Z like W, to the arguments that change.
KINDS = {
    "random": lambda W, v, Z: {},
    "W = 0": lambda W, v, Z: {"W": _set(W, 0, 0)},
    "W of norm 1e-7": lambda W, v, Z: {"W": _set(W, 0, 1e-7 * W[0] / np.linalg.norm(W[0]))},
    "W2 = 2·W1": lambda W, v, Z: {"W": _set(W, 1, 2 * W[0])},
    "W2 = −W1": lambda W, v, Z: {"W": _set(W, 1, -W[0])},
    "equal values": lambda W, v, Z: {"v": _set(v, 1, v[0])},
    "values sum to zero": lambda W, v, Z: {"v": v - v.mean(axis=0)},
    "heads 1e-3 apart": lambda W, v, Z: {"W": _set(W, 1, W[0] + 1e-3 * Z[0])},
    "one v at 1e-8": lambda W, v, Z: {"v": _set(v, 0, 1e-8 * v[0])},
    "scales 1e-3 to 1e3": lambda W, v, Z: {"W": W * np.logspace(-3, 3, len(W))[:, None, None]},
    "all times 1e4": lambda W, v, Z: {"W": 1e4 * W, "v": 1e4 * v},
    "all times 1e-4": lambda W, v, Z: {"W": 1e-4 * W, "v": 1e-4 * v},
    "rank 1": lambda W, v, Z: {"W": _rank_one(W)},
    "disjoint coordinates": lambda W, v, Z: {
        "W": _disjoint(W),
        "v": (v.T * _disjoint(W).any(axis=1).T).T,
    },
    "bias 80 times W": lambda W, v, Z: {"query_bias": 80 * Z[:, 0] * np.sqrt(W.shape[1])},
    "offset of 1e6": lambda W, v, Z: {"offset": 1e6},
    "naive exp": lambda W, v, Z: {},
    "clips at 10": lambda W, v, Z: {},
    "clips at 2": lambda W, v, Z: {},
}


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
    answer = plain_attention(**parts, dtype=dtype, stable=kind != "naive exp")
    limit = float(kind.removeprefix("clips at ")) if kind.startswith("clips") else np.inf
    return lambda X: answer(X.clip(-limit, limit)), headwise.Attention(**parts)


def coarsened(exact, precision, rng):
    """The oracle with its answers rounded, or with noise added, as `precision` says."""
    return {
        "6 decimals": lambda X: exact(X).round(6),
        "noise": lambda X: rng.normal(exact(X), 1e-4),
        "float16": lambda X: exact(X).astype(np.float16),
    }.get(precision, exact)
