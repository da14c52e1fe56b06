"""Every head's W and bias at once, from the scores that a `Mixer` reads."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, norm, svd
from headwise.errors import Setback
from headwise.learners.isolation.mixtures import HARD, Mixer
from headwise.learners.isolation.pairs import ROUNDS
from headwise.models.layer import Head, Matrix

SPREAD = 0.6  # the RMS score of the strongest head in a class
RANGE = 30  # heads within this factor of it share its queries
BLOCK = 16  # columns asked at once
SPARE = 1.4  # rows and columns read for each unit of rank: with few to spare, noise is amplified
PILOT = 4  # groups, and steps


def sketch_heads(mixer: Mixer, heads: list[Head], on_rank: Callable[[int], None]) -> None:
    """Give each head its W. They come with a rough key at g.q in the place of the bias.

    A head far weaker than another barely moves on its queries, so heads go in classes by size.
    """
    strengths = np.array([head.strength for head in heads])
    left = np.flatnonzero(strengths)
    while len(left):
        chosen = left[strengths[left] * RANGE >= strengths[left].max()]
        left = np.setdiff1d(left, chosen)
        size, step = _scales(mixer, chosen, strengths[chosen].max())
        for h, found in zip(chosen, _read(mixer, chosen, size, step, on_rank), strict=True):
            heads[h] = Head(*found, heads[h].v)


def _scales(mixer: Mixer, heads: Array, strength: float) -> tuple[float, float]:
    """The length of u, as large as the biases allow, and that of q, which suits the W's."""
    g, groups = mixer.g, np.arange(min(PILOT, len(mixer.rows)))
    d = len(g.q)
    # Tokens of equal size would do, but a long u lifts the answers above an offset's rounding.
    size = 16 * np.sqrt(d * norm(g.q) / strength)
    for _ in range(ROUNDS):
        start = mixer.scores(groups, np.zeros((1, d)), size)
        if (spread := _largest_rms(start[:, 0, heads].swapaxes(0, 1))) < 1.3 * SPREAD:
            break
        size *= SPREAD / spread
    else:
        raise Setback("the attention weights are not a softmax of linear scores")
    step = SPREAD * np.sqrt(d) * norm(g.q) / (size * strength)
    spread = _largest_rms(mixer.moves(groups, step * g.basis[:PILOT], size, start, heads))
    # The last token's own score, which is only rounding here, must stay moderate too.
    return size, min(step * SPREAD / max(spread, 1e-9), 30 * size)


def _read(
    mixer: Mixer, heads: Array, size: float, step: float, on_rank: Callable[[int], None]
) -> list[tuple[Matrix, Array]]:
    g, (count, m, d) = mixer.g, mixer.rows.shape
    groups, steps = np.arange(count), step * g.basis
    start = mixer.scores(groups, np.zeros((1, d)), size)
    if np.abs(start[:, :, heads]).max() > 2 * HARD:
        raise Setback("a query bias saturates the tokens chosen")
    origin = start[:, 0, heads].transpose(1, 0, 2).reshape(len(heads), -1, 1)

    def entries(groups: Array, steps: Array) -> Array:
        """Scores and not moves, so that the noise in `start` is not in every column."""
        rows = min(len(groups) * m, d)
        return np.asarray(
            origin[:, :rows] + mixer.moves(groups, steps, size, start, heads)[:, :rows]
        )

    known = np.concatenate([origin[:, :d], entries(groups, steps[:BLOCK])], axis=2)
    # Scores are linear in the step, so opposite steps cancel but for the noise.
    back = entries(groups, -steps[:2])
    defect = back + known[:, :, 1 : 1 + back.shape[2]] - 2 * known[:, :, :1]
    noise = np.sqrt(np.mean(defect**2, axis=(1, 2)) / 4)[:, None]
    while True:
        have = known.shape[2] - 1
        sizes = np.linalg.svd(known, compute_uv=False)
        ranks = np.maximum(1, np.sum(sizes > 3 * noise * (np.sqrt(d) + np.sqrt(have)), axis=1))
        on_rank(int(ranks.max()))
        if have == d or max(SPARE * ranks.max(), ranks.max() + 8) <= have:
            break
        g.gateway.expect(count * (have + 2 * BLOCK))
        more = BLOCK * max(1, have // 32) if 2 * have < d else d
        known = np.concatenate([known, entries(groups, steps[have : have + more])], axis=2)

    if have == d:
        return [_unscale(Matrix(scores), g.basis, size, step) for scores in known]
    few = groups[: -(-have // m)]
    g.gateway.expect(len(few) * (d - have))
    found = []
    for columns, rows, rank in zip(known, entries(few, steps[have:]), ranks, strict=True):
        span = svd(columns)[0][:, :rank]
        inner = np.hstack([span.T @ columns, np.linalg.lstsq(span[: len(rows)], rows)[0]])
        found.append(_unscale(Matrix(span, inner), g.basis, size, step))
    return found


def _unscale(scores: Matrix, basis: Array, size: float, step: float) -> tuple[Matrix, Array]:
    """W and the bias, from size · b_i·k(q) at q = 0 and then at each q = step · b_j."""
    first, *rest = scores.factors
    *left, right = basis.T @ first / size, *rest
    W = Matrix(*left, (right[:, 1:] - right[:, :1]) @ basis / step)
    return W, Matrix(*left, right[:, :1]).dense()[:, 0]


def _largest_rms(by_head: Array) -> float:
    return float(np.sqrt(np.mean(by_head**2, axis=(1, 2)).max()))
