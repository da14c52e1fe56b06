"""Canonical form: equal heads merged, zero heads dropped, the rest in a fixed order."""

from collections import Counter
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np

from headwise.arrays import norm, relative
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.rotary import LONGEST
from headwise.precision import balls, mpfs, working


def canonical(layer: Layer, tol: float = 0, longest: int = LONGEST) -> Layer:
    return replace(layer, heads=tuple(canonical_heads(layer, tol, longest).values()))


def canonical_heads(layer: Layer, tol: float = 0, longest: int = LONGEST) -> dict[int, Head]:
    """The canonical heads, strongest first, each under the index of a head it came from."""
    strengths = Counter(head.strength for head in layer.heads)

    def order(item: tuple[int, Head]) -> tuple[Any, ...]:
        strength = item[1].strength
        return -strength, _contents(item[1]) if strengths[strength] > 1 else ()

    groups: dict[int, list[Head]] = {}
    for index, head in sorted(enumerate(layer.heads), key=order):
        first = next((i for i in groups if _equal(layer.heads[i], head, tol, longest)), index)
        groups.setdefault(first, []).append(head)
    merged = {index: merge(group, layer.digits) for index, group in groups.items()}
    least = tol * max((head.v.norm for head in layer.heads), default=0)
    return {index: head for index, head in merged.items() if head.v.norm > least}


def separation(a: Head, b: Head, longest: int = LONGEST) -> float:
    """The relative difference between two heads' scores; absolute if one has none.

    For rotary heads it is the largest at any distance up to `longest`.
    """
    return max(
        max(_plain_separation(a.at_distance(k), b.at_distance(k)), key_bias_gap(a, b, k))
        for k in {*a.distances(longest), *b.distances(longest)}
    )


def key_bias_gap(a: Head, b: Head, distance: int) -> float:
    """The difference in what the key biases add to the scores, relative to the whole scores."""
    x, y = a.key_bias_at(distance), b.key_bias_at(distance)
    size = min(np.hypot(a.strength, norm(x)), np.hypot(b.strength, norm(y)))
    return relative(norm(x - y), float(size))


def _plain_separation(a: Head, b: Head) -> float:
    if len(a.W.factors) == len(b.W.factors) == 2:
        # From the factors alone, unless the heads are so near that this cancels.
        (left_a, right_a), (left_b, right_b) = a.W.factors, b.W.factors
        shared = np.vdot(left_a.T @ left_b, right_a @ right_b.T) + a.bias @ b.bias
        total = a.strength**2 + b.strength**2
        if 2 * shared < 0.99 * total:
            return relative(float(np.sqrt(total - 2 * shared)), min(a.strength, b.strength))
    return relative(norm(a.scoring() - b.scoring()), min(a.strength, b.strength))


def has_twins(layer: Layer) -> bool:
    """Whether two heads are so alike that an error in one can offset an error in the other."""
    return any(separation(a, b) < 0.5 for a, b in combinations(layer.heads, 2))


def _equal(a: Head, b: Head, tol: float, longest: int) -> bool:
    # Norms are cheap, and rule out most pairs. The 1e-12 allows for their rounding.
    gap = relative(abs(a.strength - b.strength), min(a.strength, b.strength))
    return gap <= tol + 1e-12 and separation(a, b, longest) <= tol


def _contents(head: Head) -> tuple[Any, ...]:
    scoring, v = np.ascontiguousarray(head.scoring()), head.v.dense()
    if v.dtype == object:
        return scoring.tolist(), v.tolist()
    turned = head.at_distance(1).scoring().tobytes()
    return (scoring + 0.0).tobytes(), v.tobytes(), turned  # adding zero turns -0.0 into 0.0


def merge(group: list[Head], digits: int | None) -> Head:
    """The first head, with the values of all."""
    if len(group) == 1:
        return group[0]
    values = np.array([head.v.dense() for head in group])
    if digits is None:
        return replace(group[0], v=Matrix(values.sum(axis=0)))
    with working(digits):
        return replace(group[0], v=Matrix(mpfs(balls(values).sum(axis=0), digits)))
