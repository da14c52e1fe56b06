"""Scores: at its anchor, each answer is one linear measurement of a head's W."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import expit

from headwise.arrays import Array, lengths, norm, orthonormal, rms, unit
from headwise.errors import Setback
from headwise.learners.isolation.anchors import anchor_rows
from headwise.learners.isolation.pairs import ROUNDS, Pairs, score, share, slopes
from headwise.learners.isolation.skeleton import read_matrix
from headwise.models.layer import Head, Matrix

PILOT = 8  # pairs of a row and a step that set the steps' length and show the noise
SPREAD = 0.8  # the RMS change of score that steps aim for


def measure_head(
    g: Pairs,
    key: Array,
    value: Array,
    others: Sequence[Head],
    on_rank: Callable[[int], None],
    rng: np.random.Generator,
) -> Head:
    """The head with this rough key at g.q and this value.

    `others` are subtracted from the answers. Each must be known, or else have a key at least as
    long as this one, so that it can be saturated.
    """
    d = len(key)
    keys = np.array([head.keys(g.q) for head in others]).reshape(-1, d)
    keys = keys[lengths(keys) > 0]
    rows, targets = anchor_rows(key, value, keys, 1.5 * g.saturation + 15, rng)
    rows, start = _centre(g, rows, targets, key, value, others)

    # A step of the size of q moves a score by about |u||k|/√d. That must not unsaturate a head.
    margin = np.abs(unit(keys) @ unit(rows[0])).min(initial=1)
    basis = orthonormal(d, d, rng)
    longest = norm(g.q) * min(1, margin * np.sqrt(d) / 16)
    size, noise = _pilot(_Grid(g, rows, longest * basis, value, others), start, rng)
    size *= longest
    grid = _Grid(g, rows, size * basis, value, others)

    def entries(which_rows: Array, columns: Array) -> Array:
        i, j = (index.ravel() for index in np.meshgrid(which_rows, columns - 1, indexing="ij"))
        moved = slopes(lambda which, fraction: grid.read(i[which], j[which], fraction), start[i])
        return np.reshape(start[i] + moved, (len(which_rows), len(columns)))

    # Column 0 holds u_i·k(q), and column 1 + j holds u_i·k(q + b_j).
    *left, right = read_matrix(entries, start, d + 1, noise, on_rank).factors
    W = (right[:, 1:] - right[:, :1]) @ basis / size
    bias = right[:, 0] - W @ g.q
    if not left:
        return Head(Matrix(np.linalg.solve(rows, W)), np.linalg.solve(rows, bias), Matrix(value))
    span = np.linalg.solve(rows, left[0])
    return Head(Matrix(span, W), span @ bias, Matrix(value))


class _Grid:
    """One head's score for any row u_i with the last token at q + b_j, or part of the way."""

    def __init__(
        self, g: Pairs, rows: Array, steps: Array, value: Array, others: Sequence[Head]
    ) -> None:
        self.g, self.rows, self.steps = g, rows, steps
        self.own = rows @ value
        self.alone = g.alone(g.q), steps @ g.linear
        # Per other head: its score at q, that score's change by each step, and its value.
        self.others = [
            (rows @ head.keys(g.q), head.W.after(rows) @ steps.T, head.v.after(rows))
            for head in others
        ]

    def read(self, i: Array, j: Array, fraction: Array) -> Array:
        size = max(self.g.gateway.batch_size(2), 256)
        parts = [slice(start, start + size) for start in range(0, len(i), size)]
        return np.concatenate([self._read(i[part], j[part], fraction[part]) for part in parts])

    def _read(self, i: Array, j: Array, fraction: Array) -> Array:
        X = np.empty((len(i), 2, len(self.g.q)))
        np.multiply(fraction[:, None], self.steps[j], out=X[:, 1])
        X[:, 1] += self.g.q
        np.add(X[:, 1], self.rows[i], out=X[:, 0])
        answers = self.g.gateway.ask(X, extreme=True)
        answers -= self.alone[0] + fraction[:, None] * self.alone[1][j]
        for start, change, values in self.others:
            answers -= expit(start[i] + fraction * change[i, j])[:, None] * values[i]
        return score(share(answers, self.own[i]))


def _centre(
    g: Pairs, rows: Array, targets: Array, key: Array, value: Array, others: Sequence[Head]
) -> tuple[Array, Array]:
    """Slide the rows along the rough key until they have about their target scores."""
    rows, scores, which = rows.copy(), np.empty(len(rows)), np.arange(len(rows))
    for _ in range(ROUNDS):
        u = rows[which]
        known = sum(expit(u @ head.keys(g.q))[:, None] * head.v.after(u) for head in others)
        scores[which] = score(share(g(u) - known, u @ value))
        which = which[np.abs(scores - targets)[which] > 0.25]
        if not len(which):
            return rows, scores
        rows[which] -= np.outer((scores - targets)[which], key / (key @ key))
    raise Setback("a head cannot be isolated from the others")


def _pilot(grid: _Grid, start: Array, rng: np.random.Generator) -> tuple[float, float]:
    """The fraction of the grid's steps to take, and the noise in a score read with them."""
    i, j = (rng.permutation(np.arange(max(PILOT, len(start))) % len(start))[:PILOT] for _ in "ij")
    moved = slopes(lambda which, fraction: grid.read(i[which], j[which], fraction), start[i])
    size = SPREAD / max(rms(moved), SPREAD)
    # The score is linear in the step, so a second reading differs only by noise.
    both = [grid.read(i, j, np.full(PILOT, sign * size)) for sign in (1, -1)]
    noise = rms(both[0] + both[1] - 2 * start[i]) / np.sqrt(3)
    return size, max(noise, grid.g.findings.precision)
