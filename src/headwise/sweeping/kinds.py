"""Kinds of layer that random draws never give. The tests and the benchmarks use this list too."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headwise.arrays import Array


def _set(array: Array, index: int, value: Array | float) -> Array:
    array = array.copy()
    array[index] = value
    return array


def _disjoint(W: Array) -> Array:
    owner = np.arange(W.shape[1]) % len(W)
    own = owner == np.arange(len(W))[:, None]
    return np.asarray(W * own[:, :, None] * own[:, None])


def _rank_one(W: Array) -> Array:
    return np.asarray(W[:, :, :1] * W[:, 1:2] * np.sqrt(W.shape[1]))


# From random W and v, and a second draw Z like W, to the arguments of `Attention` that change.
KINDS: dict[str, Callable[[Array, Array, Array], dict[str, Any]]] = {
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
# The last three are ordinary layers behind awkward oracles.
UNSTABLE = "naive exp"  # its softmax does not subtract the largest score, and so can overflow
CLIPS = {"clips at 10": 10.0, "clips at 2": 2.0}  # the largest entry of a token that gets through
