"""One head's score for chosen rows u_i, as the last token moves along the directions b_j."""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit

from headwise.arrays import Array
from headwise.learners.isolation.pairs import Pairs, score, share, slopes
from headwise.models.head import Head


class Grid:
    def __init__(self, g: Pairs, rows: Array, value: Array, others: Sequence[Head]) -> None:
        self.g, self.rows, self.value, self.heads = g, rows, value, others
        self.own = rows @ value
        self.alone, self.alone_slopes = g.alone(g.q), g.basis @ g.linear
        # For each other head: its score at q, that score's slope along each b_j, and its value.
        self.others = [
            (rows @ head.keys(g.q), head.W.times(g.basis.T).after(rows), head.v.after(rows))
            for head in others
        ]

    def read(self, i: Array, j: Array, size: Array | float) -> Array:
        """u_i·k(q + size·b_j), where i, j and size broadcast together."""
        size = np.asarray(size)
        last = self.g.q + size[..., None] * self.g.basis[j]
        X = np.empty((*np.broadcast_shapes(i.shape, j.shape), 2, len(self.g.q)))
        X[..., 1, :] = last
        np.add(last, self.rows[i], out=X[..., 0, :])
        answers = self.g.ask(X) - (self.alone + size[..., None] * self.alone_slopes[j])
        for start, slope, values in self.others:
            answers -= expit(start[i] + size * slope[i, j])[..., None] * values[i]
        return score(share(answers, self.own[i]))

    def moves(self, i: Array, j: Array, size: float, start: Array) -> Array:
        """size · u_iᵀW b_j for every i with every j. `start` holds all rows' scores at q."""
        count = max(1, self.g.access.chunk(2) // len(i))
        first = [self.read(i, j[at : at + count, None], size) for at in range(0, len(j), count)]
        rows, columns = np.tile(i, len(j)), np.repeat(j, len(i))

        def again(which: Array, fraction: Array) -> Array:
            return self.read(rows[which], columns[which], size * fraction)

        return slopes(again, start[rows], np.concatenate(first).ravel()).reshape(len(j), -1).T
