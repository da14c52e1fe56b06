"""The hidden layers, and the oracles that stand before them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from headwise.arrays import Array
from headwise.models.attention import Attention
from headwise.oracle.calls import Oracle
from headwise.sweeping.kinds import CLIPS, KINDS, UNSTABLE
from headwise.sweeping.precisions import Precision


@dataclass(frozen=True)
class Population:
    """The layers of one kind and size."""

    kind: str
    dim: int
    heads: int
    outputs: int

    @property
    def parameters(self) -> int:
        """The entries of every W and v."""
        return self.heads * self.dim * (self.dim + self.outputs)

    def draw(self, rng: np.random.Generator, dtype: str = "float64") -> Attention:
        first, second = (Attention.random(self.dim, self.heads, rng=rng) for _ in range(2))
        v = first.v
        if self.outputs > 1:
            v = rng.normal(0, self.dim**-0.5, (*v.shape, self.outputs))
        parts = {"W": first.W, "v": v} | KINDS[self.kind](first.W, v, second.W)
        parts = {name: np.asarray(part, dtype) for name, part in parts.items()}
        return Attention(**parts, norm=None)

    def exists(self) -> bool:
        """Whether the size has room for the kind, with all its heads distinct and in use."""
        if self.kind == "random" or not self.heads:
            return self.kind == "random"
        try:
            return self.draw(np.random.default_rng(0)).canonical().heads == self.heads
        except (IndexError, ValueError):
            return False


def papers_queries(dim: int, heads: int) -> int:
    """What the paper's Algorithm 1 asks of a scalar layer (Theorem 5.1)."""
    return 4 * heads * dim**2 - 2 * heads + 1


def oracle_of(
    layer: Attention, kind: str, precision: Precision, rng: np.random.Generator
) -> Oracle:
    """A bare function, with no attribute that tells of the layer."""
    attend: Callable[[Array], Array]
    if precision.digits is None:
        parts = (layer.W, layer.query_bias, layer.v, layer.offset)
        W, bias, v, offset = (np.asarray(part, precision.dtype) for part in parts)
        attend = partial(_attend, W, bias, v, offset, stable=kind != UNSTABLE)
    else:
        attend = layer.oracle(precision.digits)
    limit = CLIPS.get(kind, np.inf)
    return lambda X: precision.coarsened(attend(X.clip(-limit, limit)), rng)


def _attend(W: Array, bias: Array, v: Array, offset: Array, X: Array, stable: bool) -> Array:
    """The layer, computed in its weights' type throughout."""
    X = X.astype(W.dtype)
    scores = X @ (np.tensordot(X[:, -1], W, (1, 2)) + bias).mT  # (batch, n, heads)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True) if stable else scores)
    means = (weights / weights.sum(axis=1, keepdims=True)).mT @ X
    return np.asarray(np.tensordot(means, v, 2) + offset)
