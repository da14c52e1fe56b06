"""The inner form of a Transformer: an attention layer with an output for each hidden unit."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, relative
from headwise.models.layer import Layer


@dataclass(frozen=True, eq=False)
class Network:
    layer: Layer  # with no query bias or offset
    w: Array  # (m,)

    def __call__(self, X: Array) -> Array:
        return np.asarray(self.layer(X).clip(min=0) @ self.w)


def features(layer: Layer, X: Array) -> Array:
    """What the units see: each head's mean token and then the last token, (batch, (H + 1)·d)."""
    return np.hstack([*(head.mean_token(X) for head in layer.heads), X[:, -1]])


def token_size(layer: Layer) -> float:
    """The size of entry that gives the middle head scores with a spread of 2.5."""
    strengths = [head.strength for head in layer.heads if head.strength]
    return float(np.sqrt(2.5 / np.median(strengths))) if strengths else 1.0


def on_kinks(network: Network, start: Array, across: Array) -> Array:
    """Sequences on which a unit's input is zero, by bisection. Row i is for unit i mod m.

    The input is odd in X, so it changes sign on the half circle from `start` through `across`.
    """
    rows = np.arange(len(start))

    def at(angles: Array) -> Array:
        return np.asarray(
            np.cos(angles)[:, None, None] * start + np.sin(angles)[:, None, None] * across
        )

    def sides(angles: Array) -> Array:
        return np.asarray(network.layer(at(angles))[rows, rows % len(network.w)] > 0)

    angles = np.zeros(len(start))
    first = sides(angles)
    for step in np.pi / 2 ** np.arange(1, 45):
        angles += step * (sides(angles + step) == first)
    return at(angles)


def largest_gap(a: Network, b: Network) -> float:
    """How far two networks' outputs differ, relatively: on the kinks of each, and elsewhere."""
    rng, gaps = np.random.default_rng(0), []
    for network in (a, b):
        for length in (1, 3, 8):
            shape = 2, 100 + 4 * len(network.w), length, network.layer.dim
            ends = token_size(network.layer) * rng.standard_normal(shape)
            X = np.concatenate([ends[0], on_kinks(network, *ends)])
            gaps.append(relative(np.abs(a(X) - b(X)).max(), np.abs([a(X), b(X)]).max()))
    return max(gaps)
