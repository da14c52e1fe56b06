"""Values: far from the origin g is linear in each cell, and neighbouring cells differ by ±v_h."""

from itertools import pairwise

import numpy as np

from headwise.arrays import Array, dots, norm, rms, unit
from headwise.errors import Setback
from headwise.learners.isolation.cones import deepest, room
from headwise.learners.isolation.jumps import VISIBLE, Jumps
from headwise.learners.isolation.pairs import Pairs
from headwise.learners.scores.low_rank import truncated
from headwise.models.matrix import Matrix

TRIALS = 24  # random directions on which the heads found must explain g


def find_values(g: Pairs, jumps: Jumps, keys: Array, rng: np.random.Generator) -> list[Matrix]:
    """Each key's v, and then that of a head that attends uniformly, if there is one."""
    normals = unit(keys)
    # The order of the jumps is surer than the rough keys, which need only say which way is on.
    rising = dots(normals, jumps.at(jumps.angles + np.pi / 2)) > 0
    on = np.tri(len(keys) + 1, len(keys), -1, bool) == rising
    centres = [_centre(normals, side) for side in on] if len(keys) else [jumps.plane[0]]
    # Values stay in the coordinates of g.basis until they are factored, which saves turning them.
    gradients = [_gradient(g, jumps.radius, u, normals) for u in centres]
    sides = zip(pairwise(gradients), rising, strict=True)
    values = [after - before if up else before - after for (before, after), up in sides]
    rest = gradients[0] - sum(value for value, up in zip(values, rising, strict=True) if not up)

    # Directions near a boundary are left out, since the keys are rough.
    z, turned = rng.standard_normal((20 * TRIALS, len(g.q))), g.basis @ normals.T
    z = jumps.radius * z[np.argsort(-np.abs(z @ turned).min(axis=1, initial=np.inf))[:TRIALS]]
    u = z @ g.basis
    answers = g(u)
    size = jumps.radius * max(norm(gradients[0]), norm(gradients[-1]), *map(norm, values))
    visible = VISIBLE * float(g.findings.expected_noise(np.array(size)))
    predicted = z @ rest + sum((z * (z @ turned[:, [h]] > 0)) @ v for h, v in enumerate(values))
    if (unexplained := rms(answers - predicted)) > visible * max(map(norm, centres)):
        raise Setback("the heads found do not explain the answers on large tokens")

    # Only a head with no scores still minds how many copies of q there are.
    uniform = rms(g(u[:4], copies=2) - answers[:4]) > visible
    # For standard normal u, what is unexplained is about the norm of the values' error.
    noise = 3 * unexplained / jumps.radius / np.sqrt(rest.size)
    found = [truncated(value, noise, margin=1) for value in values]
    found += [truncated(2 * rest, 2 * noise, margin=1)] if uniform else []
    return [matrix.T.times(g.basis).T for matrix in found]


def _centre(normals: Array, on: Array) -> Array:
    centre = deepest(normals * np.where(on, 1, -1)[:, None])
    if centre is None:
        raise Setback("the jumps in the answers cannot be told apart")
    return centre


def _gradient(g: Pairs, radius: float, u: Array, normals: Array) -> Array:
    sizes = radius * room(u, normals, g.basis, 1 / 2)[:, None]
    points = sizes * g.basis
    points += radius * u
    answers = g(points)
    answers -= g(radius * u)
    answers /= sizes
    return answers
