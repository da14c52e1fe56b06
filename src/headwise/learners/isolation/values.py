"""Values: far from the origin g is linear in each cell, and neighbouring cells differ by ±v_h."""

import numpy as np

from headwise.arrays import Array, dots, norm, rms, unit
from headwise.errors import Setback
from headwise.learners.isolation.cones import deepest, room
from headwise.learners.isolation.jumps import VISIBLE, Jumps
from headwise.learners.isolation.pairs import Pairs
from headwise.learners.isolation.skeleton import SPARE
from headwise.models.layer import Matrix

TRIALS = 24  # random directions on which the heads found must explain g


def find_values(
    g: Pairs, jumps: Jumps, keys: Array, rng: np.random.Generator
) -> tuple[list[Matrix], Matrix | None]:
    """Each head's v, and the v of a head that attends uniformly, if there is one."""
    normals = unit(keys)
    # The order of the jumps is surer than the rough keys, which need only say which way is on.
    rising = dots(normals, jumps.at(jumps.angles + np.pi / 2)) > 0
    on = np.tri(len(keys) + 1, len(keys), -1, bool) == rising
    centres = [_centre(normals, side) for side in on] if len(keys) else [jumps.plane[0]]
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
    if (unexplained := rms(answers - predicted)) > visible * max(map(norm, centres)):
        raise Setback("the heads found do not explain the answers on large tokens")

    # Only a head with no scores still minds how many copies of q there are.
    uniform = rms(g(u[:4], copies=2) - answers[:4]) > visible
    # For standard normal u, what is unexplained is about the norm of the values' error.
    noise = 3 * unexplained / jumps.radius
    found = [_factored(value, noise, g.basis) for value in values]
    return found, _factored(2 * rest, 2 * noise, g.basis) if uniform else None


def _factored(value: Array, noise: float, basis: Array) -> Matrix:
    """The value map as two factors, if a low rank leaves out no more than the noise."""
    d, width = len(value), min(value.shape)
    for size in (16 << doubling for doubling in range((width // 32).bit_length())):
        rows = basis[:size] @ value
        span, core = np.linalg.qr(rows.T)
        turn, sizes, _ = np.linalg.svd(core)
        tails = np.sqrt(np.cumsum(sizes[::-1] ** 2) * d / size)[::-1]
        rank = max(1, int(np.sum(tails > noise / 2)))
        if 1.25 * rank + SPARE <= size:
            span = span @ turn[:, :rank]
            # Fitted once more, to all the rows, the span is as good as the noise allows.
            span = np.linalg.qr(value.T @ np.linalg.qr(value @ span)[0])[0]
            if norm(value - (left := value @ span) @ span.T) <= noise:
                return Matrix(left, span.T)
    return Matrix(value)


def _centre(normals: Array, on: Array) -> Array:
    centre = deepest(normals * np.where(on, 1, -1)[:, None])
    if centre is None:
        raise Setback("some heads are too alike to be told apart")
    return centre


def _gradient(g: Pairs, radius: float, u: Array, normals: Array) -> Array:
    sizes = radius * room(u, normals, g.basis, 1 / 2)[:, None]
    answers = g(radius * u + np.vstack([sizes * g.basis, 0 * u]))
    return np.asarray(g.basis.T @ ((answers[:-1] - answers[-1]) / sizes))
