"""Reading a `Mixer`'s scores where large query biases would saturate long rows."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, norm, svd
from headwise.errors import Setback
from headwise.learners.scores.mixtures import (
    HARD,
    MIXED_SPREAD,
    PILOT,
    ROUNDS,
    Mixer,
    find_mixer,
    largest_rms,
)
from headwise.models.head import Head
from headwise.models.matrix import Matrix

OPPOSED = 16  # steps that also go the other way, whose mean is a quiet reading at q
LADDER = 5  # each reading along the biases is good enough to aim one this much longer


def read_biases(mixer: Mixer, chosen: Array, size: float) -> Array:
    count, _, d = mixer.rows.shape
    start = mixer.scores(np.arange(count), np.zeros((1, d)), size)[:, 0, chosen]
    scores = start.transpose(1, 0, 2).reshape(len(chosen), -1)[:, :d]
    return np.asarray(scores @ mixer.dual.T / size)


def fitting(mixer: Mixer, chosen: Array, size: float) -> tuple[float, Array]:
    """The length of u, cut from `size` to what the biases allow, and the pilot's scores there."""
    groups = np.arange(min(PILOT, len(mixer.rows)))
    for _ in range(ROUNDS):
        start = mixer.scores(groups, np.zeros((1, len(mixer.dual))), size)
        if (spread := largest_rms(start[:, 0, chosen].swapaxes(0, 1))) < 1.3 * MIXED_SPREAD:
            return size, start
        size *= MIXED_SPREAD / spread
    raise Setback("the attention weights are not a softmax of linear scores")


def clear_of_biases(
    mixer: Mixer, chosen: Array, size: float, wanted: float, most: int
) -> Mixer | None:
    """A mixer whose rows are short along the biases alone, so that they can be `wanted` long."""
    basis, d = mixer.g.basis, len(mixer.dual)
    _, sizes, axes = svd(read_biases(mixer, chosen, size) * wanted / (np.sqrt(d) * MIXED_SPREAD))
    stretch = np.hypot(1, sizes)
    rows = basis + (basis @ axes.T * (1 / stretch - 1)) @ axes
    dual = basis.T + (axes.T * (stretch - 1)) @ (axes @ basis.T)
    return find_mixer(mixer.g, mixer.values, rows, dual, most)


def read_along_biases(
    mixer: Mixer, chosen: Array, heads: list[Head], size: float, longest: float
) -> list[Head]:
    """Read W again along the biases, where such rows were short, with rows from `size` up.

    Now that W is roughly known, the last token can be moved to cancel a long row's scores.
    """
    g, axes = mixer.g, svd(np.array([head.bias for head in heads]))[2]
    if not (along := find_mixer(g, mixer.values, axes, axes.T, most=1)):
        return heads
    while size < longest:
        slopes = [_slopes(along, row, chosen, heads, size) for row in range(len(axes))]
        if not all(len(x) for x in slopes):
            break
        heads = [
            _corrected(head, axes, measured)
            for head, measured in zip(heads, np.stack(slopes, axis=1), strict=True)
        ]
        size *= LADDER
    return heads


def _slopes(mixer: Mixer, row: int, chosen: Array, heads: list[Head], size: float) -> Array:
    """uᵀW for one row u and each head; empty if a head stays saturated."""
    u, basis = size * mixer.rows[row, 0] / np.sqrt(2), mixer.g.basis

    def scores(last: Array) -> Array:
        return np.asarray(mixer.scores(np.array([row]), last, size)[0, :, :, 0][:, chosen])

    known = np.array([head.W.after(u) for head in heads])
    q, off = np.zeros(len(u)), np.array([u @ head.bias for head in heads])
    for _ in range(ROUNDS):
        q = q - np.linalg.lstsq(known, off)[0]
        if np.abs(off := scores(q[None])[0].clip(-HARD, HARD)).max() < MIXED_SPREAD:
            break
    step = MIXED_SPREAD * np.sqrt(len(q)) / max(map(norm, known))
    moved = scores(q + step * np.vstack([basis, -basis[:OPPOSED]]))
    if np.abs(moved).max() > HARD:
        return np.empty(0)
    forth, back = np.split(moved, [len(q)])
    start = (forth[:OPPOSED] + back).mean(axis=0) / 2
    return np.asarray((forth - start).T @ basis / (size * step))


def _corrected(head: Head, axes: Array, measured: Array) -> Head:
    """The nearest head of the same rank to one with `axes @ W` as measured."""
    change = measured - head.W.after(axes)
    if len(head.W.factors) == 1:
        return replace(head, W=Matrix(head.W.dense() + axes.T @ change))
    span, inner = np.linalg.qr(np.hstack([head.W.factors[0], axes.T]))
    both = inner @ np.vstack([head.W.factors[1], change])
    turn = svd(both)[0][:, : head.W.width]
    return replace(head, W=Matrix(span @ turn, turn.T @ both))
