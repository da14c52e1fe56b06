"""The check on fresh queries. The domain and the noise decide where it looks."""

from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from math import isqrt

import numpy as np

from headwise.arrays import Array
from headwise.checking.long_sequences import with_ties_and_long
from headwise.checking.refit import check_by_fit
from headwise.checking.residuals import check_by_residuals
from headwise.checking.sampling import Sample, sampler
from headwise.checking.short_tokens import is_wide, score_errors
from headwise.checking.uncertainty import SAFETY
from headwise.checking.verdict import Check, Verdict
from headwise.errors import Overflow
from headwise.least_squares.covariance import Fitted
from headwise.least_squares.matrix_free import refinable
from headwise.least_squares.size import too_large
from headwise.models.canonical import separation
from headwise.models.layer import Layer
from headwise.models.network import token_size
from headwise.precision import FLOAT_DIGITS
from headwise.probing.clipping import MODERATE, within_linear_range
from headwise.probing.findings import COARSEST, LARGE, Findings

WHOLE = 0.2  # only noise divides the values of a split head, so no fit is this sure of them
NARROW = "its heads can be confirmed only if there are two outputs for each"


def check_attention(layer: Layer, check: Check, fit: Fitted | None = None) -> Verdict:
    """Check on short sequences, then at sharp heads' ties, and then up to `max_length`.

    `fit` is a least-squares fit that has been made already. It is used only if it gave this layer.
    """
    check = replace(check, findings=check.findings.limited_to(layer.digits or FLOAT_DIGITS))
    if layer.rotary:
        found, within = check_by_steps(layer, check), check
    else:
        short, within = _check_short(layer, check, fit)
        found = with_ties_and_long(layer, short, within)
    # The check narrows the domain in any case, but below that size only where it must.
    entry = (
        within if within.domain.entry < MODERATE * check.findings.scale else check
    ).domain.entry
    return replace(found, input_limit=entry) if entry < np.inf else found


def check_by_steps(layer: Layer, check: Check) -> Verdict:
    """The check that needs only moderate tokens and no fit, and so takes every kind of head."""
    found, check = check_near(layer, check)
    return found if found.objection else with_far_scores(layer, found, check)


def check_near(layer: Layer, check: Check) -> tuple[Verdict, Check]:
    """Its uncertainties speak of short distances. The check that comes back keeps to its tokens."""
    if layer.heads and not is_wide(layer):
        return check.unconfirmed(len(layer.heads), NARROW), check
    findings = check.findings
    check = _up_to(check, 2 * np.clip(1, findings.scale, LARGE * findings.scale / 2))
    short = check_by_residuals(layer, replace(check, findings=replace(findings, large_scale=0)))
    return with_ties_and_long(layer, _unless_split(layer, short, findings), check), check


def with_far_scores(layer: Layer, found: Verdict, check: Check, effort: int = 1) -> Verdict:
    if not layer.rotary:
        return found

    def ask(X: Array) -> Sample:
        """An error in the last token's own answer would dwarf a far token's small weight."""
        whole, alone = (sampler(layer)(x, check.access.ask(x)) for x in (X, X[:, -1:]))
        return whole._replace(residual=whole.residual - alone.residual)

    far = isqrt(found.length - 1), found.length - 1
    errors = [SAFETY * score_errors(layer, check.domain, ask, check.rng, k, effort) for k in far]
    return replace(found, uncertainty=np.max([found.uncertainty, *errors], axis=0))


def _up_to(check: Check, scale: float) -> Check:
    """On tokens no longer than those with entries of this size."""
    domain = check.domain
    return check.within(replace(domain, norm=min(domain.norm, scale * np.sqrt(domain.dim))))


def _unless_split(layer: Layer, found: Verdict, findings: Findings, sure: float = 0) -> Verdict:
    """Noise can split a head in two. Heads with uncertainties below `sure` are no such halves."""
    if found.objection or not findings.coarse or layer.outputs == 1:
        return found
    for (a, one), (b, other) in combinations(enumerate(layer.rounded.heads), 2):
        both = found.uncertainty[[a, b]]
        if both.max() >= sure and separation(one, other) < 2 * both.sum():
            return found.refused(f"the answers do not tell head {a} from head {b}")
    return found


def _check_short(layer: Layer, check: Check, fit: Fitted | None) -> tuple[Verdict, Check]:
    """Check on large tokens too where they are allowed and informative, else on moderate ones.

    The check that comes back keeps to those tokens.
    """
    findings, replay = check.findings, check.access.replay
    fit = fit if fit and fit.errors.keys() >= set(layer.heads) else None
    can_fit = fit or not too_large(layer.dim, layer.outputs, len(layer.heads) - 1)
    # Noise on ordinary tokens is best averaged by a fit. Large ones escape it unless it grows too.
    noise = max(findings.precision, findings.ordinary_noise if can_fit else 0)
    # Fine answers repeat bit for bit only if the layer is the one that was fitted.
    outdated = replay.stale and not (replay.exact and noise <= COARSEST)
    if findings.allows_large(check.domain) and noise <= COARSEST:
        with suppress(Overflow):
            return check_by_residuals(layer, check, None if outdated else fit), check
    check = check.on(within_linear_range(check.access, findings, check.rng))
    if can_fit or (findings.coarse and refinable(layer)):
        found = check_by_fit(layer, check, fit, outdated)
        return _unless_split(layer, found, findings, WHOLE), check
    if findings.coarse:  # on sharper scores, the oracle's own rounding would be most of the error
        check = _up_to(check, max(findings.scale, token_size(layer.rounded)))
    return _unless_split(layer, check_by_residuals(layer, check), findings), check
