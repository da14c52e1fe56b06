"""Each head's parameter error, estimated as held-out residual over sensitivity."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import expit

from headwise.arrays import EPSILON, Array, dots, lengths, norm, norms, relative, unit
from headwise.models.canonical import separation
from headwise.models.layer import Head, Layer
from headwise.models.response import pulls, query_scale, rounding_gain
from headwise.oracle.probe import Findings

AIMS = 8
SCORES = np.array([-12.0, 0, 12]) + np.log(2)  # off, even and on, against two copies of q
AIMED_QUERIES = AIMS * len(SCORES)
CANDIDATES = 8 * AIMS
FARTHEST = 1e12  # past this radius a float64 token cannot be put on a boundary
SAFETY = 2  # for estimates from so few queries


@dataclass(frozen=True)
class Sample:
    X: Array
    answers: Array
    residual: Array


def uncertainty(
    layer: Layer,
    samples: list[Sample],
    findings: Findings,
    follow_up: Callable[[Array], Sample] | None,
    rng: np.random.Generator,
) -> Array:
    """The larger of two estimates for each head, since each is blind to something.

    Ordinary queries miss errors that cancel between heads. Aimed queries, on which one head
    alone moves, miss errors that leave its boundary in place.
    """
    rounded = layer.rounded
    weights = [1 / findings.expected(rounding_gain(rounded, sample.X)) for sample in samples]
    weights = [weight / max(map(np.max, weights)) for weight in weights]
    result = []
    for h, (head, closest) in enumerate(zip(rounded.heads, _closest(layer), strict=True)):
        estimate = max(_ordinary(head, samples, weights), min(EPSILON, findings.noise))
        if head.strength and estimate < 1:
            # Far enough out to part the heads, but not so far that the error saturates a score.
            radius = min(300 / closest, 0.1 / estimate, FARTHEST)
            aims = _aim(head, rounded.heads[:h] + rounded.heads[h + 1 :], radius, rng)
            if aims is None or follow_up is None:
                # Two heads that move together share four moments, and errors in the first
                # three can cancel.
                estimate = estimate / closest / closest / closest
            else:
                # Near twins can still trade the size of their scores, which moves no boundary.
                estimate = max(estimate / closest, _aimed(head, aims, follow_up))
        result.append(SAFETY * estimate)
    return np.array(result)


def _closest(layer: Layer) -> list[float]:
    """Each head's separation from its nearest neighbour, at most 1."""
    rounded, closest = layer.rounded.heads, [1.0] * len(layer.heads)
    for a, b in combinations(range(len(rounded)), 2):
        apart = separation(rounded[a], rounded[b])
        if apart < 1e-9:  # only then are the long numbers worth their time
            apart = separation(layer.heads[a], layer.heads[b])
        closest[a], closest[b] = min(closest[a], apart), min(closest[b], apart)
    return closest


def _ordinary(head: Head, samples: list[Sample], weights: list[Array]) -> float:
    """The error that this head would need, to be the cause of the whole residual."""
    missed, by_value, by_scoring, by_size = [], [], [], []
    for sample, weight in zip(samples, weights, strict=True):
        X, pull = sample.X, pulls(head, sample.X)
        u = X - X[:, -1:]
        by_key = np.sqrt(np.abs(np.sum((pull @ pull.mT) * (u @ u.mT), axis=(1, 2))))
        missed.append(weight * norms(sample.residual))
        by_value.append(weight * lengths(head.mean_token(X) - X[:, -1]))
        by_scoring.append(weight * by_key * _reach(X[:, -1]))
        # An error along the key moves no boundary, so where scores are sharp it shows far less.
        along = dots(u, unit(head.keys(X[:, -1]))[:, None]) * np.sqrt(u.shape[2])
        by_size.append(weight * lengths((pull * along[..., None]).sum(axis=1)) * _reach(X[:, -1]))
    scoring = norm(np.concatenate(by_scoring))
    if head.strength:
        scoring = min(scoring, SAFETY * norm(np.concatenate(by_size)))  # this is the worst case
    residual = norm(np.concatenate(missed)) * np.sqrt(len(head.bias))
    return max(
        _ratio(residual, norm(np.concatenate(by_value)) * head.v.norm),
        relative(_ratio(residual, scoring), head.strength),
    )


def _aim(
    head: Head, others: tuple[Head, ...], radius: float, rng: np.random.Generator
) -> Array | None:
    """Sequences (3, AIMS, 3, d) that turn this head from off to on, and leave the others alone."""
    d = len(head.bias)
    q = query_scale(head) * rng.standard_normal((CANDIDATES, d))
    keys = head.keys(q)
    along = keys / dots(keys, keys)[:, None]
    u = radius * rng.standard_normal((CANDIDATES, d)) / lengths(keys)[:, None]
    u = u - dots(u, keys)[:, None] * along + SCORES[:, None, None] * along
    own = lengths(head.v.after(u[1]))

    stir, moved = own.copy(), np.zeros(CANDIDATES)
    for other in others:
        other_keys, loud = other.keys(q), lengths(other.v.after(u[1]))
        weight = expit(dots(u, other_keys) - np.log(2))
        moved = np.maximum(moved, np.ptp(weight, axis=0))
        # A soft head adds its own score's error, which grows with the radius.
        stir += loud * (weight * (1 - weight)).max(axis=0) * lengths(other_keys) * lengths(u[1])
    with np.errstate(all="ignore"):
        quality = np.nan_to_num(np.minimum(own, np.median(own)) * own / stir) * (moved < 0.25)
    best = np.argsort(-quality)[:AIMS]
    if d == 1 or not quality[best].all():
        return None
    return np.stack(np.broadcast_arrays(q + u, q, q), axis=2)[:, best]


def _aimed(head: Head, aims: Array, follow_up: Callable[[Array], Sample]) -> float:
    """Across the boundary the residual steps by v's error, and on it by the score's."""
    X = aims.reshape(-1, *aims.shape[2:])
    off, even, on = follow_up(X).residual.reshape(*aims.shape[:2], -1)
    q = aims[1, :, -1]
    u = aims[1, :, 0] - q
    size, loud = lengths(u) / np.sqrt(u.shape[1]), lengths(head.v.after(u))
    value = _ratio(norm(norms(on - off) / size), np.sqrt(AIMS) * head.v.norm)
    shift = 4 * norms(even - (on + off) / 2) / loud
    if np.median(shift) > 0.5:  # the boundary is elsewhere, by more than a weight can show
        return 1.0
    return max(value, _ratio(norm(shift), norm(size * _reach(q)) * head.strength))


def _reach(q: Array) -> Array:
    """How far a unit error in W, or in the bias if that is less, moves the key."""
    return np.asarray(np.minimum(lengths(q) / np.sqrt(q.shape[1]), 1))


def _ratio(residual: float, sensitivity: float) -> float:
    return residual / sensitivity if sensitivity else np.inf
