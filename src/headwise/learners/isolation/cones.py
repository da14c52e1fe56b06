"""Geometry: points that lie well to a chosen side of every head's boundary."""

import numpy as np
from scipy.optimize import nnls

from headwise.arrays import Array, norm


def deepest(normals: Array) -> Array | None:
    """The shortest u with `normals @ u` ≥ 1, or None if there is none.

    This is least-distance programming, by Lawson and Hanson's reduction to NNLS.
    """
    system = np.vstack([normals.T, np.ones(len(normals))])
    target = np.eye(1, len(system), len(system) - 1)[0]
    weights = nnls(system, target, maxiter=100 * len(normals))[0]
    direction = weights @ normals
    margin = float((normals @ direction).min())
    return np.asarray(direction / margin) if margin > 1e-9 * norm(direction) > 0 else None


def room(u: Array, normals: Array, steps: Array, part: float) -> Array:
    """How far u may go along each unit step, using at most `part` of any margin.

    No step is longer than u itself.
    """
    used = np.abs(steps @ normals.T / (normals @ u)).max(axis=1, initial=0)
    return np.asarray(1 / np.maximum(used / part, 1 / norm(u)))
