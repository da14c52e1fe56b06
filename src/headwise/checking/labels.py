"""The check from labels, on both sides of the decision boundary and very near it."""

from functools import partial

import numpy as np

from headwise.arrays import Array, norm, relative, rms
from headwise.checking.long_sequences import OUTLIERS, LongSequences, aimed_at_first
from headwise.checking.verdict import LENGTHS, NOISE_SLACK, Verdict, verdict, widened
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.precision import FLOAT_DIGITS
from headwise.probing.findings import Findings
from headwise.probing.labels import LabelFindings, label, straddle

POINTS = 40  # on the boundary, at each length
PAIRS = 6  # of long sequences on the two sides of the model's boundary, at each length
REDRAWS = 12  # each gives a pair an even chance of opposite labels
HALVINGS = 16  # on the model alone, so they cost no queries


def check_labels(
    layer: Layer,
    access: Access,
    findings: LabelFindings,
    tol: float | None,
    uncertainties: Array,
    rng: np.random.Generator,
) -> Verdict:
    """The error is the model's output where the oracle's is zero, or has the other sign."""
    access.ledger.expect(len(LENGTHS) * POINTS * (findings.bits + 3))
    error = findings.noise
    for n in LENGTHS:
        draw = partial(findings.draw, length=access.domain.length(n), rng=rng)
        wide = straddle(access, draw, POINTS)
        near = wide.narrowed(access, findings.bits)
        typical = np.concatenate([-layer(wide.below), layer(wide.above)])
        missed = np.concatenate([layer(near.below), layer(near.above), typical.clip(max=0)])
        error = max(error, relative(norm(missed), norm(typical)) if typical.any() else np.inf)
    # A fit to stored answers says nothing of a change since, so no misfit is put down to noise.
    slack = 1 if access.replay.stale else NOISE_SLACK
    uncertainties = widened(uncertainties, error / findings.noise, slack)
    short = verdict(error, uncertainties, findings.noise, access.domain.length(LENGTHS[-1]), tol)
    if short.objection:
        return short
    scalar = Findings.of_scalar(findings.scale, findings.noise, FLOAT_DIGITS)
    long = LongSequences(layer, access, scalar, short, rng)
    return long.check(partial(_error_at, long, findings, tol), tol)


def _error_at(long: LongSequences, findings: LabelFindings, tol: float | None, n: int) -> float:
    """Ask just outside the model's error, on both sides of its boundary.

    Wrong labels do not say how far off the model is, so its error is then infinite.
    """
    layer, domain = long.layer, long.access.domain

    def outputs(X: Array) -> Array:
        return layer(aimed_at_first(layer, X, domain))[:, 0]

    one, other = (findings.draw(PAIRS, n, long.rng) for _ in range(2))
    for _ in range(REDRAWS):
        alike = outputs(one) * outputs(other) > 0
        other[alike] = findings.draw(PAIRS, n, long.rng)[alike]
    accepted = (tol or 0) * rms(outputs(one))

    def clear(X: Array, signs: Array) -> Array:
        X = aimed_at_first(layer, X, domain)
        return np.asarray(signs * layer(X)[:, 0] > np.maximum(long.allowed(X), accepted))

    wrong = 0
    for near, far in ((one, other), (other, one)):
        signs = np.sign(outputs(near))
        for _ in range(HALVINGS):
            moved = clear(middle := (near + far) / 2, signs)[:, None, None]
            near, far = np.where(moved, middle, near), np.where(moved, far, middle)
        labels = label(long.access, aimed_at_first(layer, near, domain))
        wrong += np.sum(clear(near, signs) & (labels != (signs > 0)))
    return np.inf if wrong > OUTLIERS else 0.0
