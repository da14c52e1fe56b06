"""How far apart two models are. A Transformer's heads are those of its odd part."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwise.arguments import tolerance, whole
from headwise.arrays import Array, floats, norm, relative
from headwise.models.base import Model
from headwise.models.canonical import canonical, canonical_heads, key_bias_gap, separation
from headwise.models.comparable import comparable, differences, norm_error
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.mergers import Unmatched, unmatched_heads
from headwise.models.rotary import LONGEST
from headwise.models.unit_matching import (
    UnitMatch,
    constant_errors,
    matched_units,
    network_differences,
)


@dataclass(frozen=True)
class Match:
    """Head `a` of the first model against head `b` of the second.

    Errors are Frobenius norms relative to the second model's, or absolute where that is zero.
    `error` is what `Recovery.uncertainty` estimates: the larger of v's error and the joint
    error of W and the query bias, which is absolute if they are zero in either model.

    For rotary heads each is the worst over the distances compared. `key_bias` is the error in what
    the key bias adds to the scores at those distances, and `error` covers that too.
    """

    a: int
    b: int
    W: float
    query_bias: float
    v: float
    error: float
    key_bias: float = 0.0


@dataclass(frozen=True)
class Comparison:
    """Two models head by head. The skip and offset errors are relative to the output's size."""

    matched: tuple[Match, ...]
    """A pair for each head that both have."""
    unmatched: tuple[Unmatched, ...]
    """The others."""
    skip: float
    offset: float
    norm: float = 0.0
    """The largest relative error in eps, gain and bias; inf if the kinds or places differ.

    A large offset hides the eps of a norm after, so that error is relative to their sum.
    """
    distances: tuple[int, ...] = (0,)
    """Those at which the heads were compared."""
    differences: tuple[str, ...] = ()
    """A sentence for each difference that no tolerance excuses."""
    caveats: tuple[str, ...] = ()
    """Those of either model. What they leave unknown was not compared."""
    units: tuple[UnitMatch, ...] = ()
    """For two blocks, a pair for each unit of the one that has fewer."""
    spare_units: tuple[int, int] = (0, 0)
    """How many units of each block are in no pair."""


def distance(a: Model, b: Model) -> float:
    """The largest parameter difference under the best matching of canonical heads.

    It is infinite if the head counts or the kinds of norm differ, or if only one model has rotary
    positions. Rotary heads are compared by their scores at distances up to 255.
    """
    x, y = map(canonical, comparable(a, b))
    if len(x.heads) != len(y.heads) or differences(x, y, LONGEST):
        return np.inf

    def largest(*gaps: Array) -> float:
        return max(float(np.abs(floats(gap)).max()) for gap in gaps)

    def scores(g: Head, h: Head, k: int) -> float:
        gap = g.at_distance(k).scoring() - h.at_distance(k).scoring()
        return largest(gap, g.key_bias_at(k) - h.key_bias_at(k))

    def cost(g: Head, h: Head) -> float:
        return max(largest(g.v.dense() - h.v.dense()), *(scores(g, h, k) for k in _distances(x, y)))

    rest = [x.skip - y.skip, x.offset - y.offset]
    if (m := x.norm) and (n := y.norm):
        rest += [np.array([m.eps - n.eps]), m.gain - n.gain, m.bias - n.bias]
    if (ours := a._wired_network()) and (theirs := b._wired_network()):
        (first, _), (second, _) = ours, theirs
        if first.units != second.units or network_differences(ours, theirs):
            return np.inf
        gaps = [match.gap for match in matched_units(first, second)]
        rest += [np.array([*gaps, first.norm.eps - second.norm.eps]), first.offset - second.offset]
    return max(_bottleneck(_costs(x.heads, y.heads, cost)), largest(*rest))


def equivalent(a: Model, b: Model, tol: float = 1e-9) -> bool:
    """Whether two models are the same function, to a relative tolerance.

    That holds when their canonical forms agree (Proposition 3.1 of the paper). Each head's
    error counts in proportion to its share of the output. Transformers and blocks are compared by
    their outputs, at every unit's kink and elsewhere, since many networks give one function.
    Rotary heads are compared at distances up to 255, and what a model's `caveats` leave unknown
    is not compared.
    """
    layers, tol = comparable(a, b), tolerance(tol)
    if (gap := a._output_gap(b)) is not None:
        return gap <= tol
    x, y = (canonical(layer, tol) for layer in layers)
    if len(x.heads) != len(y.heads) or differences(x, y, LONGEST):
        return False
    size = max((head.v.norm for head in x.heads + y.heads), default=0)

    def cost(g: Head, h: Head) -> float:
        scores = separation(g, h) * max(g.v.norm, h.v.norm)
        return max(scores, norm(g.v.dense() - h.v.dense())) / size

    rest = *_linear_errors(x, y), *_linear_errors(y, x), norm_error(x, y), norm_error(y, x)
    return max(_bottleneck(_costs(x.heads, y.heads, cost)), *rest) <= tol


def compare(a: Model, b: Model, tol: float = 0, *, max_distance: int = LONGEST) -> Comparison:
    """Match the canonical heads of `a` to those of the reference `b`, and give their errors.

    Heads keep the numbers they have in `a` and `b`; merged heads go by one of theirs.
    `tol` is as in `Attention.canonical`. Rotary heads are compared up to `max_distance`.
    """
    (x, y), longest = comparable(a, b), whole("max_distance", max_distance, 0)
    longest = int(min(longest, x.max_length - 1, y.max_length - 1))
    left, right = (canonical_heads(layer, tolerance(tol), longest) for layer in (x, y))

    def cost(g: Head, h: Head) -> float:
        # Capped, so that a head with no partner cannot pull a good pair apart.
        return min(separation(g, h, longest), 1) + min(_error(g.v.dense(), h.v.dense()), 1)

    rows, columns = linear_sum_assignment(_costs(left.values(), right.values(), cost))
    pairs = [(list(left)[i], list(right)[j]) for i, j in zip(rows, columns, strict=True)]
    unmatched = (
        *unmatched_heads("a", x, left, {i: right[j] for i, j in pairs}, longest),
        *unmatched_heads("b", y, right, {j: left[i] for i, j in pairs}, longest),
    )
    seen = _distances(x, y, longest)
    found = Comparison(
        tuple(_match(i, j, left[i], right[j], seen) for i, j in sorted(pairs)),
        unmatched,
        *_linear_errors(x, y),
        norm=norm_error(x, y),
        distances=tuple(seen),
        differences=differences(x, y, longest),
        caveats=tuple(dict.fromkeys(a.caveats + b.caveats)),
    )
    if not ((ours := a._wired_network()) and (theirs := b._wired_network())):
        return found
    offset, eps = constant_errors(ours[0], theirs[0])
    return replace(
        found,
        offset=max(found.offset, offset),
        norm=max(found.norm, eps),
        differences=found.differences + network_differences(ours, theirs),
        units=(pairs_of_units := matched_units(ours[0], theirs[0])),
        spare_units=(ours[0].units - len(pairs_of_units), theirs[0].units - len(pairs_of_units)),
    )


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


def _match(a: int, b: int, g: Head, h: Head, seen: list[int]) -> Match:
    def errors(k: int) -> tuple[float, float, float]:
        x, y = g.at_distance(k), h.at_distance(k)
        joint = relative(norm(x.scoring() - y.scoring()), y.strength if x.strength else 0)
        W, bias = _error(x.W.dense(), y.W.dense()), _error(x.bias, y.bias)
        return W, bias, max(joint, key_bias_gap(g, h, k))

    W, bias, joint = map(max, zip(*map(errors, seen), strict=True))
    v = _error(g.v.dense(), h.v.dense())
    key_bias = _error(*(np.array([x.key_bias_at(k) for k in seen]) for x in (g, h)))
    return Match(a, b, W, bias, v, max(v, joint), key_bias)


def _distances(x: Layer, y: Layer, longest: int = LONGEST) -> list[int]:
    return sorted({0}.union(*(head.distances(longest) for head in x.heads + y.heads)))


def _linear_errors(x: Layer, y: Layer) -> tuple[float, float]:
    size = norm(np.array([norm(y.skip), *(head.v.norm for head in y.heads)]))
    return (
        relative(norm(x.skip - y.skip), size),
        relative(norm(x.offset - y.offset), float(np.hypot(size, norm(y.offset)))),
    )
