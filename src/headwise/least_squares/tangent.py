"""Coordinates for small changes to a model that keep each head's rank."""

from dataclasses import replace

import numpy as np
from numpy.typing import DTypeLike

from headwise.arrays import Array, svd
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import last_with_one, linear_features, score_derivatives


def parameter_count(layer: Layer, outputs: int | None = None) -> int:
    """The number of coordinates, or what it would be with another number of outputs."""
    d, k = layer.dim, outputs or layer.outputs
    scoring = sum(head.W.width * (2 * d + 1 - head.W.width) for head in layer.heads)
    return scoring + (len(layer.heads) + 1) * d * k + k


class Tangent:
    """In the singular bases of [W | bias], a matrix of rank r moves in r rows and r columns."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.frames = [svd(head.scoring(), full_matrices=True) for head in layer.heads]
        nearest = np.minimum.outer(np.arange(layer.dim), np.arange(layer.dim + 1))
        self.free = [np.nonzero(nearest < head.W.width) for head in layer.heads]

    def jacobian(self, X: Array, weights: Array, dtype: DTypeLike) -> tuple[Array, Array]:
        """The weighted outputs' derivatives, (coordinates, batch · k), and the unit of each row.

        Each factor is scaled before the product, so that float32 can hold it.
        """
        q, k = last_with_one(X), self.layer.outputs
        J = np.zeros((parameter_count(self.layer), len(X), k), dtype)
        u, units, at = X - X[:, -1:], [], 0
        for head, (left, _, right), (i, j) in zip(
            self.layer.heads, self.frames, self.free, strict=True
        ):
            by_key, a = _leading(
                weights[..., None] * (score_derivatives(head, X).mT @ u) @ left, dtype
            )
            turned, b = _leading((q @ right.T)[:, None], dtype)
            np.multiply(by_key[i], turned[j], out=J[at : at + len(i)])
            units.append(a[i] * b[j])
            at += len(i)
        linear, c = _leading(weights * linear_features(self.layer, X), dtype)
        for output in range(k):
            J[at + output :: k, :, output] = linear
        return J.reshape(len(J), -1), np.concatenate([*units, np.repeat(c, k)])

    def split(self, coordinates: Array) -> list[Array]:
        """One part for each head's scores, and a last one for the values, skip and offset."""
        return np.split(coordinates, np.cumsum([len(i) for i, _ in self.free], dtype=int))

    def moved(self, step: Array) -> Layer:
        layer, d = self.layer, self.layer.dim
        *scoring, linear = self.split(step)
        linear = linear.reshape(-1, layer.outputs)
        heads = []
        for h, (head, (left, _, right)) in enumerate(zip(layer.heads, self.frames, strict=True)):
            change = np.zeros((d, d + 1))
            change[self.free[h]] = scoring[h]
            W, bias = _with_rank(head.scoring() + left @ change @ right, head.W.width)
            v = Matrix(head.v.dense() + linear[h * d : (h + 1) * d])
            heads.append(replace(head, W=W, bias=bias, v=v))
        skip, offset = layer.skip + linear[-d - 1 : -1], layer.offset + linear[-1]
        return replace(layer, heads=tuple(heads), skip=skip, offset=offset)


def _leading(x: Array, dtype: DTypeLike) -> tuple[Array, Array]:
    """x with its last axis first and each slice's largest entry one; and those entries before."""
    x = np.ascontiguousarray(np.moveaxis(x, -1, 0))
    sizes = np.abs(x).max(axis=tuple(range(1, x.ndim)), keepdims=True).clip(min=1e-100)
    return (x / sizes).astype(dtype), sizes.ravel()


def _with_rank(scoring: Array, rank: int) -> tuple[Matrix, Array]:
    if rank == len(scoring):
        return Matrix(scoring[:, :-1]), scoring[:, -1]
    span = svd(scoring)[0][:, :rank]
    inner = span.T @ scoring
    return Matrix(span, inner[:, :-1]), span @ inner[:, -1]
