"""The first-order stability constant of one run of Algorithm 1."""

import numpy as np

from headwise.arrays import Array, floats
from headwise.learners.interpolation.proofs import inverse_jacobian
from headwise.learners.interpolation.reading import Reading
from headwise.learners.interpolation.schedule import Schedule
from headwise.precision import entries, matrix, middle


def stability_constant(schedule: Schedule, reading: Reading) -> float:
    """The most that any parameter moves when every answer may move by one: max Σ |∂θ/∂answer|.

    Use it inside `working`. Bridges only label heads, so their answers move nothing.
    """
    H, d = reading.v.shape
    values = entries(matrix(schedule.U) * matrix(reading.v.T))
    # By pair (i, j): how each score and value responds to each sample, and to the one-token
    # answer that is subtracted from them all.
    own, alone = np.empty((d, d, 2 * H, 2 * H)), np.empty((d, d, 2 * H))
    total = np.empty((d, 2 * H + 1))  # the same for Σ_h c_h in column 0, whose terms cancel
    for i, j in np.ndindex(d, d):
        centre = middle(np.concatenate([reading.scores[:, i, j], values[i]]))
        inverse = entries(inverse_jacobian(centre))
        both = np.column_stack([inverse, -inverse.sum(axis=1)])
        own[i, j], alone[i, j] = floats(inverse), floats(both[:, -1])
        if j == 0:
            total[i] = floats(both[H:].sum(axis=0))

    left, right = np.linalg.inv(schedule.U), np.linalg.inv(schedule.Q)
    v = np.abs(left) @ np.abs(own[:, 0, H:]).sum(axis=2) + np.abs(left @ alone[:, 0, H:])
    scoring = (
        _scoring(schedule, left, right, own[:, :, h], left @ alone[:, :, h], total)
        for h in range(H)
    )
    return max(float(v.max()), *scoring)


def _scoring(
    schedule: Schedule, left: Array, right: Array, own: Array, alone: Array, total: Array
) -> float:
    """For W = left · S · rightᵀ. `alone[a, j]` is how (left · S)[a, j] follows f([q_j])."""
    later = np.abs(left) @ np.abs(own[:, 1:]).sum(axis=2) @ np.abs(right[:, 1:]).T
    # (a, b, i, m): by each answer of column 0; (a, b): by the first one-token answer.
    first = np.einsum("ai,b,im->abim", left, right[:, 0], own[:, 0])
    start = np.outer(alone[:, 0], right[:, 0])
    if schedule.direct:
        later += np.abs(alone[:, 1:]) @ np.abs(right[:, 1:]).T
    else:  # f([q_j]) = q_j·Σv is derived from column 0
        derived = (alone[:, None, 1:] * right[:, 1:]) @ (schedule.Q[1:] @ left)
        first += derived[..., None] * total[:, :-1]
        start += derived @ total[:, -1]
    return float((later + np.abs(first).sum(axis=(2, 3)) + np.abs(start)).max())
