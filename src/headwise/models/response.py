"""Where a model's heads are soft, and how its output responds there to small changes.

A head is soft on a sequence if it shares its attention, and saturated if one token gets it all.
"""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, dots, lengths, norm
from headwise.models.head import Head
from headwise.models.layer import Layer

FAINTEST = 1e-60  # tokens for a fainter key would overflow in fourth powers


def last_with_one(X: Array) -> Array:
    """[q, 1] for each sequence's last token q. The 1 meets the query bias, or the offset."""
    return np.column_stack([X[:, -1], np.ones(len(X))])


def linear_features(layer: Layer, X: Array) -> Array:
    """What the values, the skip and the offset multiply: each head's mean token, then [q, 1]."""
    return np.hstack([*(head.mean_token(X) for head in layer.heads), last_with_one(X)])


def query_scale(head: Head) -> float:
    """A last token of this size keeps its own score moderate, and weighs W like the bias."""
    return float(max(1.0, head.W.norm) ** -0.5)


def soft_inputs(
    head: Head,
    count: int,
    length: int,
    spread: float,
    rng: np.random.Generator,
    largest: float = np.inf,
) -> Array:
    """Random sequences whose scores under `head` differ from the last token's by about `spread`.

    They differ by less if that would take a standard deviation above `largest`.
    """
    scale = min(query_scale(head), largest)
    key = float(np.hypot(scale * head.W.norm, norm(head.bias)))
    X = rng.standard_normal((count, length, len(head.bias)))
    X[:, -1] *= scale
    X[:, :-1] = X[:, -1:] + X[:, :-1] * spread / max(key or 1, FAINTEST, spread / largest)
    return X


def saturated(head: Head, X: Array) -> Array:
    """Whether `head` attends to one token alone, in each sequence."""
    return np.asarray(head.weights(X).max(axis=1) > 0.9)


def softened(head: Head, X: Array) -> Array:
    """Each sequence, halved until `head` is soft on it. So it stays within any bounds."""
    while (hard := saturated(head, X)).any():
        X = np.where(hard[:, None, None], X / 2, X)
    return X


def score_derivatives(head: Head, X: Array) -> Array:
    """The derivative of the output by each token's score, (batch, n, k)."""
    weights, values = head.weights(X)[..., None], head.v.after(X)
    return np.asarray(weights * (values - (weights * values).sum(axis=1, keepdims=True)))


def rounding_gain(layer: Layer, X: Array) -> Array:
    """Each output's likely rounding error, in units of the arithmetic's relative error.

    A dot product's error is about that of one of its typical values, |x||y|/√d. A score's
    error reaches the output through its derivative.
    """
    sizes = lengths(X) / np.sqrt(layer.dim)
    variance = norm(layer.offset) ** 2 + (sizes[:, -1] * norm(layer.skip)) ** 2
    # Only the norms of a head's outputs matter here, so it may as well have few of them.
    for head in (replace(head, v=head.v.narrowed) for head in layer.heads):
        values = dots(head.weights(X), sizes) * head.v.norm
        # A key is rounded at the size of its terms, even where they cancel.
        keys = np.hypot(head.W.norm * sizes[:, -1], norm(head.bias))
        scores = lengths(lengths(score_derivatives(head, X)) * sizes) * keys
        variance = variance + values**2 + scores**2
    return np.asarray(np.sqrt(variance))
