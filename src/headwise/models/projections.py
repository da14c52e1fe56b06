"""A layer from the four projections of an attention module."""

import math
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import optional_whole, real_array, whole
from headwise.arrays import Array
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.rotary import Rotary

Projection = tuple[ArrayLike, ArrayLike | None]  # a weight (out, in), and its bias
Pairing = Literal["halves", "adjacent"]


def from_projections(
    arrays: list[Array],
    heads: int,
    *,
    kv_heads: int | None = None,
    scale: float | None = None,
    angles: ArrayLike | None = None,
    pairing: Pairing = "halves",
    residual: bool = False,
) -> Layer:
    """The layer of `Attention.from_qkv`, which describes the arguments, without its norm.

    `arrays` are the four projections, each with its bias as one more column.
    With a head's rows Q, K and V, its columns O, and the scale s:

        W = s KᵀQ    query_bias = s Kᵀb_q    v = VᵀOᵀ    offset = O b_v + b_o
    """
    Q, K, V, out = arrays
    Q, K, V = _by_head(Q, K, V, whole("heads", heads, 1), optional_whole("kv_heads", kv_heads, 1))
    (_, width, columns), k = Q.shape, len(out)
    d, values = columns - 1, heads * V.shape[1]
    if out.shape[1] - 1 != values:
        raise ValueError(f"o must have shape (outputs, {values}), not {out[:, :-1].shape}")
    if residual and k != d:
        raise ValueError(f"a residual needs as many outputs as inputs, but o has {k} and q has {d}")
    if pairing not in ("halves", "adjacent"):
        raise ValueError(f'pairing must be "halves" or "adjacent", not {pairing!r}')
    K = _scale(scale, width) * K
    turns = [None] * heads if angles is None else _angles(angles, heads, width)
    found = []
    for Q_h, K_h, V_h, O_h, turn in zip(
        Q, K, V, np.split(out[:, :-1], heads, axis=1), turns, strict=True
    ):
        v = Matrix(V_h[:, :-1].T, O_h.T)
        if turn is None:  # and then the key bias cancels in the softmax
            left = K_h[:, :-1].T
            found.append(Head(Matrix(left, Q_h[:, :-1]), left @ Q_h[:, -1], v))
        else:
            found.append(_rotary(K_h, Q_h, turn, pairing).head(v))
    layer = Layer(tuple(found), np.zeros((d, k)), out @ np.append(V[..., -1], 1))
    return replace(layer, skip=np.eye(d)) if residual else layer


def joined(name: str, projection: Projection) -> Array:
    """The weight, with the bias as one more column."""
    weight, given = real_array(name, projection[0]), projection[1]
    if weight.ndim != 2 or not weight.size:
        raise ValueError(f"{name} must be a matrix (out, in), but has shape {weight.shape}")
    bias = np.zeros(len(weight)) if given is None else real_array(f"{name}_bias", given)
    if bias.shape != (len(weight),):
        raise ValueError(f"{name}_bias must have shape ({len(weight)},), not {bias.shape}")
    return np.column_stack([weight, bias])


def _by_head(Q: Array, K: Array, V: Array, heads: int, kv_heads: int | None) -> list[Array]:
    """Each as (heads, width, d + 1). With grouped queries, consecutive heads share K and V."""
    d, (width, spare) = Q.shape[1] - 1, divmod(len(Q), heads)
    if spare:
        raise ValueError(f"the {len(Q)} rows of q cannot be split among {heads} heads")
    if not Q.shape[1] == K.shape[1] == V.shape[1]:
        shapes = ", ".join(str(x[:, :-1].shape) for x in (Q, K, V))
        raise ValueError(f"q, k and v are (out, in), so must have equal columns, not {shapes}")
    groups = kv_heads or max(len(K) // width, 1)
    if len(K) != groups * width:
        raise ValueError(f"k must have shape ({groups * width}, {d}), not {K[:, :-1].shape}")
    if heads % groups:
        raise ValueError(f"{heads} heads cannot share {groups} key and value heads equally")
    if len(V) % groups:
        raise ValueError(f"the {len(V)} rows of v cannot be split among {groups} heads")
    shared = [x.reshape(groups, -1, d + 1).repeat(heads // groups, axis=0) for x in (K, V)]
    return [Q.reshape(heads, width, d + 1), *shared]


def _scale(given: float | None, width: int) -> float:
    scale = real_array("scale", 1 / math.sqrt(width) if given is None else given)
    if scale.ndim:
        raise ValueError(f"scale must be one number, but has shape {scale.shape}")
    return float(scale)


def _angles(given: ArrayLike, heads: int, width: int) -> Array:
    angles = real_array("angles", given)
    if not angles.ndim or angles.shape[:-1] not in ((), (heads,)) or angles.shape[-1] > width // 2:
        raise ValueError(
            f"angles must have shape (p,) or ({heads}, p), with p at most {width // 2}, half of a "
            f"head's width, not {angles.shape}"
        )
    return np.broadcast_to(angles, (heads, angles.shape[-1]))


def paired_rows(width: int, planes: int) -> Array:
    """The order of a head's rows that puts j beside j + `planes`."""
    return np.append(np.arange(2 * planes).reshape(2, planes).T, np.arange(2 * planes, width))


def _rotary(K: Array, Q: Array, angles: Array, pairing: Pairing) -> Rotary:
    """Put the two rows of each plane side by side. Rows past the last plane do not rotate."""
    p = len(angles)
    order = paired_rows(len(K), p if pairing == "halves" else 0)
    K, Q = (np.pad(x[order], ((0, len(x) % 2), (0, 0))) for x in (K, Q))
    return Rotary(K.T, Q, np.pad(angles, (0, len(K) // 2 - p)))
