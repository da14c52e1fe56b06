"""Least squares on fresh queries. Once each unit's side is known, T is linear in the normals."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from headwise.arrays import dots, norm
from headwise.learners.units.walk import Kinks, Noise, sequences
from headwise.models.layer import Layer
from headwise.models.network import features
from headwise.oracle.access import Access

FEW, MANY = 800, 3_000  # parameters polished, without noise and with it
EACH = 1.5  # queries for each
STEPS = 4


def polished(
    kinks: Kinks, access: Access, layer: Layer, noise: Noise, rng: np.random.Generator
) -> Kinks:
    """With the least certain units measured again, as many as are worth their queries."""
    width = len(kinks.linear)
    worst = np.argsort(-kinks.errors)[: (FEW if noise.quiet else MANY) // width]
    if not len(worst):
        return kinks
    access.ledger.expect(count := int(EACH * width * (len(worst) + 1)) + 100)
    X = sequences(access, layer, count, rng)
    z, answers = features(layer, X), access.ask(X, extreme=True)[:, 0]
    rows, free, pattern = np.vstack([kinks.normals, kinks.linear]), np.append(worst, -1), None
    for _ in range(STEPS):
        sides = np.column_stack([np.sign(z @ rows[:-1].T) * kinks.signs / 2, np.ones(len(z))])
        if pattern is None or not np.array_equal(sides, pattern):
            design, pattern = (sides[:, free, None] * z[:, None]).reshape(len(z), -1), sides
            gram = design.T @ design
            # The ridge leaves units that these queries cannot tell apart as they are.
            factor = cho_factor(gram + 1e-7 * gram.diagonal().mean() * np.eye(len(gram)))
        residual = answers - dots(sides, z @ rows.T)
        rows[free] += cho_solve(factor, design.T @ residual).reshape(-1, width)
    errors = kinks.errors.copy()
    errors[worst] = errors[worst].clip(max=30 * norm(residual) / norm(z) * width)
    return Kinks(rows[:-1], kinks.signs, rows[-1], errors)
