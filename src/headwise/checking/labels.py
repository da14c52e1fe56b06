"""The check from labels, on both sides of the decision boundary and very near it."""

from functools import partial

import numpy as np

from headwise.arrays import Array, norm, relative, rms
from headwise.checking.long_sequences import OUTLIERS, LongSequences, aimed_at_first
from headwise.checking.verdict import NOISE_SLACK, Check, Verdict, widened
from headwise.models.layer import Layer
from headwise.probing.labels import LabelFindings, label, straddle

POINTS = 40  # on the boundary, at each length
PAIRS = 6  # of long sequences on the two sides of the model's boundary, at each length
REDRAWS = 12  # each gives a pair an even chance of opposite labels
HALVINGS = 16  # on the model alone, so they cost no queries


def check_labels(
    layer: Layer, check: Check, findings: LabelFindings, uncertainties: Array
) -> Verdict:
    """The error is the model's output where the oracle's is zero, or has the other sign."""
    access, error = check.access, findings.noise
    access.ledger.expect(len(check.lengths) * POINTS * (findings.bits + 3))
    for n in check.lengths:
        wide = straddle(access, partial(findings.draw, length=n, rng=check.rng), POINTS)
        near = wide.narrowed(access, findings.bits)
        typical = np.concatenate([-layer(wide.below), layer(wide.above)])
        missed = np.concatenate([layer(near.below), layer(near.above), typical.clip(max=0)])
        error = max(error, relative(norm(missed), norm(typical)) if typical.any() else np.inf)
    # A fit to stored answers says nothing of a change since, so no misfit is put down to noise.
    slack = 1 if access.replay.stale else NOISE_SLACK
    short = check.verdict(error, widened(uncertainties, error / findings.noise, slack))
    long = LongSequences(layer, short, check)
    return short if short.objection else long.verdict(partial(_error_at, long, findings))


def _error_at(long: LongSequences, findings: LabelFindings, n: int) -> float:
    """Ask just outside the model's error, on both sides of its boundary.

    Wrong labels do not say how far off the model is, so its error is then infinite.
    """
    layer, domain = long.layer, long.check.domain

    def outputs(X: Array) -> Array:
        return layer(aimed_at_first(layer, X, domain))[:, 0]

    one, other = (findings.draw(PAIRS, n, long.check.rng) for _ in range(2))
    for _ in range(REDRAWS):
        alike = outputs(one) * outputs(other) > 0
        other[alike] = findings.draw(PAIRS, n, long.check.rng)[alike]
    accepted = (long.check.tol or 0) * rms(outputs(one))

    def clear(X: Array, signs: Array) -> Array:
        X = aimed_at_first(layer, X, domain)
        return np.asarray(signs * layer(X)[:, 0] > np.maximum(long.allowed(X), accepted))

    wrong = 0
    for near, far in ((one, other), (other, one)):
        signs = np.sign(outputs(near))
        for _ in range(HALVINGS):
            moved = clear(middle := (near + far) / 2, signs)[:, None, None]
            near, far = np.where(moved, middle, near), np.where(moved, far, middle)
        labels = label(long.check.access, aimed_at_first(layer, near, domain))
        wrong += np.sum(clear(near, signs) & (labels != (signs > 0)))
    return np.inf if wrong > OUTLIERS else 0.0
