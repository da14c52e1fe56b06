"""The check on fresh queries. It imports no learner."""

from contextlib import suppress

import numpy as np

from headwise.checking.refit import check_by_fit
from headwise.checking.residuals import check_by_residuals
from headwise.checking.verdict import Verdict
from headwise.errors import Overflow
from headwise.least_squares.covariance import Fitted
from headwise.least_squares.samples import Samples
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.precision import FLOAT_DIGITS
from headwise.probing.findings import Findings


def check_attention(
    layer: Layer,
    access: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    fit: Fitted | None,
    samples: Samples | None,
) -> Verdict:
    findings = findings.limited_to(layer.digits or FLOAT_DIGITS)
    if access.domain.free and not samples:
        with suppress(Overflow):
            errors = fit.standard_errors(layer) if fit else None
            return check_by_residuals(layer, access, findings, tol, rng, errors)
    return check_by_fit(layer, access, findings, tol, rng, fit, samples)
