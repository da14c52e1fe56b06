"""The check on fresh queries. The domain and the noise decide where it looks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from headwise.checking.long_sequences import LongSequences
from headwise.checking.refit import check_by_fit
from headwise.checking.residuals import check_by_residuals
from headwise.checking.sampling import sampler
from headwise.checking.ties import error_at_ties
from headwise.checking.verdict import Verdict
from headwise.errors import Overflow
from headwise.least_squares.covariance import Fitted
from headwise.least_squares.matrix_free import refinable
from headwise.least_squares.size import too_large
from headwise.models.layer import Layer
from headwise.models.network import token_size
from headwise.oracle.access import Access
from headwise.precision import FLOAT_DIGITS
from headwise.probing.clipping import within_linear_range
from headwise.probing.findings import COARSEST, LARGE, Findings


def check_attention(
    layer: Layer,
    access: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    fit: Fitted | None = None,
) -> Verdict:
    """Check on short sequences, then at sharp heads' ties, and then up to `max_length`.

    `fit` is a least-squares fit that has been made already. It is used only if it gave this layer.
    """
    findings, sample = findings.limited_to(layer.digits or FLOAT_DIGITS), sampler(layer)
    short, within = _check_short(layer, access, findings, tol, rng, fit)
    if not short.objection:
        short = short.with_error(error_at_ties(layer, sample, within, short.uncertainty, rng), tol)
    if short.objection:
        return short
    long = LongSequences(layer, within, findings, short, rng)
    return long.check(partial(long.error_at, sample), tol)


def _check_short(
    layer: Layer,
    access: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    fit: Fitted | None,
) -> tuple[Verdict, Access]:
    """Check on large tokens too where they are allowed and informative, else on moderate ones.

    The access that comes back keeps to those tokens.
    """
    fit = fit if fit and fit.errors.keys() >= set(layer.heads) else None
    can_fit = fit or not too_large(layer.dim, layer.outputs, len(layer.heads) - 1)
    # Noise on ordinary tokens is best averaged by a fit. Large ones escape it unless it grows too.
    noise = max(findings.precision, findings.ordinary_noise if can_fit else 0)
    if access.domain.largest_scale >= LARGE * findings.scale and noise <= COARSEST:
        # Answers this fine repeat bit for bit only if the layer is the one that was fitted.
        current = None if access.replay.stale and not access.replay.exact else fit
        with suppress(Overflow):
            return check_by_residuals(layer, access, findings, tol, rng, current), access
    moderate = within_linear_range(access, findings, rng)
    coarse = findings.precision > COARSEST
    if can_fit or (coarse and refinable(layer)):
        return check_by_fit(layer, moderate, findings, tol, rng, fit), moderate
    if coarse:  # on sharper scores, the oracle's own rounding would be most of the error
        radius = max(findings.scale, token_size(layer.rounded)) * np.sqrt(layer.dim)
        moderate = moderate.within(replace(moderate.domain, norm=min(moderate.domain.norm, radius)))
    return check_by_residuals(layer, moderate, findings, tol, rng), moderate
