"""The four projections, of given sizes, that come nearest to a layer's heads."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import lstsq
from scipy.optimize import linear_sum_assignment

from headwise.arrays import Array, lengths, norm, svd, unit
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.projections import paired_rows
from headwise.models.rotary import Rotary, as_planes, as_rows

BEYOND = 32  # times the distance to which heads are known, so that the fit stays tame out there
ROUNDS = 30  # of alternating least squares, which starts near its answer
UNRELATED = (
    0.3  # with more than this share of its values outside a group's span, a head is not in it
)


@dataclass(frozen=True)
class Shape:
    """Of the projections. Consecutive heads, `group` at a time, share their keys and values."""

    group: int
    width: int
    angles: Array | None  # as in `Attention.from_qkv`, with the pairing "halves"


def arranged(layer: Layer, like: Layer, shape: Shape) -> Layer:
    """The same function with as many heads as `like`, each in the place of the one it resembles."""
    heads, (d, k) = list(layer.heads), layer.skip.shape
    while len(heads) < len(like.heads) and (wide := _too_wide(heads, shape.width)) is not None:
        left, sizes, right = svd(heads[wide].v.dense())  # equal heads were merged, so part them
        parts = slice(shape.width), slice(shape.width, None)
        values = [Matrix(left[:, part] * sizes[part], right[part]) for part in parts]
        heads[wide : wide + 1] = [replace(heads[wide], v=v) for v in values]
    empty = Head(Matrix(np.zeros((d, 1)), np.zeros((1, d))), np.zeros(d), Matrix(np.zeros((d, k))))
    heads = _grouped(heads + [empty] * (len(like.heads) - len(heads)), shape)

    tokens = np.random.default_rng(0).standard_normal((4, d))
    own, theirs = (
        np.array([np.hstack([unit(h.keys(tokens)), unit(h.v.after(tokens))]).ravel() for h in x])
        for x in (like.heads, heads)
    )
    groups = np.arange(len(heads)).reshape(-1, shape.group)
    likeness = own @ theirs.T
    pairs = likeness[groups[:, None, :, None], groups[None, :, None, :]]
    partners = linear_sum_assignment(-pairs.max(axis=3).sum(axis=2))[1]
    order = [groups[b][linear_sum_assignment(-pairs[a, b])[1]] for a, b in enumerate(partners)]
    return replace(layer, heads=tuple(heads[h] for h in np.concatenate(order)))


def _too_wide(heads: list[Head], width: int) -> int | None:
    """The head whose values lose most if they are cut to this rank, if any loses something."""
    lost = [norm(head.v.singular_values()[width:]) for head in heads]
    return int(np.argmax(lost)) if any(lost) else None


def _grouped(heads: list[Head], shape: Shape) -> list[Head]:
    """In an order that puts heads with the same span of values together."""
    ordered: list[Head] = []
    while heads:
        first, *rest = heads
        span = unit(_shared([first.v], shape.width)[0])
        outside = [
            1 - (norm(head.v.after(span)) / head.v.norm) ** 2 if head.v.norm else UNRELATED
            for head in rest
        ]
        nearest = np.argsort(outside, kind="stable")[: shape.group - 1]
        ordered += [first, *(rest[i] for i in nearest)]
        heads = [head for i, head in enumerate(rest) if i not in nearest]
    return ordered


def to_projections(layer: Layer, shape: Shape, longest: int) -> list[Array]:
    """Q, K, V and O for an `arranged` layer, each (out, in + 1), with the bias as its last column.

    The scores have a scale of 1, and are fitted at distances up to `longest`.
    """
    parts = []
    for start in range(0, len(layer.heads), shape.group):
        group = layer.heads[start : start + shape.group]
        rotaries = [Rotary.of(head) for head in group]
        if shape.angles is None:
            K, Q = _shared([Matrix(x.key[:-1], x.query) for x in rotaries], shape.width)
            K = np.pad(K, ((0, 0), (0, 1)))
        else:
            K, Q = _turning(rotaries, shape.angles, shape.width, longest)
        V, out = _shared([head.v for head in group], shape.width)
        parts.append((Q, K, np.pad(V, ((0, 0), (0, 1))), out))
    Q, K, V, out = map(np.vstack, zip(*parts, strict=True))
    return [Q, K, V, np.column_stack([out.T, layer.offset])]


def _shared(matrices: list[Matrix], width: int) -> tuple[Array, Array]:
    """L, of `width` rows, and a stack of one R for each matrix, which is then nearest to LᵀR."""
    left, sizes, _ = svd(np.hstack([matrix.narrowed.dense() for matrix in matrices]))
    missing = max(width - len(sizes), 0)
    span = np.pad(left.T[:width], ((0, missing), (0, 0)))
    roots = np.sqrt(np.pad(sizes[:width], (0, missing)))[:, None]  # equal sizes suit half precision
    rights = [matrix.after(span) / np.where(roots, roots, np.inf) for matrix in matrices]
    return roots * span, np.vstack(rights)


def _turning(group: list[Rotary], angles: Array, width: int, longest: int) -> tuple[Array, Array]:
    """One K, and a stack of one Q for each head, that give the heads' scores under these angles.

    Answers barely tell slow planes apart, so each recovered head has its own mix of them.
    """
    steps = np.unique(np.geomspace(1, BEYOND * longest + 1, 20).round()) - 1
    # Past `longest` the heads' errors grow at least as fast as the distance, and must fade.
    weights = ((longest + 1) / (steps + 1)).clip(max=1)[:, None, None] ** 2
    planes = np.pad(angles, (0, -(-width // 2) - len(angles)))
    R = weights * _rotations(planes, steps)
    targets = [(x.key, weights * _rotations(x.angles, steps) @ x.query) for x in group]
    K = np.sum([_nearest_planes(x, planes) for x in group], axis=0)
    for _ in range(ROUNDS):
        gram = (R.mT @ (K.T @ K) @ R).sum(0)
        Q = np.array([_solved(gram, R.mT @ (K.T @ key[:-1]) @ T) for key, T in targets])
        turned = R @ Q[:, None]
        wanted = [
            (X @ T.mT).sum(0) @ key[:-1].T for X, (key, T) in zip(turned, targets, strict=True)
        ]
        K = _solved((turned @ turned.mT).sum((0, 1)), np.array(wanted)).T
    # A key bias shows only in how its score changes with the distance.
    changes = (turned - weights * Q[:, None]).swapaxes(2, 3).reshape(-1, len(gram))
    bias = lstsq(changes, np.ravel([key[-1] @ (T - weights * T[0]) for key, T in targets]), 1e-9)[0]

    keys, queries = (lengths(x.reshape(len(planes), -1)) for x in (K.T, Q.swapaxes(0, 1)))
    balance = np.sqrt(np.where(keys * queries, queries / keys.clip(1e-300), 1)).repeat(2)[:, None]
    rows = np.argsort(paired_rows(width, len(angles)))
    return (balance * np.vstack([K, bias]).T)[rows], np.vstack((Q / balance)[:, rows])


def _solved(gram: Array, terms: Array) -> Array:
    return np.asarray(lstsq(gram, terms.sum(0), 1e-15)[0])


def _rotations(angles: Array, steps: Array) -> Array:
    """R(Δ) for each Δ of `steps`."""
    turns = np.exp(1j * steps[:, None, None] * angles)
    return as_rows(as_planes(np.eye(2 * len(angles))) * turns).mT


def _nearest_planes(head: Rotary, angles: Array) -> Array:
    """A first K: the head's strongest planes, each in the place of the nearest of these angles."""
    keys = as_planes(head.key[:-1]) * lengths(head.query.reshape(len(head.angles), -1))
    keys, sizes = np.where(head.angles < 0, keys.conj(), keys), np.linalg.norm(keys, axis=0)
    kept = np.argsort(-sizes)[: len(angles)]
    gaps = np.abs(np.abs(head.angles[kept, None]) - angles)
    rows, places = linear_sum_assignment((sizes[kept, None] * gaps) ** 2)
    K = np.zeros((len(keys), len(angles)), complex)
    K[:, places] = keys[:, kept[rows]]
    return as_rows(K)
