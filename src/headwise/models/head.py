"""One head. Its scores are plain here, and a subclass lets them depend on a token's distance."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import softmax

from headwise.arrays import Array, norm
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm


@dataclass(frozen=True, eq=False)
class Head:
    W: Matrix  # (d, d), at distance 0
    bias: Array  # (d,), likewise
    v: Matrix  # (d, k)

    @cached_property
    def strength(self) -> float:
        """The norm of W and the bias together: the key's length for a standard normal q."""
        return float(np.hypot(self.W.norm, norm(self.bias)))

    def scoring(self) -> Array:
        """W with the bias as one more column."""
        return np.column_stack([self.W.dense(), self.bias])

    def keys(self, q: Array) -> Array:
        """W q + bias for each last token q. A token's score is its dot product with this key."""
        return np.asarray(self.W.T.after(q) + self.bias)

    def mean_token(self, X: Array) -> Array:
        """The tokens averaged with the attention weights, (batch, d)."""
        return np.asarray(np.einsum("bn,bnd->bd", self.weights(X), X))

    def __call__(self, X: Array) -> Array:
        return self.v.after(self.mean_token(X))

    # Another kind of scores overrides all that follows.

    def weights(self, X: Array) -> Array:
        """The attention that the last token pays to each token, (batch, n)."""
        q = X[:, -1]
        # Subtracting q changes no weight, and keeps its own large score out of the rounding.
        scores = np.einsum("bnd,bd->nb", X - q[:, None], self.keys(q), order="C")
        return np.asarray(softmax(scores, axis=0).T)  # NumPy is slow along a short last axis

    @property
    def angles(self) -> Array:
        """By which its planes turn from one position to the next."""
        return np.zeros(0)

    def distances(self, longest: int) -> list[int]:
        """Where to compare it with another head."""
        return [0]

    def at_distance(self, distance: int) -> Head:
        """The plain head that a token so many places before the last one meets.

        It lacks what a key bias adds to the score, which is the same for any token there.
        """
        return self

    def key_bias_at(self, distance: int) -> Array:
        """The part of the score that `at_distance` lacks, as a row (d + 1,) that meets [q, 1]."""
        return np.zeros(len(self.bias) + 1)

    def behind(self, before: Norm) -> Head:
        """With a norm's gain and bias folded in, so that it acts on plain normalised tokens."""
        bias = before.centred(before.gain * self.keys(before.bias))
        return Head(gained(gained(self.W, before).T, before).T, bias, gained(self.v, before))

    def tensors(self) -> dict[str, Array]:
        """Its scores, as a file holds them."""
        return {f"W.{i}": x for i, x in enumerate(self.W.factors)} | {"query_bias": self.bias}


def gained(matrix: Matrix, before: Norm) -> Matrix:
    """The matrix with its rows times the gain, and without the mean that the norm takes away."""
    first, *rest = matrix.factors
    return Matrix(before.centred(before.gain * first.T).T, *rest)
