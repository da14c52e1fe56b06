"""Every head's W and bias at once, from the scores that a `Mixer` reads."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, norm
from headwise.errors import Setback
from headwise.learners.isolation.biases import (
    clear_of_biases,
    fitting,
    read_along_biases,
    read_biases,
)
from headwise.learners.isolation.mixtures import HARD, PILOT, SPREAD, Mixer, largest_rms
from headwise.learners.scores.low_rank import read_low_rank
from headwise.models.layer import Head, Matrix

RANGE = 30  # heads within this factor of it share its queries
BLOCK = 16  # columns asked at once
SPARE = 1.4  # rows and columns read for each unit of rank: with few to spare, noise is amplified
LOPSIDED = 2  # a last token this much longer than u drowns the scores in its own rounding
FAINT = 30  # the entries of a last token, when W is so small that they must be long
QUIET = 1e-6  # the error in a weight that absolute noise may cause


def read_mixed_scores(mixer: Mixer, heads: list[Head], on_rank: Callable[[int], None]) -> None:
    """Give each head its W. They come with a rough key at g.q in the place of the bias.

    A head far weaker than another barely moves on its queries, so heads go in classes by size.
    """
    strengths = np.array([head.strength for head in heads])
    left = np.flatnonzero(strengths)
    while len(left):
        chosen = left[strengths[left] * RANGE >= strengths[left].max()]
        left = np.setdiff1d(left, chosen)
        for h, head in zip(
            chosen, _class(mixer, chosen, strengths[chosen].max(), on_rank), strict=True
        ):
            heads[h] = head


def _class(
    mixer: Mixer, chosen: Array, strength: float, on_rank: Callable[[int], None]
) -> list[Head]:
    (d, k), values = mixer.g.linear.shape, [mixer.values[h] for h in chosen]
    # Against noise that does not grow with the tokens, u must be long, and so q short.
    findings = mixer.g.findings
    floor = findings.floor if findings.noise > 30 * findings.precision else 0
    least = floor * np.sqrt(d / k) / (QUIET * min(v.norm for v in values))
    size, step = _scales(mixer, chosen, strength, least)
    allowed, wanted = size, max(LOPSIDED * np.sqrt(size * step) * (step > LOPSIDED * size), least)
    for _ in range(3):  # longer rows show the biases better, which allows longer ones still
        goal = min(wanted, 10 * size)
        if goal < 2 * size or not (cleared := clear_of_biases(mixer, chosen, size, goal)):
            break
        mixer, (size, step) = cleared, _scales(cleared, chosen, strength, goal)

    Ws, biases = zip(*_read(mixer, chosen, size, step, on_rank), strict=True)
    if step > FAINT * np.sqrt(d):  # a bias of W's size was all but lost, so it is read alone
        biases = tuple(
            read_biases(mixer, chosen, fitting(mixer, chosen, size * step / np.sqrt(d))[0])
        )
    heads = list(map(Head, Ws, biases, values))
    if min(least, size) > 2 * allowed:
        return read_along_biases(mixer, chosen, heads, 2 * allowed, min(least, size))
    return heads


def _scales(mixer: Mixer, heads: Array, strength: float, least: float) -> tuple[float, float]:
    """The length of u, as large as the biases allow, and that of q, which suits the W's."""
    g, d = mixer.g, len(mixer.dual)
    # Tokens of equal size would do, but a long u lifts the answers above an offset's rounding.
    size, start = fitting(mixer, heads, max(16 * np.sqrt(d * norm(g.q) / strength), least))
    groups = np.arange(len(start))
    step = SPREAD * np.sqrt(d) * norm(g.q) / (size * strength)
    spread = largest_rms(mixer.moves(groups, step * g.basis[:PILOT], size, start, heads))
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

    def read(rows: Array, steps: Array) -> Array:
        """The first rows' scores. Not their moves, which all carry the noise in `start`."""
        moves = mixer.moves(groups[: -(-len(rows) // m)], steps, size, start, heads)
        return np.asarray(origin[:, rows] + moves[:, rows])

    def more_columns(have: int, rank: int) -> int:
        on_rank(rank)
        if (asked := have - 1) == d or max(SPARE * rank, rank + 8) <= asked:
            return 0
        g.access.ledger.expect(count * (asked + 2 * BLOCK))
        return BLOCK * max(1, asked // 32) if 2 * asked < d else d

    def choose_rows(_: list[Array], have: int) -> Array:
        g.access.ledger.expect((few := -(-(have - 1) // m)) * (d + 1 - have))
        return np.arange(min(few * m, d))

    known = np.dstack([origin[:, :d], read(np.arange(d), steps[:BLOCK])])
    # Scores are linear in the step, so opposite steps cancel but for the noise.
    back = read(np.arange(d), -steps[:2])
    defect = back + known[:, :, 1 : 1 + back.shape[2]] - 2 * known[:, :, :1]
    noise = np.sqrt(np.mean(defect**2, axis=(1, 2)) / 4)
    found = read_low_rank(
        lambda rows, columns: read(rows, steps[columns - 1]),
        known,
        d + 1,
        noise,
        more_columns,
        choose_rows,
    )
    return [_unscale(scores, mixer, size, step) for scores in found]


def _unscale(scores: Matrix, mixer: Mixer, size: float, step: float) -> tuple[Matrix, Array]:
    """W and the bias, from size · u_i·k(q) at q = 0 and then at each q = step · b_j."""
    first, *rest = scores.factors
    *left, right = mixer.dual @ first / size, *rest
    W = Matrix(*left, (right[:, 1:] - right[:, :1]) @ mixer.g.basis / step)
    return W, Matrix(*left, right[:, :1]).dense()[:, 0]
