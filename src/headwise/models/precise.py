"""A model that answers at high precision."""

from functools import lru_cache
from typing import Any

import numpy as np
from flint import arb, arb_mat, arb_poly

from headwise.arguments import tokens
from headwise.arrays import Array
from headwise.models.layer import Layer
from headwise.precision import balls, entries, matrix, mpfs, objects, working

CACHE_PAIRS = 20_000
CACHE_FLOATS = 2**21  # of tokens kept as keys: several of Algorithm 1's batches


class Evaluator:
    """The attention formula in ball arithmetic. Use it inside `working`.

    `scoring` is W with the bias as a last column, (H, d, d+1); `values` is (H, d, k); and
    `linear` is the skip with the offset as a last row, (d+1, k).
    """

    def __init__(self, scoring: Array, values: Array, linear: Array) -> None:
        self.heads, self.dim, self.outputs = values.shape
        self._scoring = matrix(scoring.reshape(-1, self.dim + 1))
        self._values = matrix(values.transpose(0, 2, 1).reshape(-1, self.dim))
        self._linear = matrix(linear.T)

    def at(self, q: Array) -> tuple[arb_mat, Array]:
        """The keys (H, d) and the skip and offset's share (k,), for a last token."""
        extended = arb_mat(self.dim + 1, 1, [*q.tolist(), 1])
        keys = arb_mat(self.heads, self.dim, (self._scoring * extended).entries())
        return keys, entries(self._linear * extended)[:, 0]

    def tokens(self, x: Array) -> tuple[arb_mat, Array]:
        """The tokens x as columns (d, n), and their values (H, k, n)."""
        columns = matrix(x.T)
        return columns, entries(self._values * columns).reshape(self.heads, self.outputs, len(x))

    def __call__(self, x: Array, at: tuple[arb_mat, Array] | None = None) -> Array:
        """One sequence (n, d) to its output (k,). Pass `at(x[-1])` if it is known."""
        (keys, linear), (columns, values) = at or self.at(x[-1]), self.tokens(x)
        scores = entries(keys * columns)
        top = objects([max(s.mid() for s in row) for row in scores])
        weights = np.exp(scores - top[:, None])[:, None]
        return np.asarray(linear + ((weights * values).sum(2) / weights.sum(2)).sum(0))


class PreciseOracle:
    """A layer's answers as `mpmath.mpf`, rounded to `digits`.

    Algorithm 1 asks [x, q, ..., q] at many lengths. The answers are one rational function of the
    length, which is kept in a bounded cache, keyed by x and q.
    """

    def __init__(self, layer: Layer, digits: int, scalar: bool) -> None:
        if layer.norm or layer.rotary:
            raise ValueError(
                "A model with a norm or rotary positions cannot answer at high precision. "
                "Call the model itself for float64 answers."
            )
        self.dim, self.digits = layer.dim, digits
        self._arguments, self._scalar = (layer, digits, scalar), scalar
        d, k = layer.skip.shape
        with working(digits):
            scoring = [balls(h.scoring()) for h in layer.heads]
            self._evaluate = Evaluator(
                np.array(scoring, object).reshape(-1, d, d + 1),
                np.array([balls(h.v.dense()) for h in layer.heads], object).reshape(-1, d, k),
                balls(np.vstack([layer.skip, layer.offset])),
            )
        self._pairs: dict[bytes, tuple[arb_poly, arb_poly]] = {}
        self._at = lru_cache(16)(lambda q: self._evaluate.at(np.frombuffer(q)))
        self._steps = lru_cache(4)(lambda u: self._evaluate.tokens(np.frombuffer(u).reshape(-1, d)))

    def __reduce__(self) -> tuple[Any, ...]:
        return PreciseOracle, self._arguments  # flint's numbers cannot be copied or pickled

    def __call__(self, X: Any) -> Array:
        self._arguments[0].require_length((X := tokens(X, self.dim, long=True)).shape[1])
        answers = mpfs(self.balls(X), self.digits)
        return answers[:, 0] if self._scalar else answers

    def balls(self, X: Array) -> Array:
        """The answers (batch, k), before rounding."""
        with working(self.digits):
            if X.dtype == object:
                answers = [self._evaluate(x) for x in X]
            elif self._evaluate.outputs == 1 and _repeats(X):
                answers = self._from_poles(X)
            else:
                answers = [self._evaluate(x, self._at(x[-1].tobytes())) for x in X]
        return np.array(answers, object).reshape(len(X), self._evaluate.outputs)

    def _from_poles(self, X: Array) -> list[Any]:
        if len(self._pairs) > min(CACHE_PAIRS, CACHE_FLOATS // (2 * self.dim)):
            self._pairs = {}
        names = [pair.tobytes() for pair in X[:, :2]]
        new: dict[bytes, list[int]] = {}
        for row, name in enumerate(names):
            if name not in self._pairs:
                new.setdefault(X[row, 1].tobytes(), []).append(row)
        for last, rows in new.items():
            q = X[rows[0], 1]
            (keys, linear), (u, values) = self._at(last), self._steps((X[rows, 0] - q).tobytes())
            alone = linear[0] + self._evaluate.tokens(q[None])[1].sum()
            r = np.exp(entries(keys * u))
            for row, poles, residues in zip(rows, r.T, (r * values[:, 0]).T, strict=True):
                self._pairs[names[row]] = _ratio(alone, residues, poles)
        m = arb(X.shape[1] - 1)
        return [top(m) / bottom(m) for top, bottom in map(self._pairs.__getitem__, names)]


def _repeats(X: Array) -> bool:
    """Whether each sequence is [x, q, ..., q], with x − q exact in float64."""
    if X.shape[1] < 2 or not (X[:, 2:] == X[:, 1:2]).all():
        return False
    x, q = X[:, 0], X[:, 1]
    u = x - q
    return bool((q + u == x).all() and (x - u == q).all())


def _ratio(constant: arb, residues: Array, poles: Array) -> tuple[arb_poly, arb_poly]:
    """constant + Σ residue / (m + pole), over a common denominator."""
    top, bottom = arb_poly([constant]), arb_poly([1])
    for residue, pole in zip(residues, poles, strict=True):
        factor = arb_poly([pole, 1])
        top, bottom = top * factor + bottom * residue, bottom * factor
    return top, bottom
