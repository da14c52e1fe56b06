"""Each head's parameter error, estimated as held-out residual over sensitivity."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from headwise.arrays import EPSILON, Array, dots, lengths, norm, relative
from headwise.models.canonical import separation
from headwise.models.layer import Head, Layer
from headwise.models.response import pulls, query_scale, rounding_gain
from headwise.oracle.gateway import Gateway
from headwise.oracle.probe import Findings

AIMS = 8
SCORES = np.array([-12.0, 0, 12]) + np.log(2)  # off, even and on, against two copies of q
AIMED_QUERIES = AIMS * len(SCORES)
CANDIDATES = 8 * AIMS
SAFETY = 2  # for estimates from so few queries


@dataclass(frozen=True)
class Sample:
    X: Array
    residual: Array


def uncertainty(
    layer: Layer,
    samples: list[Sample],
    gateway: Gateway,
    findings: Findings,
    rng: np.random.Generator,
) -> Array:
    """The larger of two estimates for each head, since each is blind to something.

    Ordinary queries miss errors that cancel between heads. Aimed queries, on which one head
    alone moves, miss errors that leave its boundary in place.
    """
    weights = [1 / findings.expected(rounding_gain(layer, sample.X)) for sample in samples]
    result = []
    for head in layer.heads:
        others = [other for other in layer.heads if other is not head]
        estimate = max(_ordinary(head, samples, weights), EPSILON)
        if head.strength and estimate < 1:
            closest = min([1, *(separation(head, other) for other in others)])
            # Far enough out to part the heads, but not so far that the error saturates a score.
            radius = min(300 / closest, 0.1 / estimate)
            aims = _aim(head, others, radius, rng)
            if aims is None:
                # Two heads that move together share four moments, and errors in the first
                # three can cancel.
                estimate /= closest**3
            else:
                # Near twins can still trade the size of their scores, which moves no boundary.
                estimate = max(estimate / closest, _aimed(head, layer, aims, gateway))
        result.append(SAFETY * estimate)
    return np.array(result)


def _ordinary(head: Head, samples: list[Sample], weights: list[Array]) -> float:
    """The error that this head would need, to be the cause of the whole residual."""
    missed, by_value, by_scoring = [], [], []
    for sample, weight in zip(samples, weights, strict=True):
        X, pull = sample.X, pulls(head, sample.X)
        u = X - X[:, -1:]
        by_key = np.sqrt(np.abs(np.sum((pull @ pull.mT) * (u @ u.mT), axis=(1, 2))))
        missed.append(weight * lengths(sample.residual))
        by_value.append(weight * lengths(head.mean_token(X) - X[:, -1]))
        by_scoring.append(weight * by_key * _reach(X[:, -1]))
    residual = norm(np.concatenate(missed)) * np.sqrt(len(head.bias))
    return max(
        _ratio(residual, norm(np.concatenate(by_value)) * head.v.norm),
        relative(_ratio(residual, norm(np.concatenate(by_scoring))), head.strength),
    )


def _aim(head: Head, others: list[Head], radius: float, rng: np.random.Generator) -> Array | None:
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


def _aimed(head: Head, layer: Layer, aims: Array, gateway: Gateway) -> float:
    """Across the boundary the residual steps by v's error, and on it by the score's."""
    X = aims.reshape(-1, *aims.shape[2:])
    off, even, on = (gateway.ask(X, extreme=True) - layer(X)).reshape(*aims.shape[:2], -1)
    q = aims[1, :, -1]
    u = aims[1, :, 0] - q
    size, loud = lengths(u) / np.sqrt(layer.dim), lengths(head.v.after(u))
    value = _ratio(norm(lengths(on - off) / size), np.sqrt(AIMS) * head.v.norm)
    shift = 4 * lengths(even - (on + off) / 2) / loud
    if np.median(shift) > 0.5:  # the boundary is elsewhere, by more than a weight can show
        return 1.0
    return max(value, _ratio(norm(shift), norm(size * _reach(q)) * head.strength))


def _reach(q: Array) -> Array:
    """How far a unit error in W, or in the bias if that is less, moves the key."""
    return np.asarray(np.minimum(lengths(q) / np.sqrt(q.shape[1]), 1))


def _ratio(residual: float, sensitivity: float) -> float:
    return residual / sensitivity if sensitivity else np.inf
