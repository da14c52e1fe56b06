"""Two feed-forward networks, unit by unit."""

from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from headwise.arrays import Array, lengths, norm, relative, unit
from headwise.models.feed_forward import FeedForward, canonical_network, with_activation
from headwise.models.norms import KINDS

Wired = tuple[FeedForward, bool]  # a network, and whether it is parallel


@dataclass(frozen=True)
class UnitMatch:
    """Unit `a` of the first block against unit `b` of the second.

    `error` is the largest relative error of its outputs, of its inputs with their bias, and of its
    gate with its bias. `gap` is the largest difference in one number.
    """

    a: int
    b: int
    error: float
    gap: float


def matched_units(ours: FeedForward, theirs: FeedForward) -> tuple[UnitMatch, ...]:
    """As many pairs as the smaller network has units, or none if only one network is gated."""
    ours, theirs = map(canonical_network, (with_activation(ours, theirs.activation), theirs))
    x, y = ([*network._weights(), network.outputs] for network in (ours, theirs))
    if len(x) != len(y):
        return ()
    rows, columns = linear_sum_assignment(
        unit(x[0]) @ unit(y[0]).T + np.abs(unit(x[-1]) @ unit(y[-1]).T), maximize=True
    )
    a, b = [part[rows] for part in x], [part[columns] for part in y]
    if len(a) == 3:  # a gated unit is the same with its inputs and its outputs both negated
        signs: Array = np.where(np.sum(a[2] * b[2], axis=1, keepdims=True) < 0, -1, 1)
        a[1:] = signs * a[1], signs * a[2]
    pairs = list(zip(a, b, strict=True))
    errors = np.max([lengths(p - q) / np.where(q.any(1), lengths(q), 1) for p, q in pairs], axis=0)
    gaps = np.abs(np.hstack(a) - np.hstack(b)).max(axis=1)
    return tuple(map(UnitMatch, rows.tolist(), columns.tolist(), errors.tolist(), gaps.tolist()))


def network_differences(first: Wired, second: Wired) -> tuple[str, ...]:
    """A sentence for each difference that no tolerance excuses."""

    def traits(network: FeedForward, parallel: bool) -> list[str]:
        return [
            f"the activation {with_activation(network, 'silu').activation}",
            "no gates" if network.gates is None else "gates",
            f"a {KINDS[network.norm.kind]}",
            "the block's input to read" if parallel else "the attention's output to read",
        ]

    pairs = zip(traits(*first), traits(*second), strict=True)
    return tuple(f"A's network has {a}, and B's has {b}." for a, b in pairs if a != b)


def constant_errors(ours: FeedForward, theirs: FeedForward) -> tuple[float, float]:
    """The relative errors in the offset and in the norm's eps."""
    size = np.hypot(norm(canonical_network(theirs).outputs), norm(theirs.offset))
    eps = relative(abs(ours.norm.eps - theirs.norm.eps), theirs.norm.eps or ours.norm.eps)
    return relative(norm(ours.offset - theirs.offset), float(size)), eps
