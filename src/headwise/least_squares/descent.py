"""Damped Gauss–Newton on a model's parameters."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg.lapack import dposv

from headwise.arrays import Array, lengths, norm, relative, svd, unit
from headwise.least_squares.tangent import Tangent
from headwise.models.layer import Head, Layer, Matrix
from headwise.models.response import linear_features

Solver = Callable[[float], tuple[Array, float]]  # damping to a step, and the share of χ² it removes

SMALL = 60  # parameters for which an SVD is cheap. Such layers are the worst conditioned.
COARSE = 3e-6  # more damping than this hides the rounding of float32, which is twice as fast
LONGEST = 1e30  # step: a saturated head barely moves the answers, so its weights would run away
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
        # A coordinate that moves no answer stays where it is.
        sizes[sizes**2 <= np.finfo(J.dtype).tiny] = np.inf
        J /= sizes[:, None]
        return J.T, sizes * units


def descend(layer: Layer, data: Data, damping: float, steps: int, stall: float) -> Layer:
    """The layer after at most `steps`, or after one that leaves over `stall` of the residual."""
    return [layer, *_descent(layer, data, damping, steps, stall)][-1]


def _descent(layer: Layer, data: Data, damping: float, steps: int, stall: float) -> Iterator[Layer]:
    now = data.residual(layer)
    # A fit that is nearly exact has only its faintest directions left, which damping would freeze.
    if (share := relative(norm(now), norm(data.weights * data.answers))) < 1e-5:
        damping = min(damping, max(100 * share**2, 1e-26))
    for _ in range(steps):
        tangent = Tangent(layer)
        J, scales = data.jacobian(tangent, np.float32 if damping > COARSE else np.float64)
        solve = (_by_svd if len(scales) <= SMALL else _by_gram)(J, now)
        while True:
            step = np.clip(solve(damping)[0] / scales, -LONGEST, LONGEST)
            trial, then = with_best_values(tangent.moved(step), data)
            if norm(then) < norm(now):
                break
            damping *= 8
            # Even with no damping, the linear model may forecast no gain worth having.
            if damping > 1e3 or solve(0)[1] < 4 * (1 - stall**2):
                return
        left, layer, now = norm(then) / norm(now), trial, then
        yield layer
        if left > 1 - (1 - stall) / 10 or (left > stall and solve(0)[1] < 4 * (1 - stall**2)):
            break
        damping = max(damping / 10, 1e-26 if len(scales) <= SMALL else LEAST)


def converged(layer: Layer, data: Data) -> Layer:
    """Descend to the minimum, to within a χ² of about one, as the covariance assumes."""
    return [layer, *converging(layer, data)][-1]


def converging(layer: Layer, data: Data) -> Iterator[Layer]:
    """The layer after each step of `converged`."""
    if not layer.heads:  # then the model is linear, and needs no Jacobian
        return iter([with_best_values(layer, data)[0]])
    return _descent(layer, data, 1e-9, 100, 1 - 0.5 / data.answers.size)


def with_best_values(layer: Layer, data: Data) -> tuple[Layer, Array]:
    """The layer with the best values, skip and offset for its scores; and its residual.

    They enter linearly, and solving for them anew lets a step follow a curved valley.
    """
    design = data.weights * linear_features(layer, data.X)
    values = np.vstack([*(head.v.dense() for head in layer.heads), layer.skip, layer.offset])
    residual = data.weights * data.answers - design @ values
    sizes = lengths(design.T).clip(min=1e-150)
    design /= sizes
    change = _damped(design.T @ design, LEAST, design.T @ residual)
    best = with_values(layer.heads, values + change / sizes[:, None])
    return best, np.ravel(residual - design @ change)


def with_values(heads: tuple[Head, ...], stacked: Array) -> Layer:
    """The layer of these heads, where `stacked` holds their values, the skip and the offset."""
    *values, skip = np.split(stacked[:-1], len(heads) + 1)
    found = (replace(head, v=Matrix(v)) for head, v in zip(heads, values, strict=True))
    return Layer(tuple(found), skip, stacked[-1])


def _by_gram(J: Array, residual: Array) -> Solver:
    gram, gradient = J.T @ J, (J.T @ unit(residual).astype(J.dtype)).astype(np.float64)

    @cache
    def solve(damping: float) -> tuple[Array, float]:
        step = _damped(gram, max(damping, LEAST), gradient)
        return norm(residual) * step, float(step @ gradient)

    return solve


def _by_svd(J: Array, residual: Array) -> Solver:
    left, sizes, right = svd(J)
    along, sizes = unit(residual) @ left, sizes.astype(np.float64)

    def solve(damping: float) -> tuple[Array, float]:
        step = along * sizes / (sizes**2 + damping + 1e-28)
        return norm(residual) * step @ right, float(step @ (along * sizes))

    return solve


def _damped(gram: Array, damping: float, gradient: Array) -> Array:
    while True:
        damped = gram.astype(np.float64).T  # in LAPACK's order
        np.fill_diagonal(damped, damped.diagonal() + damping)
        _, step, failed = dposv(damped, gradient, overwrite_a=True)
        if not failed or damping > 1:
            return np.asarray(step)
        damping *= 100  # rounding has left the matrix indefinite
