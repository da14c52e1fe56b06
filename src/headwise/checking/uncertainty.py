"""Each head's parameter error, estimated as held-out residual over sensitivity."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from headwise.arrays import EPSILON, Array, dots, lengths, norm, relative, safe_lengths, unit
from headwise.checking.aiming import AIMS, Aimer
from headwise.checking.cancellation import cancellation
from headwise.checking.sampling import Sample
from headwise.models.canonical import separation
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import rounding_gain, score_derivatives
from headwise.oracle.domain import Domain
from headwise.probing.findings import Findings

FARTHEST = 1e12  # past this radius a float64 token cannot be put on a boundary
DISTINCT = 1e-4  # for heads this far apart, float64 can work out what cancels
SAFETY = 2  # for estimates from so few queries


class FollowUp(NamedTuple):
    """A way to ask more queries, and the domain that they must lie in."""

    domain: Domain
    ask: Callable[[Array], Sample]


def uncertainty(
    layer: Layer,
    samples: list[Sample],
    findings: Findings,
    follow_up: FollowUp | None,
    rng: np.random.Generator,
    fitted: Array | None = None,
) -> Array:
    """The larger of two estimates for each head, since each is blind to something.

    Ordinary queries miss errors that cancel between heads. Aimed queries, on which one head
    alone moves, miss errors that leave its boundary in place. Where none can be aimed, the
    `fitted` standard errors say what may cancel, if there are any.
    """
    rounded = layer.rounded
    # Only the norms of a head's outputs matter here, so it may as well have few of them.
    slim = replace(rounded, heads=tuple(replace(h, v=h.v.narrowed) for h in rounded.heads))
    weights = [1 / findings.expected_noise(rounding_gain(rounded, sample.X)) for sample in samples]
    weights = [weight / max(map(np.max, weights)) for weight in weights]
    largest = follow_up.domain.largest_scale if follow_up else np.inf
    aimer, hidden = Aimer(slim, rng), cache(lambda: cancellation(rounded, largest, rng))
    result = []
    for h, (head, closest) in enumerate(zip(slim.heads, _closest(layer), strict=True)):
        estimate = max(
            _error_from_ordinary(head, rounded.heads[h].v, samples, weights),
            min(EPSILON, findings.noise),
        )
        if head.strength and estimate < 1:
            aims = _aims(aimer, h, closest, estimate) if follow_up else None
            if follow_up and aims is not None and follow_up.domain.contains(aims):
                # Near twins can still trade the size of their scores, which moves no boundary.
                estimate = max(estimate / closest, _error_from_aimed(head, aims, follow_up.ask))
            elif fitted is not None:
                estimate = max(estimate, fitted[h] / SAFETY)
            elif closest > DISTINCT:
                estimate *= hidden()[h]
            else:  # errors in nearly equal heads can cancel up to the third order
                estimate *= max(hidden()[h], max(closest, 1e-100) ** -3)
        result.append(SAFETY * estimate)
    return np.array(result)


def _aims(aimer: Aimer, h: int, closest: float, estimate: float) -> Array | None:
    # Far enough out to part the heads, but not so far that the error saturates a score.
    aims = aimer.aim(h, min(300 / closest, 0.1 / estimate, FARTHEST))
    if aims is None:  # keys can be far nearer in direction than in size
        return aimer.aim(h, min(3e4 / closest, 0.3 / estimate, FARTHEST))
    return aims


def _closest(layer: Layer) -> list[float]:
    """Each head's separation from its nearest neighbour, at most 1."""
    rounded, closest = layer.rounded.heads, [1.0] * len(layer.heads)
    for a, b in combinations(range(len(rounded)), 2):
        apart = separation(rounded[a], rounded[b])
        if apart < 1e-9:  # only then are the long numbers worth their time
            apart = separation(layer.heads[a], layer.heads[b])
        closest[a], closest[b] = min(closest[a], apart), min(closest[b], apart)
    return closest


def _error_from_ordinary(
    head: Head, v: Matrix, samples: list[Sample], weights: list[Array]
) -> float:
    """The error that this head would need, to be the cause of the whole residual.

    An error in its scores can cause only the part within the range of its value map `v`.
    """
    missed, within, by_value, by_scoring, by_size = [], [], [], [], []
    span = np.linalg.qr(v.factors[1].T)[0] if len(v.factors) == 2 else None
    for sample, weight in zip(samples, weights, strict=True):
        X, derivative = sample.X, score_derivatives(head, sample.X)
        u = X - X[:, -1:]
        by_key = np.sqrt(np.abs(np.sum((derivative @ derivative.mT) * (u @ u.mT), axis=(1, 2))))
        missed.append(weight * safe_lengths(sample.residual))
        within.append(missed[-1] if span is None else weight * safe_lengths(sample.residual @ span))
        by_value.append(weight * lengths(head.mean_token(X) - X[:, -1]))
        by_scoring.append(weight * by_key * _reach(X[:, -1]))
        # An error along the key moves no boundary, so where scores are sharp it shows far less.
        along = dots(u, unit(head.keys(X[:, -1]))[:, None]) * np.sqrt(u.shape[2])
        by_size.append(
            weight * lengths((derivative * along[..., None]).sum(axis=1)) * _reach(X[:, -1])
        )
    scoring = norm(np.concatenate(by_scoring))
    if head.strength:
        scoring = min(scoring, SAFETY * norm(np.concatenate(by_size)))  # this is the worst case
    residual, own = (norm(np.concatenate(x)) * np.sqrt(len(head.bias)) for x in (missed, within))
    return max(
        _ratio(residual, norm(np.concatenate(by_value)) * head.v.norm),
        relative(_ratio(own, scoring), head.strength),
    )


def _error_from_aimed(head: Head, aims: Array, follow_up: Callable[[Array], Sample]) -> float:
    """A head's error, from queries on both sides of its boundary and on it.

    Across the boundary the residual jumps by the error in v. On it, the score's error shows.
    """
    X = aims.reshape(-1, *aims.shape[2:])
    off, even, on = follow_up(X).residual.reshape(*aims.shape[:2], -1)
    q = aims[1, :, -1]
    u = aims[1, :, 0] - q
    size, value_size = lengths(u) / np.sqrt(u.shape[1]), lengths(head.v.after(u))
    value = _ratio(norm(safe_lengths(on - off) / size), np.sqrt(AIMS) * head.v.norm)
    shift = 4 * safe_lengths(even - (on + off) / 2) / value_size
    if np.median(shift) > 0.5:  # the boundary is elsewhere, by more than a weight can show
        return 1.0
    return max(value, _ratio(norm(shift), norm(size * _reach(q)) * head.strength))


def _reach(q: Array) -> Array:
    """How far a unit error in W, or in the bias if that is less, moves the key."""
    return np.asarray(np.minimum(lengths(q) / np.sqrt(q.shape[1]), 1))


def _ratio(residual: float, sensitivity: float) -> float:
    return residual / sensitivity if sensitivity else np.inf
