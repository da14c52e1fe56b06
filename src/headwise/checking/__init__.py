"""The check on fresh queries. The domain and the noise decide where it looks."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import combinations
from math import isqrt

import numpy as np

from headwise.arrays import Array
from headwise.checking.faint import unless_heads_are_missed
from headwise.checking.long_sequences import LongSequences
from headwise.checking.refit import check_by_fit
from headwise.checking.residuals import check_by_residuals
from headwise.checking.sampling import Sample, sampler
from headwise.checking.short_tokens import is_wide, score_errors
from headwise.checking.ties import error_at_ties
from headwise.checking.uncertainty import SAFETY
from headwise.checking.verdict import Verdict, unconfirmed, verdict
from headwise.errors import Overflow
from headwise.least_squares.covariance import Fitted
from headwise.least_squares.matrix_free import refinable
from headwise.least_squares.size import too_large
from headwise.models.canonical import separation
from headwise.models.layer import Layer
from headwise.models.network import token_size
from headwise.oracle.access import Access
from headwise.precision import FLOAT_DIGITS
from headwise.probing.clipping import MODERATE, within_linear_range
from headwise.probing.findings import COARSEST, LARGE, Findings

WHOLE = 0.2  # only noise divides the values of a split head, so no fit is this sure of them
NARROW = "its heads can be confirmed only if there are two outputs for each"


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
    findings = findings.limited_to(layer.digits or FLOAT_DIGITS)
    if layer.rotary:
        found, within = check_by_steps(layer, access, findings, tol, rng), access
    else:
        short, within = _check_short(layer, access, findings, tol, rng, fit)
        found = _check_ties_and_long(layer, short, within, findings, tol, rng)
    found = unless_heads_are_missed(layer.rounded, found, within, findings, tol, rng)
    # The check narrows the domain in any case, but below that size only where it must.
    entry = (within if within.domain.entry < MODERATE * findings.scale else access).domain.entry
    return replace(found, input_limit=entry) if entry < np.inf else found


def check_by_steps(
    layer: Layer, access: Access, findings: Findings, tol: float | None, rng: np.random.Generator
) -> Verdict:
    """The check that needs only moderate tokens and no fit, and so takes every kind of head."""
    if layer.heads and not is_wide(layer):
        return unconfirmed(len(layer.heads), np.inf, findings.noise, NARROW)
    radius = min(
        access.domain.norm,
        2 * np.clip(1, findings.scale, LARGE * findings.scale / 2) * np.sqrt(layer.dim),
    )
    access = access.within(replace(access.domain, norm=radius))
    short = check_by_residuals(layer, access, replace(findings, large_scale=0), tol, rng)
    short = _unless_split(layer, short, findings)
    found = _check_ties_and_long(layer, short, access, findings, tol, rng)
    if found.objection or not layer.rotary:
        return found

    def ask(X: Array) -> Sample:
        """An error in the last token's own answer would dwarf a far token's small weight."""
        whole, alone = (sampler(layer)(x, access.ask(x)) for x in (X, X[:, -1:]))
        return whole._replace(residual=whole.residual - alone.residual)

    far = found.length - 1
    errors = [SAFETY * score_errors(layer, access.domain, ask, rng, k) for k in (isqrt(far), far)]
    widest = np.max([found.uncertainty, *errors], axis=0)
    return verdict(found.error, widest, found.noise, found.length, tol)


def _check_ties_and_long(
    layer: Layer,
    short: Verdict,
    within: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
) -> Verdict:
    sample = sampler(layer)
    if not short.objection:
        short = short.with_error(error_at_ties(layer, sample, within, short.uncertainty, rng), tol)
    if short.objection:
        return short
    long = LongSequences(layer, within, findings, short, rng)
    return long.check(partial(long.error_at, sample), tol)


def _unless_split(layer: Layer, found: Verdict, findings: Findings, sure: float = 0) -> Verdict:
    """Noise can split a head in two. Heads with uncertainties below `sure` are no such halves."""
    if found.objection or findings.precision <= COARSEST or layer.outputs == 1:
        return found
    for (a, one), (b, other) in combinations(enumerate(layer.rounded.heads), 2):
        both = found.uncertainty[[a, b]]
        if both.max() >= sure and separation(one, other) < 2 * both.sum():
            return replace(found, objection=f"the answers do not tell head {a} from head {b}")
    return found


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
    # Fine answers repeat bit for bit only if the layer is the one that was fitted.
    outdated = access.replay.stale and not (access.replay.exact and noise <= COARSEST)
    if access.domain.largest_scale >= LARGE * findings.scale and noise <= COARSEST:
        current = None if outdated else fit
        with suppress(Overflow):
            return check_by_residuals(layer, access, findings, tol, rng, current), access
    moderate = within_linear_range(access, findings, rng)
    coarse = findings.precision > COARSEST
    if can_fit or (coarse and refinable(layer)):
        found = check_by_fit(layer, moderate, findings, tol, rng, fit, outdated)
        return _unless_split(layer, found, findings, WHOLE), moderate
    if coarse:  # on sharper scores, the oracle's own rounding would be most of the error
        radius = max(findings.scale, token_size(layer.rounded)) * np.sqrt(layer.dim)
        moderate = moderate.within(replace(moderate.domain, norm=min(moderate.domain.norm, radius)))
    found = check_by_residuals(layer, moderate, findings, tol, rng)
    return _unless_split(layer, found, findings), moderate
