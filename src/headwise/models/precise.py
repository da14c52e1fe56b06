"""A model that answers at high precision."""

from typing import Any

import numpy as np
from flint import arb, arb_mat

from headwise.arguments import tokens
from headwise.arrays import Array
from headwise.models.layer import Layer
from headwise.precision import balls, entries, matrix, mpfs, objects, working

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

    def terms(self, keys: arb_mat, x: Array) -> tuple[Array, Array]:
        """The scores (H, n) and values (H, k, n) of the tokens x."""
        columns = matrix(x.T)
        values = entries(self._values * columns).reshape(self.heads, self.outputs, len(x))
        return entries(keys * columns), values

    def __call__(self, x: Array) -> Array:
        """One sequence (n, d) to its output (k,)."""
        keys, linear = self.at(x[-1])
        scores, values = self.terms(keys, x)
        top = objects([max(s.mid() for s in row) for row in scores])
        weights = np.exp(scores - top[:, None])[:, None]
        return np.asarray(linear + ((weights * values).sum(2) / weights.sum(2)).sum(0))


class PreciseOracle:
    """A layer's answers as `mpmath.mpf`, rounded to `digits`.

    Algorithm 1 asks [x, q, ..., q] at many lengths. Those share all the work but a division
    for each head, so the rest is kept in a bounded cache, keyed by x and q.
    """

    def __init__(self, layer: Layer, digits: int, scalar: bool) -> None:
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
        self._pairs: dict[bytes, tuple[arb, list[tuple[arb, arb]]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return PreciseOracle, self._arguments  # flint's numbers cannot be copied or pickled

    def __call__(self, X: Any) -> Array:
        answers = mpfs(self.balls(tokens(X, self.dim, long=True)), self.digits)
        return answers[:, 0] if self._scalar else answers

    def balls(self, X: Array) -> Array:
        """The answers (batch, k), before rounding."""
        k = self._evaluate.outputs
        with working(self.digits):
            if k == 1 and X.shape[1] > 1 and X.dtype != object and (X[:, 1:] == X[:, -1:]).all():
                return self._repeats(X)[:, None]
            return np.array([self._evaluate(x) for x in X], object).reshape(len(X), k)

    def _repeats(self, X: Array) -> Array:
        if len(self._pairs) * 2 * self.dim > CACHE_FLOATS or len(self._pairs) > 20_000:
            self._pairs = {}
        names = [pair.tobytes() for pair in X[:, :2]]
        new: dict[bytes, list[int]] = {}
        for row, name in enumerate(names):
            if name not in self._pairs:
                new.setdefault(X[row, 1].tobytes(), []).append(row)
        for rows in new.values():
            keys, linear = self._evaluate.at(X[rows[0], 1])
            scores, values = self._evaluate.terms(keys, np.vstack([X[rows, 0], X[rows[0], 1]]))
            r = np.exp(scores[:, :-1] - scores[:, -1:])
            residues = r * (values[:, 0, :-1] - values[:, 0, -1:])
            alone = linear[0] + values[:, 0, -1].sum()
            for row, poles, tops in zip(rows, r.T, residues.T, strict=True):
                self._pairs[names[row]] = alone, list(zip(tops, poles, strict=True))
        m = arb(X.shape[1] - 1)
        found = (self._pairs[name] for name in names)
        return objects([sum([a / (m + r) for a, r in terms], alone) for alone, terms in found])
