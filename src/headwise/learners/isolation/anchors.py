"""Anchors: tokens that leave one head undecided, carry its value, and saturate the others."""

import numpy as np

from headwise.arrays import Array, lengths, norm, unit
from headwise.errors import Setback
from headwise.learners.isolation.cones import deepest, room

PATTERNS = 8  # choices of which heads are on, tried beside "all off"
LEAN = 1.5  # the score of the one row that has a part along the key


def anchor_rows(
    key: Array, value: Array, others: Array, margin: float, rng: np.random.Generator
) -> tuple[Array, Array]:
    """A basis of d tokens u, and the score that each should have under `key`.

    Each has a score of about ±`margin` under any key of this length along `others`.
    """
    d, axis = len(key), unit(key)
    largest_value = unit(value @ (value.T @ value[:, lengths(value.T).argmax()]))
    normals = np.vstack([unit(others), largest_value])
    anchor = _anchor(normals - np.outer(normals @ axis, axis), axis, rng) * margin / norm(key)

    frame = np.linalg.qr(np.column_stack([key, anchor, rng.standard_normal((d, d - 2))]))[0]
    steps = frame.T[2:]
    rows = np.vstack(
        [0 * key, LEAN * axis / norm(key), room(anchor, normals, steps, 1 / 3)[:, None] * steps]
    )
    return anchor + rows, LEAN * np.eye(1, d, 1)[0]


def _anchor(normals: Array, axis: Array, rng: np.random.Generator) -> Array:
    """The shortest vector found that is at least 1 from zero along every normal."""
    trials = rng.standard_normal((256, len(axis)))
    sides = unit(trials - np.outer(trials @ axis, axis)) @ normals.T
    best = np.sign(sides[np.argsort(-np.abs(sides).min(axis=1))[:PATTERNS]])
    # A head that is off adds no rounding, so that pattern wins unless it is far longer.
    off = -np.ones((2, len(normals)))
    off[0, -1] = 1
    options = [
        (norm(u) * penalty, u)
        for patterns, penalty in ((off, 1), (best, 2))
        for pattern in patterns
        if (u := deepest(pattern[:, None] * normals)) is not None
    ]
    if not options:
        raise Setback("no token leaves one head undecided and the others decided")
    return min(options, key=lambda option: option[0])[1]
