"""Damped Gauss–Newton on a model's parameters."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg.lapack import dposv

from headwise.arrays import Array, lengths, norm, unit
from headwise.learners.tangent import Tangent
from headwise.models.layer import Layer

COARSE = 3e-6  # more damping than this hides the rounding of float32, which is twice as fast
LEAST = 1e-14  # damping, about the rounding in a Gram matrix of unit columns


@dataclass(frozen=True)
class Data:
    X: Array
    answers: Array  # (batch, k)
    weights: Array  # (batch, 1): one over each answer's noise

    def residual(self, layer: Layer) -> Array:
        return np.ravel(self.weights * (self.answers - layer(self.X)))

    def misfit(self, layer: Layer) -> float:
        """The RMS residual of an answer, in units of its noise."""
        return norm(self.residual(layer)) / float(np.sqrt(len(self.X)))

    def jacobian(self, tangent: Tangent, dtype: DTypeLike = np.float64) -> tuple[Array, Array]:
        """The weighted Jacobian with columns of length one, and their lengths before."""
        J, units = tangent.jacobian(self.X, self.weights, dtype)
        sizes = lengths(J)
        sizes[sizes**2 <= np.finfo(J.dtype).tiny] = (
            np.inf
        )  # a coordinate that moves no answer stays where it is
        J /= sizes[:, None]
        return J.T, sizes * units


def descend(layer: Layer, data: Data, damping: float, steps: int, stall: float) -> Layer:
    """It stops when a step that was not held back leaves over `stall` of the residual."""
    now = data.residual(layer)
    for _ in range(steps):
        tangent = Tangent(layer)
        J, scales = data.jacobian(tangent, np.float32 if damping > COARSE else np.float64)
        gram = J.T @ J
        gradient = norm(now) * (J.T @ unit(now).astype(J.dtype)).astype(np.float64)
        while True:
            trial = tangent.moved(_solve(gram, damping, gradient) / scales)
            if norm(then := data.residual(trial)) < norm(now):
                break
            damping *= 8
            # Even with no damping, the linear model may forecast no gain worth having.
            if damping > 1e3 or _settled(gram, gradient, now, stall):
                return layer
        left, layer, now = norm(then) / norm(now), trial, then
        if left > 1 - (1 - stall) / 10 or (left > stall and _settled(gram, gradient, now, stall)):
            break
        damping = max(damping / 10, LEAST)
    return layer


def _settled(gram: Array, gradient: Array, residual: Array, stall: float) -> bool:
    return bool(_solve(gram, LEAST, gradient) @ gradient < 4 * (1 - stall**2) * norm(residual) ** 2)


def _solve(gram: Array, damping: float, gradient: Array) -> Array:
    while True:
        damped = gram.astype(np.float64).T  # in LAPACK's order
        np.fill_diagonal(damped, damped.diagonal() + damping)
        _, step, failed = dposv(damped, gradient, overwrite_a=True)
        if not failed or damping > 1:
            return np.asarray(step)
        damping *= 100  # rounding has left the matrix indefinite
