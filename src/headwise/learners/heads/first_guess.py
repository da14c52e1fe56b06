"""A head's rough scores, from a table with a row for each step and a column for each last token.

An entry is key(u, distance) · query(q), plus a term that does not depend on u, so the table has low
rank. A head that attends nearby, or to itself, starves many entries, which then count for little.
"""

import numpy as np

from headwise.arrays import Array, lengths, svd
from headwise.learners.heads.factoring import Factor, factored, regressed, solved_rows
from headwise.learners.heads.readings import Scores
from headwise.learners.scores.planes import planes_of
from headwise.models.rotary import Rotary, as_planes, as_rows


def first_guess(left: Scores, top: Scores, rank: int, moved: int) -> Rotary:
    """`left` has the table's first columns, and `top` the first rows of the others.

    Under rotation, the last `moved` contexts repeat the first ones, one place further back.
    """
    (count, m, d), first = left.design.steps.shape, len(left.design.last)
    last = np.vstack([left.design.last, top.design.last])
    scores, trust = np.zeros((2, count, m, len(last)))
    for part, place in (left, np.s_[..., :first]), (top, np.s_[: len(top.scores), :, first:]):
        scores[place], trust[place] = part.scores, part.trust()
    table, weights = scores.reshape(count * m, -1), trust.reshape(count * m, -1)
    places = np.tile(np.eye(m), (count, 1))  # whose factors take up what does not depend on u
    keys = factored(table[:, :first], weights[:, :first], places, rank)
    queries = solved_rows(np.hstack([keys.rows, places]), table.T, weights.T)
    query = regressed(
        np.column_stack([last, np.ones(len(last))]), queries.rows[:, :-m], queries.trust
    )
    basis, angles = planes_of(_rotation(keys, places, moved) if moved else np.eye(rank))
    unturned = as_planes(keys.rows @ basis) * np.exp(
        1j * (places @ left.design.distances)[:, None] * angles
    )
    key = regressed(
        np.hstack([left.design.steps.reshape(-1, d), places]), as_rows(unturned), keys.trust
    )
    found = Rotary(np.pad(key[:-m], [(0, 1), (0, 0)]), np.linalg.pinv(basis) @ query.T, angles)
    return _with_key_bias(found, left) if moved else found


def _rotation(keys: Factor, places: Array, moved: int) -> Array:
    """From a step's key to its key one place further back. Directions of mere noise stay still."""
    count = moved * places.shape[1]
    first = np.flatnonzero(places[:count, -1] == 0)
    second = len(places) - count + first + 1
    trust = (keys.trust[first] ** -2 + keys.trust[second] ** -2) ** -0.5
    X, Y = (
        (x - places[first] @ regressed(places[first], x, trust)) * trust
        for x in (keys.rows[first], keys.rows[second] - keys.rows[first])
    )
    eye, noise = np.eye(X.shape[1]), np.mean((Y - X @ np.linalg.lstsq(X, Y)[0]) ** 2)
    return np.asarray(eye + np.linalg.lstsq(X.T @ X + noise * len(X) * eye, X.T @ Y)[0])


def _with_key_bias(rotary: Rotary, reading: Scores) -> Rotary:
    """It is linear in what the other weights leave of the scores."""
    steps, q, *_ = reading.design
    key, queries = rotary.key[:-1], as_planes(q @ rotary.query[:, :-1].T + rotary.query[:, -1])
    distances = np.append(0, reading.design.distances)[:, None, None]
    turned = as_rows(queries * np.exp(1j * distances * rotary.angles))
    own, trust = np.sum(turned * (q @ key), axis=2), reading.trust() ** 2
    known = np.einsum("cmr,mqr->cmq", steps @ key, turned[1:])
    missed = np.average(reading.scores - known, 0, trust) - reading.centre * own[1:] + own[0]
    weights, likely = np.sqrt(trust.sum(axis=0)), lengths(key.T.reshape(-1, 2 * len(key))).repeat(2)
    slopes = weights[..., None] * (turned[1:] - turned[0]) * likely
    left, sizes, right = svd(slopes.reshape(weights.size, -1))
    parts = left.T @ (target := (weights * missed).ravel())
    # Slow planes barely show theirs, which is then taken to be no larger than an ordinary key.
    bias = (parts * sizes / (sizes**2 + np.var(target - left @ parts) + 1e-300)) @ right * likely
    return Rotary(np.vstack([key, bias]), rotary.query, rotary.angles)
