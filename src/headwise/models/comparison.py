"""How far apart two models are. A Transformer's heads are those of its odd part."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwise.arguments import tolerance
from headwise.arrays import Array, floats, norm, relative
from headwise.models.base import Model, attention_of
from headwise.models.canonical import canonical, canonical_heads, separation
from headwise.models.layer import Head, Layer
from headwise.models.mergers import Unmatched, absorb


@dataclass(frozen=True)
class Match:
    """Head `a` of the first model against head `b` of the second.

    Errors are Frobenius norms relative to the second model's, or absolute where that is zero.
    `error` is what `Recovery.uncertainty` estimates: the larger of v's error and the joint
    error of W and the query bias, which is absolute if they are zero in either model.
    """

    a: int
    b: int
    W: float
    query_bias: float
    v: float
    error: float


@dataclass(frozen=True)
class Comparison:
    """Two models head by head. The skip and offset errors are relative to the output's size."""

    matched: tuple[Match, ...]
    unmatched: tuple[Unmatched, ...]
    skip: float
    offset: float


def distance(a: Model, b: Model) -> float:
    """The largest parameter difference under the best matching of canonical heads.

    It is infinite if the head counts differ.
    """
    x, y = map(canonical, _layers(a, b))
    if len(x.heads) != len(y.heads):
        return np.inf

    def largest(*differences: Array) -> float:
        return max(float(np.abs(floats(difference)).max()) for difference in differences)

    def cost(g: Head, h: Head) -> float:
        return largest(g.scoring() - h.scoring(), g.v.dense() - h.v.dense())

    heads = _bottleneck(_costs(x.heads, y.heads, cost))
    return max(heads, largest(x.skip - y.skip, x.offset - y.offset))


def equivalent(a: Model, b: Model, tol: float = 1e-9) -> bool:
    """Whether two models are the same function, to a relative tolerance.

    That holds when their canonical forms agree (Proposition 3.1 of the paper). Each head's
    error counts in proportion to its share of the output. Transformers are compared by their
    outputs, at every unit's kink and elsewhere, since many networks give one function.
    """
    layers, tol = _layers(a, b), tolerance(tol)
    if (gap := a._output_gap(b)) is not None:
        return gap <= tol
    x, y = (canonical(layer, tol) for layer in layers)
    if len(x.heads) != len(y.heads):
        return False
    size = max((head.v.norm for head in x.heads + y.heads), default=0)

    def cost(g: Head, h: Head) -> float:
        scores = separation(g, h) * max(g.v.norm, h.v.norm)
        return max(scores, norm(g.v.dense() - h.v.dense())) / size

    rest = *_linear_errors(x, y), *_linear_errors(y, x)
    return max(_bottleneck(_costs(x.heads, y.heads, cost)), *rest) <= tol


def compare(a: Model, b: Model, tol: float = 0) -> Comparison:
    """Match the canonical heads of `a` to those of the reference `b`, and give their errors.

    Heads keep the numbers they have in `a` and `b`; merged heads go by one of theirs.
    `tol` is as in `Attention.canonical`.
    """
    x, y = _layers(a, b)
    left, right = canonical_heads(x, tolerance(tol)), canonical_heads(y, tol)

    def cost(g: Head, h: Head) -> float:
        # Capped, so that a head with no partner cannot pull a good pair apart.
        return min(separation(g, h), 1) + min(_error(g.v.dense(), h.v.dense()), 1)

    rows, columns = linear_sum_assignment(_costs(left.values(), right.values(), cost))
    pairs = [(list(left)[i], list(right)[j]) for i, j in zip(rows, columns, strict=True)]
    unmatched = (
        *absorb("a", x, left, {i: right[j] for i, j in pairs}),
        *absorb("b", y, right, {j: left[i] for i, j in pairs}),
    )
    matched = tuple(_match(i, j, left[i], right[j]) for i, j in sorted(pairs))
    return Comparison(matched, unmatched, *_linear_errors(x, y))


def _layers(a: Model, b: Model) -> tuple[Layer, Layer]:
    x, y = attention_of(a), attention_of(b)
    if a._format != b._format:
        raise TypeError(f"cannot compare {a} with {b}; a Transformer's heads are in .odd_part()")
    if x.skip.shape != y.skip.shape:
        raise ValueError(f"cannot compare {a} with {b}: their dimensions or outputs differ")
    return x, y


def _costs(a: Iterable[Head], b: Iterable[Head], cost: Callable[[Head, Head], float]) -> Array:
    a, b = list(a), list(b)
    return np.array([[cost(g, h) for h in b] for g in a]).reshape(len(a), len(b))


def _bottleneck(costs: Array) -> float:
    """The least, over one-to-one matchings, of the largest cost."""

    def allows_matching(limit: float) -> bool:
        over = costs > limit
        return not over[linear_sum_assignment(over)].any()

    limits = np.unique(np.append(costs, 0))
    return float(limits[bisect_left(limits, True, key=allows_matching)])


def _error(found: Array, reference: Array) -> float:
    return relative(norm(found - reference), norm(reference))


def _match(a: int, b: int, g: Head, h: Head) -> Match:
    v = _error(g.v.dense(), h.v.dense())
    W, bias = _error(g.W.dense(), h.W.dense()), _error(g.bias, h.bias)
    joint = relative(norm(g.scoring() - h.scoring()), h.strength if g.strength else 0)
    return Match(a, b, W, bias, v, max(v, joint))


def _linear_errors(x: Layer, y: Layer) -> tuple[float, float]:
    size = norm(np.array([norm(y.skip), *(head.v.norm for head in y.heads)]))
    return (
        relative(norm(x.skip - y.skip), size),
        relative(norm(x.offset - y.offset), float(np.hypot(size, norm(y.offset)))),
    )
