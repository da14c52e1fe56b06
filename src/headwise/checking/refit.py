"""The check on moderate tokens, which takes each head's uncertainty from a least-squares fit."""

from dataclasses import replace

import numpy as np

from headwise.arrays import EPSILON, Array, lengths, norm, relative
from headwise.checking.sampling import sampler
from headwise.checking.short_tokens import score_errors
from headwise.checking.twins import twin_errors
from headwise.checking.verdict import NOISE_SLACK, UNKNOWN, Check, Verdict, widened
from headwise.least_squares.covariance import SAFETY, Fitted, with_uncertainty
from headwise.least_squares.dense import converged
from headwise.least_squares.matrix_free import refined, stepped
from headwise.least_squares.samples import Samples
from headwise.least_squares.size import FINISHING, queries_for, too_large
from headwise.models.canonical import has_twins, separation
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import rounding_gain, saturated, soft_inputs, softened
from headwise.oracle.calls import not_finite
from headwise.oracle.domain import Domain

FRESH = 128  # queries at each length, where no others can be aimed
ORDINARY = 2  # far from a scale of one, heads can look alike that ordinary tokens tell apart
SATURATED = 0.8  # a head that is hard on this share of the sequences is barely tested by them
SPREADS = (0.5, 2, 8)  # of scores, from nearly uniform attention to nearly hard
FRESH_DIVISOR = 8  # a fit on an eighth of the answers sees a change of ten uncertainties at 7 sigma
TWINS_SLACK = 2  # twins in a false minimum miss by little more than the noise
BETTER = 3  # a model that misses by this many times what its refit does is wrong, not noisy


def check_by_fit(layer: Layer, check: Check, fitted: Fitted | None, outdated: bool) -> Verdict:
    """`fitted` gave the layer. If it is None or may be `outdated`, new answers are fitted."""
    access, findings, rng, lengths = check.access, check.findings, check.rng, check.lengths
    samples = Samples(access, findings, rng)
    if fitted and outdated:
        fit, uncertainties = _refit_afresh(layer, samples, access.ledger.by_stage["learn"], rng)
    elif fitted:
        fit, uncertainties = fitted.layer, fitted.standard_errors(layer)
    elif too_large(layer.dim, layer.outputs, len(layer.heads) - 1):
        fit, uncertainties = _refit_without_covariance(layer.rounded, check)
    else:
        fit, uncertainties = _refit(layer.rounded, samples, rng)
    access.ledger.expect(FRESH * len(lengths))
    groups = [(X := samples.draw(FRESH, n), access.ask(X, extreme=True)) for n in lengths]
    if not 1 / ORDINARY <= findings.scale <= ORDINARY:
        X = access.domain.sample(FRESH, lengths[0], 1, rng)
        finite = ~not_finite(answers := access.ask_unchecked(X))
        groups.append((X[finite], answers[finite]))
    if layer.dim == 1:  # heads differ in sharpness alone, so a merger shows only where it is soft
        groups += [(X, access.ask(X, extreme=True)) for X in _soft(fit, access.domain, rng)]
    errors = [relative(norm(answers - layer.rounded(X)), norm(answers)) for X, answers in groups]
    # Noise can swamp the answers to these small tokens, so they judge the heads and not `error`.
    for head in fit.heads:
        if saturated(head, groups[0][0]).mean() > SATURATED:
            X = softened(head, samples.draw(FRESH // 4, lengths[0]))
            groups.append((X, access.ask(X, extreme=True)))
    misfits = [
        relative(norm(answers - fit(X)), norm(findings.expected_noise(rounding_gain(fit, X))))
        for X, answers in groups
    ]
    uncertainties = widened(
        uncertainties, max(misfits), TWINS_SLACK if has_twins(fit) else NOISE_SLACK
    )
    found = check.verdict(float(np.max([EPSILON, *errors])), uncertainties)
    hidden = _error_beside_offset(layer.rounded, fit, *groups[0])
    if not found.objection and hidden > max(UNKNOWN, found.limit):
        objection = f"the model's outputs are off by {hidden:.1e} of their size without the offset"
        return found.refused(objection)
    return found


def _error_beside_offset(layer: Layer, fit: Layer, X: Array, answers: Array) -> float:
    """The error that a large offset makes look small, or zero if the fit does little better."""
    missed = norm(answers - layer(X))
    if missed <= BETTER * norm(answers - fit(X)):
        return 0.0
    return relative(missed, norm(answers - fit.offset))


def _soft(layer: Layer, domain: Domain, rng: np.random.Generator) -> list[Array]:
    return [
        domain.project(soft_inputs(head, FRESH // 4, 3, spread, rng, domain.largest_scale))
        for head in layer.heads
        for spread in SPREADS
    ]


def _refit_afresh(
    layer: Layer, samples: Samples, learned_from: int, rng: np.random.Generator
) -> tuple[Layer, Array]:
    """Refit a model whose own fit rests on stored answers, which may be an older layer's."""
    count = learned_from // FRESH_DIVISOR
    while True:
        fit, uncertainties = _refit(layer, samples, rng, count)
        if np.all(uncertainties <= UNKNOWN) or count >= learned_from:
            return fit, uncertainties
        count = 2 * count + 1


def _refit(
    layer: Layer, samples: Samples, rng: np.random.Generator, least: int = 0
) -> tuple[Layer, Array]:
    """Refit from a model. Give the fit, and the larger of its standard errors and its distances."""
    dense = tuple(replace(head, W=Matrix(head.W.dense())) for head in layer.heads)
    count = max(least, queries_for(layer, len(dense), FINISHING))
    data = samples.reweighted(layer, samples.at_least(count))
    fit = with_uncertainty(converged(replace(layer, heads=dense), data), data, rng)
    return fit.layer, np.maximum(list(fit.errors.values()), _distances(layer, fit.layer))


def _refit_without_covariance(layer: Layer, check: Check) -> tuple[Layer, Array]:
    """The fit has its own error, from other answers, so its distance errs on the safe side.

    But it moves no W that is zero, and barely moves saturated heads or the gap between twins.
    """
    access, rng = check.access, check.rng
    fit, data = refined(layer, access, check.findings, rng)
    # On a sharp head every step may overshoot, so that the fit stays put. One more step shows that.
    further = stepped(fit, data, data.residual(fit))
    distances = [_distances(layer, near) for near in (fit, further)]
    errors = np.max([*distances, twin_errors(fit, data)], axis=0)
    X = data.X[np.argsort(lengths(data.X).sum(axis=1))[-FRESH:]]  # those that show W best
    untested = [not x.strength or saturated(x, X).mean() > SATURATED for x in layer.heads]
    if any(untested):
        sample = sampler(layer)
        scores = score_errors(layer, access.domain, lambda X: sample(X, access.ask(X)), rng)
        # Scores that show behind a W of zero may be those of several faint heads, merged.
        uniform = np.array([not head.strength for head in layer.heads])
        scores[uniform & (SAFETY * scores > UNKNOWN)] = np.inf
        errors = np.maximum(errors, np.where(untested, scores, 0))
    return fit, SAFETY * errors


def _distances(layer: Layer, near: Layer) -> Array:
    """How far each head has moved, in its scores or its values."""
    return np.array(
        [
            max(separation(a, b), relative(norm(a.v.dense() - b.v.dense()), a.v.norm))
            for a, b in zip(layer.heads, near.heads, strict=True)
        ]
    )
