"""Damped Gauss–Newton on a model's parameters."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, norm
from headwise.learners.tangent import Tangent
from headwise.models.layer import Layer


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

    def jacobian(self, tangent: Tangent) -> tuple[Array, Array]:
        """The weighted Jacobian with columns of length one, and their lengths before."""
        J = tangent.jacobian(self.X)
        J *= self.weights[..., None]
        J = J.reshape(self.answers.size, -1)
        scales = np.sqrt(np.einsum("ij,ij->j", J, J)).clip(min=1e-300)
        J /= scales
        return J, scales


def descend(layer: Layer, data: Data, damping: float, steps: int, stall: float) -> Layer:
    """It stops when a step that was not held back leaves over `stall` of the residual."""
    now = data.residual(layer)
    for _ in range(steps):
        tangent = Tangent(layer)
        J, scales = data.jacobian(tangent)
        gram, gradient = J.T @ J, J.T @ now
        while True:
            step = np.linalg.solve(gram + damping * np.eye(len(gram)), gradient)
            trial = tangent.moved(step / scales)
            if norm(then := data.residual(trial)) < norm(now):
                break
            damping *= 8
            if damping > 1e3:
                return layer
        # The linear model's forecast says whether less damping would have gained more.
        free = np.linalg.solve(gram + 1e-14 * np.eye(len(gram)), gradient) @ gradient
        left, layer, now = norm(then) / norm(now), trial, then
        if left > stall and (
            free < (1 - stall**2) * (now @ now) * 4 or left > 1 - (1 - stall) / 10
        ):
            break
        damping = max(damping / 10, 1e-14)
    return layer
