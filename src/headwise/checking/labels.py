"""The check from labels, on both sides of the decision boundary and very near it."""

from functools import partial

import numpy as np

from headwise.arrays import Array, norm, relative
from headwise.checking.verdict import LENGTHS, Verdict, verdict, widened
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.probing.labels import LabelFindings, straddle

POINTS = 40  # on the boundary, at each length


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
    return verdict(error, widened(uncertainties, error / findings.noise), findings.noise, tol)
