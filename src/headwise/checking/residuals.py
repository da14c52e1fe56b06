"""The check that estimates each head's uncertainty from the residuals on fresh queries."""

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative
from headwise.checking.aiming import AIMED_QUERIES
from headwise.checking.sampling import Sample, sampler
from headwise.checking.short_tokens import errors_on_short_tokens, is_wide
from headwise.checking.uncertainty import SAFETY, FollowUp, uncertainty
from headwise.checking.verdict import Check, Verdict
from headwise.least_squares.covariance import Fitted
from headwise.models.layer import Layer
from headwise.models.response import soft_inputs
from headwise.probing.findings import LARGE, Findings

PLAIN = 8  # queries at each length and scale
SOFT = 5  # queries at each length for each head


def check_by_residuals(layer: Layer, check: Check, fit: Fitted | None = None) -> Verdict:
    """`fit` is the least-squares fit that gave the layer, if there was one."""
    access, findings, rng, heads = check.access, check.findings, check.rng, layer.rounded.heads
    domain, lengths, largest = check.domain, check.lengths, check.domain.largest_scale
    # The plain groups owe nothing to the model, so they also meet heads that it lacks.
    scales = (1, findings.scale, 8 * findings.scale)
    groups = [[domain.sample(PLAIN, n, scale, rng) for n in lengths] for scale in scales]
    if (large := findings.large_scale) > LARGE * findings.scale:  # an offset dwarfs the heads
        groups += [[np.hstack([large * X[:, :-1], X[:, -1:]]) for X in groups[0]]]
    groups += [[soft_inputs(head, SOFT, n, 2.0, rng, largest) for n in lengths] for head in heads]
    groups = [[domain.project(X) for X in group] for group in groups]
    access.ledger.expect(sum(len(X) for g in groups for X in g) + AIMED_QUERIES * len(heads))

    ask, sample = access.ask if layer.digits is None else access.ask_balls, sampler(layer)
    samples = []
    for parts in zip(*groups, strict=True):  # one batch for each length
        ordinary = ask(parts[0])
        access.replay.spot_check_next("check")  # these show a change that the probe does not
        answers = np.concatenate([ordinary, ask(np.concatenate(parts[1:]), extreme=True)])
        samples.append(sample(np.concatenate(parts), answers))
    labels = np.repeat(np.arange(len(groups)), [len(group[0]) for group in groups])
    follow_up = FollowUp(domain, lambda X: sample(X, ask(X, extreme=True)))
    fitted = fit.standard_errors(layer) if fit else None
    return judge(layer, samples, labels, findings, check.tol, follow_up, rng, fitted)


def judge(
    layer: Layer,
    samples: list[Sample],
    labels: Array,
    findings: Findings,
    tol: float | None,
    follow_up: FollowUp | None,
    rng: np.random.Generator,
    fitted: Array | None = None,
) -> Verdict:
    """The verdict on fresh samples, one for each length, whose rows are in the groups `labels`.

    `follow_up` asks more, if that can be done.
    """

    def group_error(group: int) -> float:
        rows = labels == group
        missed = norm(np.concatenate([sample.residual[rows] for sample in samples]))
        return relative(missed, norm(np.concatenate([sample.answers[rows] for sample in samples])))

    error = float(np.max([*map(group_error, np.unique(labels)), min(EPSILON, findings.noise)]))
    if follow_up and not findings.allows_large(follow_up.domain) and is_wide(layer):
        measured = errors_on_short_tokens(layer.rounded, *follow_up, rng)
        uncertainties = SAFETY * np.maximum(measured, min(EPSILON, findings.noise))
    else:
        uncertainties = uncertainty(layer, samples, findings, follow_up, rng, fitted)
    longest = max(sample.X.shape[1] for sample in samples)
    return Verdict(error, uncertainties, findings.noise, longest, tol)
