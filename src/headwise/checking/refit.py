"""The check on moderate tokens, which takes each head's uncertainty from a least-squares fit."""

from dataclasses import replace

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative
from headwise.checking.verdict import LENGTHS, NOISE_SLACK, Verdict, verdict, widened
from headwise.least_squares.covariance import Fitted, with_uncertainty
from headwise.least_squares.descent import converged
from headwise.least_squares.samples import Samples
from headwise.least_squares.size import FINISHING, queries_for
from headwise.models.canonical import has_twins, separation
from headwise.models.layer import Layer, Matrix
from headwise.models.response import rounding_gain, saturated, softened
from headwise.oracle.access import Access
from headwise.oracle.calls import not_finite
from headwise.probing.findings import Findings

FRESH = 128  # queries at each length, where no others can be aimed
ORDINARY = 2  # far from a scale of one, heads can look alike that ordinary tokens tell apart
SATURATED = 0.8  # a head that is hard on this share of the sequences is barely tested by them
TWINS_SLACK = 2  # twins in a false minimum miss by little more than the noise


def check_by_fit(
    layer: Layer,
    access: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    fitted: Fitted | None,
) -> Verdict:
    """`fitted` is the fit that gave the layer. If there is none, one is made on new answers."""
    samples = Samples(access, findings, rng)
    if fitted:
        fit, uncertainties = fitted.layer, fitted.standard_errors(layer)
    else:
        fit, uncertainties = _refit(layer.rounded, samples, rng)
    lengths = [access.domain.length(n) for n in LENGTHS]
    access.ledger.expect(FRESH * len(lengths))
    groups = [(X := samples.draw(FRESH, n), access.ask(X, extreme=True)) for n in lengths]
    if not 1 / ORDINARY <= findings.scale <= ORDINARY:
        X = access.domain.sample(FRESH, lengths[0], 1, rng)
        finite = ~not_finite(answers := access.ask_unchecked(X))
        groups.append((X[finite], answers[finite]))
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
    return verdict(float(np.max([EPSILON, *errors])), uncertainties, findings.noise, tol)


def _refit(layer: Layer, samples: Samples, rng: np.random.Generator) -> tuple[Layer, Array]:
    """Refit from a model. Give the fit, and the larger of its standard errors and its distances."""
    dense = tuple(replace(head, W=Matrix(head.W.dense())) for head in layer.heads)
    data = samples.reweighted(layer, samples.at_least(queries_for(layer, len(dense), FINISHING)))
    fit = with_uncertainty(converged(replace(layer, heads=dense), data), data, rng)
    uncertainties = [
        max(
            error,
            separation(head, near),
            relative(norm(head.v.dense() - near.v.dense()), head.v.norm),
        )
        for head, (near, error) in zip(layer.heads, fit.errors.items(), strict=True)
    ]
    return fit.layer, np.array(uncertainties)
