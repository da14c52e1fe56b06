"""Values: steps orthogonal to the keys leave the weights alone, so answers are linear in them."""

from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from headwise.arrays import Array, norm, svd
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.effort import budget, goal
from headwise.learners.scores.low_rank import rank_above_noise, truncated
from headwise.learners.separation.keys import FEWEST, TOGETHER
from headwise.learners.separation.patterns import (
    OPPOSED,
    SHARE,
    Patterns,
    directions,
    distinct_lengths,
)
from headwise.learners.separation.slices import Keys
from headwise.models.matrix import Matrix

STEP = 3  # the score that a random step as long as a pattern with its step gives a typical head
LONGEST = 30  # times the soft length, for heads that are nearly uniform or nearly equal
MARGIN = 2  # a singular value is kept if it is this many times the noise's largest
BLOCK = 48  # directions read at once, until they show the ranks
FILL = 3  # heads share a pattern until their ranks fill one part in so many of the outputs
WORST = 10  # the most that sharing may amplify the noise


def find_values(g: Differences, found_keys: Keys, soft: float) -> list[Matrix]:
    """Each key's v. `soft` is the length of a random step at which the first heads turn."""
    keys, shifts = found_keys
    H, d = keys.shape
    if d <= H:
        raise Setback("the keys found leave no direction free in which to read the values")
    inside, outside = np.split(np.linalg.qr(np.vstack([keys, g.basis[H:]]).T)[0].T, [H])
    dual = directions(keys @ inside.T, g.findings.precision)[0] @ inside
    typical = min(np.sqrt(d) / np.median(distinct_lengths(keys, dual)), LONGEST * soft)
    longest = min(STEP * typical, np.sqrt(g.access.domain.radius**2 - g.q @ g.q))
    turn = Patterns(g, keys, shifts, dual, SHARE * longest)
    patterns = turn.most_distinct()

    some = outside[:OPPOSED]
    forth, back = np.split(turn.slopes_by_head(patterns, np.vstack([some, -some])), 2, axis=1)
    noise = np.sqrt(np.mean((forth + back) ** 2, axis=(1, 2)) / 2)
    # Errors in the values leak into every score, so they get a quarter of the goal.
    share = noise / (np.sqrt(np.mean(forth**2, axis=(1, 2))) + 1e-300) / (goal(g.findings) / 4)
    repeats = int(np.clip(share.max() ** 2 / 3, 1, max(1, budget(d) // 3 // (H * d))))
    turn, noise = replace(turn, g=g.averaged(repeats)), noise / np.sqrt(repeats)

    matrices = _read(turn, patterns, outside, noise, may_share=share.max() < 1 / WORST)
    found, faint = [], soft > g.reach
    for matrix, rest in zip(matrices, _along_keys(turn, inside, faint), strict=True):
        *left, right = matrix.factors
        if left:
            along = np.linalg.lstsq(right.T, rest.T)[0].T
            found.append(Matrix(outside.T @ left[0] + inside.T @ along, right))
        else:
            found.append(Matrix(outside.T @ right + inside.T @ rest))
    return found


def _read(
    turn: Patterns, patterns: Array, steps: Array, noise: Array, may_share: bool
) -> list[Matrix]:
    """The heads' values along the directions, with one head on at a time for as long as needed."""
    rows = np.empty((len(patterns), 0, turn.g.linear.shape[1]))
    while may_share and 3 * ((have := rows.shape[1]) + BLOCK) < 2 * len(steps):
        rows = np.hstack([rows, turn.slopes_by_head(patterns, steps[have : have + BLOCK])])
        ranks = rank_above_noise(rows, noise, MARGIN)
        if 1.4 * ranks.max() <= rows.shape[1]:
            fewest, rest = -(-FILL * ranks.sum() // rows.shape[2]), steps[rows.shape[1] :]
            for count in range(fewest, len(patterns), max(1, fewest // 2)):
                if found := _with_shared_patterns(turn, rows, ranks, rest, count):
                    return found
            break
    rows = np.hstack([rows, turn.slopes_by_head(patterns, steps[rows.shape[1] :])])
    return [truncated(matrix, level, MARGIN) for matrix, level in zip(rows, noise, strict=True)]


def _with_shared_patterns(
    turn: Patterns, rows: Array, ranks: Array, steps: Array, count: int
) -> list[Matrix]:
    """The first `rows` show each head's output space, so the heads can now share `count` patterns.

    The list is empty if those spaces overlap too much.
    """
    H = len(rows)
    patterns = turn.turning_on(np.arange(H) % count == np.arange(count)[:, None])
    weights, cuts = turn.weights(patterns).repeat(ranks, axis=1), np.cumsum(ranks)[:-1]
    together = weights.T @ weights
    spans = np.vstack([svd(x)[2][:rank] for x, rank in zip(rows, ranks, strict=True)])
    gram = together * (spans @ spans.T)
    if np.linalg.eigvalsh(gram)[0] < 1 / WORST**2:
        return []
    answers = turn.slopes(patterns, steps)

    def coefficients(spans: Array) -> tuple[list[Array], Array]:
        first = [
            x @ np.linalg.pinv(span) for x, span in zip(rows, np.split(spans, cuts), strict=True)
        ]
        along = np.einsum("pnr,pr->rn", answers @ spans.T, weights)
        return first, np.linalg.solve(together * (spans @ spans.T), along).T

    # So few rows gave rough spaces, which all the answers now improve.
    first, rest = coefficients(spans)
    gram = together * (rest.T @ rest) + block_diag(*(x.T @ x for x in first))
    along = np.vstack([x.T @ y for x, y in zip(first, rows, strict=True)])
    spans = np.linalg.solve(gram, along + np.einsum("prk,pr->rk", rest.T @ answers, weights))
    first, rest = coefficients(spans)
    parts = zip(first, np.hsplit(rest, cuts), np.split(spans, cuts), strict=True)
    return [Matrix(np.vstack([top, bottom]), span) for top, bottom, span in parts]


def _along_keys(turn: Patterns, inside: Array, faint: bool) -> Array:
    """The values along the rows `inside`, (H, H, k). Steps there move the weights, as known."""
    H, rng = len(inside), turn.g.rng
    count = 2 * H**2 + (FEWEST if faint else 20)
    # Long steps carry the values clear of the noise, and short ones part heads with like keys.
    sizes = np.where(np.arange(count) % 4, 1e9, 2)[:, None] * rng.uniform(0.2, 1.5, (count, H))
    steps = turn.scoring(rng.choice([-1, 1], (count, H)) * sizes)
    # Keys that are parallel, or zero, leave some of these directions out.
    left_out = directions(turn.keys @ inside.T, turn.g.findings.precision)[1] @ inside
    steps += turn.longest / H * rng.standard_normal((count, len(left_out))) @ left_out
    steps = turn.g.fitting(steps)
    weights = turn.weights(steps)
    design = (weights[:, :, None] * (steps @ inside.T)[:, None]).reshape(count, -1)
    if turn.g.shifted:
        design = np.hstack([design, norm(steps[0]) * np.column_stack([weights, np.ones(count)])])
    answers = turn.g(steps)
    if H > TOGETHER:  # the normal equations lose digits, but take a tenth of the time
        gram = design.T @ design
        gram[np.diag_indices_from(gram)] += 1e-13 * gram.diagonal().mean()
        return np.asarray(np.linalg.solve(gram, design.T @ answers)[: H * H].reshape(H, H, -1))
    return np.asarray(np.linalg.lstsq(design, answers)[0][: H * H].reshape(H, H, -1))
