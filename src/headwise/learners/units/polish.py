"""Least squares on fresh queries. Once each unit's side is known, T is linear in the normals."""

import numpy as np
from scipy.linalg import LinAlgError, cho_factor, cho_solve

from headwise.arrays import lengths, norm
from headwise.learners.units.walk import Kinks, sequences
from headwise.models.layer import Layer
from headwise.models.network import features
from headwise.oracle.gateway import Gateway

CHEAP, MAX_PARAMETERS = 1_000, 3_000  # between these, it is worth its queries only on noise
NOISY = 1e-11
EACH = 2  # queries for each parameter
STEPS = 4


def polished(
    kinks: Kinks, gateway: Gateway, layer: Layer, noise: float, rng: np.random.Generator
) -> Kinks:
    count = kinks.normals.size + kinks.linear.size
    if count > (MAX_PARAMETERS if noise > NOISY else CHEAP):
        return kinks
    gateway.expect(EACH * count + 100)
    X = sequences(gateway, layer, EACH * count + 100, rng)
    z, answers = features(layer, X), gateway.ask(X, extreme=True)[:, 0]
    rows, pattern = np.vstack([kinks.normals, kinks.linear]), None
    for _ in range(STEPS):
        sides = np.column_stack([np.sign(z @ rows[:-1].T) * kinks.signs / 2, np.ones(len(z))])
        if pattern is None or not np.array_equal(sides, pattern):
            design, pattern = (sides[:, :, None] * z[:, None]).reshape(len(z), -1), sides
            gram = design.T @ design
            try:  # the ridge leaves units that these queries cannot tell apart as they are
                factor = cho_factor(gram + np.diag(1e-9 * gram.diagonal()))
            except LinAlgError:
                return kinks
        step = cho_solve(factor, design.T @ (answers - design @ rows.ravel()))
        rows = rows + step.reshape(rows.shape)
    left = norm(answers - design @ rows.ravel()) / norm(lengths(z)) * np.sqrt(z.shape[1])
    return Kinks(rows[:-1], kinks.signs, rows[-1], min(kinks.error, 10 * left * np.sqrt(len(rows))))
