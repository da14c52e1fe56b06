"""Coordinates for small changes to a model that keep each head's rank."""

import numpy as np

from headwise.arrays import Array, svd
from headwise.models.layer import Head, Layer, Matrix
from headwise.models.response import pulls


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

    def jacobian(self, X: Array) -> Array:
        """The derivative of the outputs by the coordinates, (batch, k, coordinates)."""
        q = np.column_stack([X[:, -1], np.ones(len(X))])
        blocks, linear = [], []
        for head, (left, _, right), (i, j) in zip(
            self.layer.heads, self.frames, self.free, strict=True
        ):
            by_key = pulls(head, X).mT @ X @ left
            blocks.append(by_key[:, :, i] * (q @ right.T)[:, None, j])
            linear.append(head.mean_token(X))
        by_value = np.einsum("bp,kl->bkpl", np.hstack([*linear, q]), np.eye(self.layer.outputs))
        return np.concatenate([*blocks, by_value.reshape(*by_value.shape[:2], -1)], axis=2)

    def split(self, coordinates: Array) -> list[Array]:
        """Each head's for its scores, and then the rest: the values, the skip and the offset."""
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
            heads.append(Head(W, bias, Matrix(head.v.dense() + linear[h * d : (h + 1) * d])))
        return Layer(tuple(heads), layer.skip + linear[-d - 1 : -1], layer.offset + linear[-1])


def _with_rank(scoring: Array, rank: int) -> tuple[Matrix, Array]:
    if rank == len(scoring):
        return Matrix(scoring[:, :-1]), scoring[:, -1]
    span = svd(scoring)[0][:, :rank]
    inner = span.T @ scoring
    return Matrix(span, inner[:, :-1]), span @ inner[:, -1]
