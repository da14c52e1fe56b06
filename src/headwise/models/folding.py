"""The canonical form of a layer with a norm. It keeps only what the outputs can identify."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array
from headwise.arrays import norm as size
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm

RESIDUAL = 0.5  # a skip is a residual if its cosine with the identity is above this


def with_norm(layer: Layer, norm: Norm) -> Layer:
    """A layer without a norm, joined to this one."""
    if not isinstance(norm, Norm):
        raise TypeError(f"norm must be a headwise.Norm, not {type(norm).__name__}")
    if layer.digits is not None:
        raise ValueError("A high-precision model cannot have a norm. Pass float64 arrays.")
    width = layer.dim if norm.where == "before" else layer.outputs
    if wrong := {len(x) for x in (norm.gain, norm.bias) if x.ndim} - {width}:
        raise ValueError(f"the norm's gain and bias must have {width} entries, not {wrong.pop()}")
    norm = replace(norm, gain=np.full(width, norm.gain), bias=np.full(width, norm.bias))
    return _before(layer, norm) if norm.where == "before" else _after(layer, norm)


def _before(layer: Layer, norm: Norm) -> Layer:
    heads = tuple(head.behind(norm) for head in layer.heads)
    offset = sum((head.v.after(norm.bias) for head in layer.heads), layer.offset)
    plain = Norm.plain(norm.kind, "before", norm.eps, layer.dim)
    return replace(layer, heads=heads, offset=offset, norm=plain)


def _after(layer: Layer, norm: Norm) -> Layer:
    """The norm hides its input's scale and sign, so they are set by a convention."""
    scale, signs = _convention(layer, norm)

    def columns(x: Array) -> Array:
        return np.asarray(scale * signs * norm.centred(x))

    heads = tuple(
        replace(x, v=Matrix(*x.v.factors[:-1], columns(x.v.factors[-1]))) for x in layer.heads
    )
    scaled = replace(norm, eps=scale**2 * norm.eps, gain=signs * norm.gain)
    return replace(
        layer, heads=heads, skip=columns(layer.skip), offset=columns(layer.offset), norm=scaled
    )


def _convention(layer: Layer, norm: Norm) -> tuple[float, Array]:
    """The scale and the signs that make the residual the identity.

    Without a residual they make the gain positive, and the parts that the norm adds up as large
    together as the identity. An RMSNorm hides each coordinate's sign, and a LayerNorm one for all.
    """

    def signs(entries: Array) -> Array:
        return np.where((entries if norm.kind == "rms" else entries.sum()) < 0, -1.0, 1.0)

    skip, identity = norm.centred(layer.skip), norm.centred(np.eye(layer.outputs))
    if skip.shape == identity.shape:
        turned = signs(skip.diagonal())
        along = float(np.trace(turned * skip))
        if along > RESIDUAL * size(skip) * size(identity):
            return float(np.trace(identity)) / along, turned
    parts = [skip, layer.offset, *(head.v.dense() for head in layer.heads)]
    total = size(np.array([size(norm.centred(part)) for part in parts]))
    return size(identity) / total if total else 1.0, signs(norm.gain)
