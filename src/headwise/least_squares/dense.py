"""Least squares on a layer's parameters, with the whole Jacobian in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np
from numpy.typing import DTypeLike
from scipy.linalg.lapack import dposv

from headwise.arrays import Array, lengths, norm, relative, svd, unit
from headwise.least_squares.driver import LEAST, Step, descent
from headwise.least_squares.tangent import Tangent
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import linear_features

Solver = Callable[[float], tuple[Array, float]]  # damping to a step, and the share of χ² it removes

SMALL = 60  # parameters for which an SVD is cheap. Such layers are the worst conditioned.
COARSE = 3e-6  # more damping than this hides the rounding of float32, which is twice as fast
LONGEST = 1e30  # step: a saturated head barely moves the answers, so its weights would run away
LEAST_BY_SVD = 1e-26  # damping, since an SVD has the digits that a Gram matrix loses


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


@dataclass(frozen=True)
class LayerGuess:
    layer: Layer
    data: Data
    residual: Array

    @property
    def misfit(self) -> float:
        return norm(self.residual)

    @classmethod
    def with_best_values(cls, layer: Layer, data: Data) -> Self:
        """With the best values, skip and offset for the layer's scores.

        They enter linearly, and solving for them anew lets a step follow a curved valley.
        """
        design = data.weights * linear_features(layer, data.X)
        values = np.vstack([*(head.v.dense() for head in layer.heads), layer.skip, layer.offset])
        residual = data.weights * data.answers - design @ values
        sizes = lengths(design.T).clip(min=1e-150)
        design /= sizes
        change = _damped(design.T @ design, LEAST, design.T @ residual)
        best = with_values(layer, values + change / sizes[:, None])
        return cls(best, data, np.ravel(residual - design @ change))

    def linearised(self, damping: float) -> Step[Self]:
        tangent = Tangent(self.layer)
        J, scales = self.data.jacobian(tangent, np.float32 if damping > COARSE else np.float64)
        solve = (_by_svd if (small := len(scales) <= SMALL) else _by_gram)(J, self.residual)

        def moved(damping: float) -> Layer:
            return tangent.moved(np.clip(solve(damping)[0] / scales, -LONGEST, LONGEST))

        return Step(
            lambda damping: self.with_best_values(moved(damping), self.data),
            forecast=lambda: solve(0)[1],
            least=LEAST_BY_SVD if small else LEAST,
            growth=8,
        )


def descend(layer: Layer, data: Data, damping: float, steps: int, stall: float) -> Layer:
    return [layer, *_layers(layer, data, damping, steps, stall)][-1]


def converged(layer: Layer, data: Data) -> Layer:
    """Descend to the minimum, to within a χ² of about one, as the covariance assumes."""
    return [layer, *converging(layer, data)][-1]


def converging(layer: Layer, data: Data) -> Iterator[Layer]:
    """The layer after each step of `converged`."""
    if not layer.heads:  # then the model is linear, and needs no Jacobian
        return iter([LayerGuess.with_best_values(layer, data).layer])
    return _layers(layer, data, 1e-9, 100, 1 - 0.5 / data.answers.size)


def _layers(layer: Layer, data: Data, damping: float, steps: int, stall: float) -> Iterator[Layer]:
    start = LayerGuess(layer, data, data.residual(layer))
    # A fit that is nearly exact has only its faintest directions left, which damping would freeze.
    if (share := relative(start.misfit, norm(data.weights * data.answers))) < 1e-5:
        damping = min(damping, max(100 * share**2, LEAST_BY_SVD))
    return (guess.layer for guess in descent(start, steps, stall, damping))


def with_values(layer: Layer, stacked: Array) -> Layer:
    """`stacked` holds the heads' new values, and then the skip and the offset."""
    *values, skip = np.split(stacked[:-1], len(layer.heads) + 1)
    heads = (replace(head, v=Matrix(v)) for head, v in zip(layer.heads, values, strict=True))
    return replace(layer, heads=tuple(heads), skip=skip, offset=stacked[-1])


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
