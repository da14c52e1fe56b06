"""Scores: at its anchor, each answer is one linear measurement of a head's W."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr
from scipy.special import expit

from headwise.arrays import Array, lengths, norm, rms, unit
from headwise.errors import Setback
from headwise.learners.isolation.anchors import LEAN, anchor_rows
from headwise.learners.isolation.grid import Grid
from headwise.learners.isolation.pairs import ROUNDS, Pairs, score, share, slopes
from headwise.learners.scores.low_rank import SPARE, read_low_rank
from headwise.models.head import Head
from headwise.models.matrix import Matrix

PILOT = 8  # pairs of a row and a step that set the steps' length and show the noise
STEP_SPREAD = 0.8  # the RMS change of score that steps aim for
FIRST = 10  # columns read at once; a matrix this narrow is read whole
SMALL = 12  # up to this dimension, the polish mends what extra readings would


@dataclass(frozen=True)
class Steps:
    """How far the last token moves."""

    longest: float  # any farther, and other heads may leave saturation
    size: float  # the step taken
    noise: float  # in a score read with it


def read_anchored_scores(
    g: Pairs,
    heads: list[Head],
    on_rank: Callable[[int], None],
    later: int,
    rng: np.random.Generator,
) -> None:
    """Give each head its W. They come with a rough key at g.q in the place of the bias.

    `later` is how many queries will follow these, for the progress display.
    """
    # Weakest first: a weak head is costly to saturate, but once known it can be subtracted.
    order = [h for h in np.argsort([head.strength for head in heads]) if heads[h].strength]
    start = g.access.ledger.queries
    for done, h in enumerate(order, 1):
        others = heads[:h] + heads[h + 1 :]
        heads[h] = _measure(g, heads[h].bias, heads[h].v.dense(), others, on_rank, rng)
        g.access.ledger.expect(
            (g.access.ledger.queries - start) * (len(order) - done) // done + later
        )


def _measure(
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
    rows, targets = anchor_rows(key, value, keys, _margin(g), rng)
    rows, start = _centre(g, rows, targets, key, value, others)
    grid = Grid(g, rows, value, others)
    steps = _pilot(grid, start, keys, rng)

    *left, right = _read_scores(grid, start, steps, on_rank).factors
    if left:
        left = [np.linalg.solve(rows, left[0])]
    else:
        right = np.linalg.solve(rows, right)
    W = Matrix(*left, (right[:, 1:] - right[:, :1]) @ g.basis / steps.size)
    key = Matrix(*left, right[:, :1]).dense()[:, 0]
    if d > SMALL:
        W = _reread_along_key(g, W, key, rows[0], value, others, steps)
    return Head(W, key - W.T.after(g.q), Matrix(value))


def _read_scores(grid: Grid, start: Array, steps: Steps, on_rank: Callable[[int], None]) -> Matrix:
    """Column 0 holds u_i·k(q), and column 1 + j holds u_i·k(q + size·b_j)."""

    def entries(i: Array, columns: Array) -> Array:
        return np.asarray(start[i, None] + grid.moves(i, columns - 1, steps.size, start))[None]

    def more_columns(have: int, rank: int) -> int:
        on_rank(rank)
        return max(SPARE + rank - have, 0) if rank < have else max(SPARE, have // 8)

    def choose_rows(spans: list[Array], _: int) -> Array:
        # Rows 0 and 1 differ little, and their difference matters, so both are always read.
        rows = dict.fromkeys([0, 1, *qr(spans[0].T, mode="r", pivoting=True)[1]])
        return np.array([*rows])[: spans[0].shape[1] + SPARE]

    d, noise = len(start), np.array([steps.noise])
    known = np.dstack(
        [start[None, :, None], entries(np.arange(d), np.arange(1, min(FIRST, d + 1)))]
    )
    return read_low_rank(entries, known, d + 1, noise, more_columns, choose_rows)[0]


def _margin(g: Pairs) -> float:
    """Other heads' scores at an anchor. Rows use a third of it, and steps some more."""
    return 1.5 * g.saturation + 15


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


def _pilot(grid: Grid, start: Array, keys: Array, rng: np.random.Generator) -> Steps:
    # A step as long as q moves another head's score by about |u||k|/√d, or at low rank by the
    # whole score.
    margin = np.abs(unit(keys) @ unit(grid.rows[0])).min(initial=1)
    longest = norm(grid.g.q) * min(1 / 4, margin * np.sqrt(len(start)) / 16)
    i, j = (np.resize(rng.permutation(len(start)), PILOT) for _ in "ij")
    moved = slopes(lambda which, part: grid.read(i[which], j[which], longest * part), start[i])
    size = longest * STEP_SPREAD / max(rms(moved), STEP_SPREAD)
    # The score is linear in the step, so opposite steps cancel but for the noise.
    noise = rms(grid.read(i, j, size) + grid.read(i, j, -size) - 2 * start[i]) / np.sqrt(3)
    return Steps(longest, size, max(noise, grid.g.findings.precision))


def _reread_along_key(
    g: Pairs,
    W: Matrix,
    key: Array,
    anchor: Array,
    value: Array,
    others: Sequence[Head],
    steps: Steps,
) -> Matrix:
    """Read W's row along the key again, since the anchor could lean only a little that way.

    Now that W is known, it can lean far, with the last token moved to cancel the score.
    """
    along = key / (key @ key)
    lean = min(_margin(g), steps.longest * norm(W.after(anchor)))
    if lean < 3 * LEAN:
        return W
    u = anchor + lean * along
    row = W.after(u)
    grid = Grid(replace(g, q=g.q - (u @ key) * row / (row @ row)), u[None], value, others)
    only = np.zeros(1, int)
    start = grid.read(only, only, 0.0)
    if abs(start[0]) > 1:
        return W
    measured = grid.moves(only, np.arange(len(u)), steps.size, start)[0]
    surprise = (measured - steps.size * g.basis @ row) / lean
    if rms(surprise) > 30 * steps.noise / LEAN:  # the first reading was better: a head leaks in
        return W
    *left, right = W.factors
    direction = np.linalg.lstsq(left[0], key)[0] if left else key
    return Matrix(*left, right + np.outer(direction, surprise @ g.basis / steps.size))
