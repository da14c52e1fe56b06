"""The inner form of an attention model: heads as factors, always with an output axis."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np
from scipy.special import softmax

from headwise.arrays import Array, floats, norm
from headwise.models.norms import Norm
from headwise.models.rotary import Rotary

OF_BLOCK = (
    "The feed-forward network and the constant offset were not recovered, so the model is the "
    "block's attention half, x + attention(norm(x)), up to a constant."
)
AT_POSITION_ZERO = (
    "The layer has rotary positions, but was seen with every token at position 0, so the model "
    "holds only there."
)
UP_TO = (
    "The layer has a sliding window, or changes its rotary angles, past {:,} tokens, so the model "
    "holds only up to that length."
)


class Matrix:
    """A matrix held as a product: one factor if it is dense, two if it has low rank."""

    def __init__(self, *factors: Array) -> None:
        self.factors = factors

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors[0].shape[0], self.factors[-1].shape[1]

    @property
    def width(self) -> int:
        """The largest rank that these factors can give."""
        return int(min(min(factor.shape) for factor in self.factors))

    @property
    def T(self) -> Matrix:
        return Matrix(*(factor.T for factor in reversed(self.factors)))

    @cached_property
    def rounded(self) -> Matrix:
        return Matrix(*map(floats, self.factors))

    @cached_property
    def norm(self) -> float:
        return norm(self.rounded._core())

    def singular_values(self) -> Array:
        return np.linalg.svd(self.rounded._core(), compute_uv=False)

    def dense(self) -> Array:
        return reduce(np.matmul, self.factors)

    @cached_property
    def narrowed(self) -> Matrix:
        """A matrix that gives rows the same lengths and angles, with as few columns as it can."""
        return self if len(self.factors) == 1 else Matrix(self.T._core().T)

    def times(self, other: Array) -> Matrix:
        """`self @ other`, still as factors."""
        return Matrix(*self.factors[:-1], self.factors[-1] @ other)

    def after(self, rows: Array) -> Array:
        """`rows @ self`, without forming the product of the factors."""
        flat = reduce(np.matmul, self.factors, rows.reshape(-1, rows.shape[-1]))
        return flat.reshape(*rows.shape[:-1], self.shape[1])

    def _core(self) -> Array:
        """A matrix with the same singular values, no larger than the last factor."""
        if len(self.factors) == 1:
            return self.factors[0]
        left, right = self.factors
        return np.asarray(np.linalg.qr(left, mode="r") @ right)


@dataclass(frozen=True, eq=False)
class Head:
    W: Matrix  # (d, d)
    bias: Array  # (d,)
    v: Matrix  # (d, k)
    rotary: Rotary | None = None  # if set, W and the bias are those at distance 0

    @classmethod
    def rotating(cls, rotary: Rotary, v: Matrix) -> Head:
        return cls(*_scoring(rotary.key, rotary.query), v, rotary)

    def at_distance(self, distance: int) -> Head:
        """The plain head that a token so many places before the last one meets.

        It lacks what the key bias adds to the score, which is the same for any token there.
        """
        if self.rotary is None:
            return self
        return Head(*_scoring(self.rotary.key, self.rotary.query_at(distance)), self.v)

    def as_rotary(self) -> Rotary:
        """A plain head is one whose angles are zero."""
        if self.rotary:
            return self.rotary
        left, right = (*self.W.factors, np.eye(len(self.bias)))[:2]
        key = np.pad(np.column_stack([left, self.bias]), ((0, 1), (0, (len(right) + 1) % 2)))
        query = np.pad(right, ((0, key.shape[1] - len(right)), (0, 1)))
        query[len(right), -1] = 1
        return Rotary(key, query, np.zeros(len(query) // 2))

    def key_bias_at(self, distance: int) -> Array:
        """The part of the score that `at_distance` lacks, as a row (d + 1,) that meets [q, 1]."""
        return self.rotary.key_bias_at(distance) if self.rotary else np.zeros(len(self.bias) + 1)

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

    def weights(self, X: Array) -> Array:
        """The attention that the last token pays to each token, (batch, n)."""
        if self.rotary:
            return np.asarray(softmax(self.rotary.scores(X), axis=1))
        q = X[:, -1]
        # Subtracting q changes no weight, and keeps its own large score out of the rounding.
        scores = np.einsum("bnd,bd->nb", X - q[:, None], self.keys(q), order="C")
        return np.asarray(softmax(scores, axis=0).T)  # NumPy is slow along a short last axis

    def mean_token(self, X: Array) -> Array:
        """The tokens averaged with the attention weights, (batch, d)."""
        return np.asarray(np.einsum("bn,bnd->bd", self.weights(X), X))

    def __call__(self, X: Array) -> Array:
        return self.v.after(self.mean_token(X))


def _scoring(key: Array, query: Array) -> tuple[Matrix, Array]:
    """W and the query bias. The order in memory is fixed, since it decides how products round."""
    left, right, bias = map(np.ascontiguousarray, (key[:-1], query[:, :-1], query[:, -1]))
    return Matrix(left, right), left @ bias


@dataclass(frozen=True, eq=False)
class Layer:
    heads: tuple[Head, ...]
    skip: Array  # (d, k)
    offset: Array  # (k,)
    digits: int | None = None  # if set, the arrays are dense and hold `mpf`; see `precise`
    norm: Norm | None = None  # in the form that `folding.with_norm` gives
    of_block: bool = False  # if so, the block's network and the offset are unknown, and left out
    at_position_zero: bool = False  # if so, it rotates, but was seen and holds only at position 0
    max_length: float = np.inf  # past which the real layer is another function

    @property
    def dim(self) -> int:
        return int(self.skip.shape[0])

    @property
    def outputs(self) -> int:
        return len(self.offset)

    @property
    def rotary(self) -> bool:
        return any(head.rotary for head in self.heads)

    @property
    def parts(self) -> list[str]:
        """What it has beside plain heads, in words."""
        return [str(self.norm)] * bool(self.norm) + ["rotary positions"] * self.rotary

    @property
    def caveats(self) -> tuple[str, ...]:
        found = (OF_BLOCK,) * self.of_block + (AT_POSITION_ZERO,) * self.at_position_zero
        return found + (UP_TO.format(self.max_length),) * (self.max_length < np.inf)

    def require_length(self, length: int) -> None:
        if length > self.max_length:
            raise ValueError(f"{length:,} tokens are too many. {self.caveats[-1]}")

    def at_distance(self, distance: int) -> Layer:
        return replace(self, heads=tuple(head.at_distance(distance) for head in self.heads))

    @cached_property
    def rounded(self) -> Layer:
        """The layer in float64. Long numbers matter only for comparing, checking and storing."""
        if self.digits is None:
            return self
        heads = tuple(Head(h.W.rounded, floats(h.bias), h.v.rounded) for h in self.heads)
        skip, offset = floats(self.skip), floats(self.offset)
        return replace(self, heads=heads, skip=skip, offset=offset, digits=None)

    def projected(self, readout: Array) -> Layer:
        """The layer whose outputs are this one's times `readout`, (k, m)."""
        if self.norm and self.norm.where == "after":
            raise ValueError("A layer with a norm after it cannot be read along one direction.")
        heads = tuple(replace(head, v=head.v.times(readout)) for head in self.heads)
        skip, offset = self.skip @ readout, self.offset @ readout
        return replace(self, heads=heads, skip=skip, offset=offset, digits=None)

    def __call__(self, X: Array) -> Array:
        """(batch, n, d) to (batch, k)."""
        seen = self.norm(X) if self.norm and self.norm.where == "before" else X
        y = np.asarray(sum((head(seen) for head in self.heads), X[:, -1] @ self.skip + self.offset))
        return self.norm(y) if self.norm and self.norm.where == "after" else y
