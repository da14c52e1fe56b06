"""The check that estimates each head's uncertainty from the residuals on fresh queries."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import EPSILON, Array, floats, norm, relative
from headwise.checking.aiming import AIMED_QUERIES
from headwise.checking.uncertainty import Sample, uncertainty
from headwise.checking.verdict import LENGTHS, Verdict, verdict
from headwise.models.layer import Layer
from headwise.models.precise import PreciseOracle
from headwise.models.response import soft_inputs
from headwise.oracle.access import Access
from headwise.precision import working
from headwise.probing.findings import LARGE, Findings

PLAIN = 8  # queries at each length and scale
SOFT = 5  # queries at each length for each head


def check_by_residuals(
    layer: Layer,
    access: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    fitted: Array | None = None,
) -> Verdict:
    """`fitted` holds the heads' uncertainties in a least-squares fit, if there was one."""
    lengths = [access.domain.length(n) for n in LENGTHS]
    scales = (1, findings.scale, 8 * findings.scale)
    heads = layer.rounded.heads
    # The plain groups owe nothing to the model, so they also meet heads that it lacks.
    groups = [[s * rng.standard_normal((PLAIN, n, layer.dim)) for n in lengths] for s in scales]
    if (
        findings.large_scale > LARGE * findings.scale
    ):  # on those, the heads are lost beside the offset
        groups += [[np.hstack([findings.large_scale * X[:, :-1], X[:, -1:]]) for X in groups[0]]]
    groups += [[soft_inputs(head, SOFT, n, 2.0, rng) for n in lengths] for head in heads]
    access.ledger.expect(sum(len(X) for g in groups for X in g) + AIMED_QUERIES * len(heads))

    ask, sample = access.ask if layer.digits is None else access.ask_balls, sampler(layer)
    samples = []
    for parts in zip(*groups, strict=True):  # one batch for each length
        ordinary = ask(parts[0])
        access.replay.spot_check_next("check")  # a replayed check is worth only what these confirm
        answers = np.concatenate([ordinary, ask(np.concatenate(parts[1:]), extreme=True)])
        samples.append(sample(np.concatenate(parts), answers))
    labels = np.repeat(np.arange(len(groups)), [len(group[0]) for group in groups])
    return judge(
        layer,
        samples,
        labels,
        findings,
        tol,
        lambda X: sample(X, ask(X, extreme=True)),
        rng,
        fitted,
    )


def sampler(layer: Layer) -> Callable[[Array, Array], Sample]:
    """Sets answers against the model's. Residuals are small, so floats hold them well enough."""
    digits = layer.digits
    if digits is None:
        return lambda X, answers: Sample(X, floats(answers), floats(answers) - layer(X))
    precise = PreciseOracle(layer, digits, scalar=False)

    def sample(X: Array, answers: Array) -> Sample:
        predicted = precise.balls(X)
        with working(digits):
            return Sample(X, floats(answers), floats(answers - predicted))

    return sample


def judge(
    layer: Layer,
    samples: list[Sample],
    labels: Array,
    findings: Findings,
    tol: float | None,
    follow_up: Callable[[Array], Sample] | None,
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
    uncertainties = uncertainty(layer, samples, findings, follow_up, rng, fitted)
    return verdict(error, uncertainties, findings.noise, tol)
