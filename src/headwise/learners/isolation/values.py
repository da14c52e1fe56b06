"""Values: far from the origin g is linear in each cell, and neighbouring cells differ by ±v_h."""

import numpy as np

from headwise.arrays import Array, norm, rms, unit
from headwise.errors import Setback
from headwise.learners.isolation.cones import deepest, room
from headwise.learners.isolation.jumps import VISIBLE, Jumps
from headwise.learners.isolation.pairs import Pairs

TRIALS = 24  # random directions on which the heads found must explain g


def find_values(
    g: Pairs, jumps: Jumps, keys: Array, rng: np.random.Generator
) -> tuple[Array, Array | None]:
    """Each head's v, (H, d, k), and the v of a head that attends uniformly, if there is one."""
    normals = unit(keys)
    cells = jumps.between()
    on = cells @ normals.T > 0
    if not np.array_equal(on[1:] != on[:-1], np.eye(len(keys), dtype=bool)):
        raise Setback("the keys disagree with the jumps they were read at")

    centres = [_centre(normals, side, cell) for side, cell in zip(on, cells, strict=True)]
    gradients = np.array([_gradient(g, jumps.radius, u, normals) for u in centres])
    values = np.diff(gradients, axis=0) * np.where(on[0], -1, 1)[:, None, None]
    rest = gradients[0] - values[on[0]].sum(axis=0)

    # Directions near a boundary are left out, since the keys are rough.
    u = rng.standard_normal((20 * TRIALS, len(g.q)))
    u = jumps.radius * u[np.argsort(-np.abs(u @ normals.T).min(axis=1, initial=np.inf))[:TRIALS]]
    answers = g(u)
    size = jumps.radius * max(map(norm, gradients))
    visible = VISIBLE * float(g.findings.expected(np.array(size)))
    predicted = u @ rest + np.einsum("bh,hbk->bk", u @ normals.T > 0, u @ values)
    if rms(answers - predicted) > visible * max(map(norm, centres)):
        raise Setback("the heads found do not explain the answers on large tokens")

    # Only a head with no scores still minds how many copies of q there are.
    uniform = rms(g(u[:4], copies=2) - answers[:4]) > visible
    return values, 2 * rest if uniform else None


def _centre(normals: Array, on: Array, inside: Array) -> Array:
    centre = deepest(normals * np.where(on, 1, -1)[:, None]) if len(normals) else inside
    if centre is None:
        raise Setback("some heads are too alike to be told apart")
    return centre


def _gradient(g: Pairs, radius: float, u: Array, normals: Array) -> Array:
    sizes = radius * room(u, normals, g.basis, 1 / 2)[:, None]
    answers = g(radius * u + np.vstack([sizes * g.basis, 0 * u]))
    return np.asarray(g.basis.T @ ((answers[:-1] - answers[-1]) / sizes))
