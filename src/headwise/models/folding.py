"""The one form of a layer with a norm, from which everything that answers cannot show is gone."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array
from headwise.models.layer import Head, Layer, Matrix
from headwise.models.norms import Norm
from headwise.models.rotary import Rotary


def with_norm(layer: Layer, norm: Norm) -> Layer:
    """A layer without a norm, joined to this one."""
    return _before(layer, norm) if norm.where == "before" else _after(layer, norm)


def _before(layer: Layer, norm: Norm) -> Layer:
    """Fold the gain and the bias into the heads, which then act on plain normalised tokens."""

    def rows(matrix: Matrix) -> Matrix:
        first, *rest = matrix.factors
        return Matrix(norm.centred(norm.gain * first.T).T, *rest)

    def affine(factor: Array) -> Array:
        """The same for a factor whose last row is a bias."""
        weight = Matrix(factor[:-1])
        return np.vstack([rows(weight).dense(), weight.after(norm.bias) + factor[-1]])

    def folded(x: Head) -> Head:
        if x.rotary:
            key, query = affine(x.rotary.key), affine(x.rotary.query.T).T
            return Head.rotating(Rotary(key, query, x.rotary.angles), rows(x.v))
        return Head(rows(rows(x.W).T).T, norm.centred(norm.gain * x.keys(norm.bias)), rows(x.v))

    heads = tuple(map(folded, layer.heads))
    offset = sum((head.v.after(norm.bias) for head in layer.heads), layer.offset)
    plain = Norm.plain(norm.kind, "before", norm.eps, layer.dim)
    return replace(layer, heads=heads, offset=offset, norm=plain)


def _after(layer: Layer, norm: Norm) -> Layer:
    """The norm hides its input's scale, so that is set by making the residual the identity."""
    d, k = layer.skip.shape
    residual = np.trace(norm.centred(layer.skip)) if d == k else 0
    scale = np.trace(norm.centred(np.eye(k))) / residual if residual else 1.0

    def columns(x: Array) -> Array:
        return np.asarray(scale * norm.centred(x))

    heads = tuple(
        replace(x, v=Matrix(*x.v.factors[:-1], columns(x.v.factors[-1]))) for x in layer.heads
    )
    scaled = replace(norm, eps=float(scale**2 * norm.eps), gain=np.sign(scale) * norm.gain)
    return replace(
        layer, heads=heads, skip=columns(layer.skip), offset=columns(layer.offset), norm=scaled
    )
