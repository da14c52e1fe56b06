"""A model's output error on fresh queries, and whether it may be called right."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headwise.arrays import EPSILON, Array, floats, norm, relative
from headwise.checking.aiming import AIMED_QUERIES
from headwise.checking.uncertainty import Sample, uncertainty
from headwise.models.canonical import has_twins
from headwise.models.layer import Layer
from headwise.models.precise import PreciseOracle
from headwise.models.response import rounding_gain, saturated, soft_inputs, softened
from headwise.oracle.calls import not_finite
from headwise.oracle.gateway import Gateway
from headwise.precision import working
from headwise.probing import LARGE, Findings

LENGTHS = (3, 8)  # two tokens cannot tell (W, v) from (−W, −v)
PLAIN = 8  # queries at each length and scale
SOFT = 5  # queries at each length for each head
LIMITED = 128  # queries at each length, where no others can be aimed
ORDINARY = 2  # far from a scale of one, heads can look alike that ordinary tokens tell apart
SATURATED = 0.8  # a head that is hard on this share of the sequences is barely tested by them
NOISE_SLACK = 10  # the probe's figure for the noise is rough, and is taken on softer scores
TWINS_SLACK = 2  # but twins in a false minimum miss by little more than the noise
UNKNOWN = 0.05  # past this, ten times a head's uncertainty is no useful bound on its error


@dataclass(frozen=True)
class Verdict:
    error: float
    uncertainty: Array
    objection: str | None


def check(
    layer: Layer,
    gateway: Gateway,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    fitted: Array | None = None,
) -> Verdict:
    """`fitted` holds the heads' uncertainties in a least-squares fit, if there was one."""
    lengths = [min(n, gateway.max_length or n) for n in LENGTHS]
    scales = (1, findings.scale, 8 * findings.scale)
    heads = layer.rounded.heads
    # The plain groups owe nothing to the model, so they also meet heads that it lacks.
    groups = [[s * rng.standard_normal((PLAIN, n, layer.dim)) for n in lengths] for s in scales]
    if (
        findings.large_scale > LARGE * findings.scale
    ):  # on those, the heads are lost beside the offset
        groups += [[np.hstack([findings.large_scale * X[:, :-1], X[:, -1:]]) for X in groups[0]]]
    groups += [[soft_inputs(head, SOFT, n, 2.0, rng) for n in lengths] for head in heads]
    gateway.expect(sum(len(X) for g in groups for X in g) + AIMED_QUERIES * len(heads))

    ask, sample = gateway.ask if layer.digits is None else gateway.ask_balls, sampler(layer)
    samples = []
    for parts in zip(*groups, strict=True):  # one batch for each length
        ordinary = ask(parts[0])
        gateway.spot_check_next("check")  # a replayed check is worth only what these confirm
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


def check_within(
    layer: Layer,
    gateway: Gateway,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
    draw: Callable[[int, int], Array],
    fit: Layer,
    uncertainties: Array,
) -> Verdict:
    """The check on limited inputs, which `draw` gives. `uncertainties` are from `fit`."""
    lengths = [min(n, gateway.max_length or n) for n in LENGTHS]
    gateway.expect(LIMITED * len(lengths))
    groups = [(X := draw(LIMITED, n), gateway.ask(X, extreme=True)) for n in lengths]
    if not 1 / ORDINARY <= findings.scale <= ORDINARY:
        X = gateway.domain.project(rng.standard_normal((LIMITED, lengths[0], layer.dim)))
        finite = ~not_finite(answers := gateway.ask_unchecked(X))
        groups.append((X[finite], answers[finite]))
    errors = [relative(norm(answers - layer.rounded(X)), norm(answers)) for X, answers in groups]
    # Noise can swamp the answers to these small tokens, so they judge the heads and not `error`.
    for head in fit.heads:
        if saturated(head, groups[0][0]).mean() > SATURATED:
            X = softened(head, draw(LIMITED // 4, lengths[0]))
            groups.append((X, gateway.ask(X, extreme=True)))
    misfits = [
        relative(norm(answers - fit(X)), norm(findings.expected(rounding_gain(fit, X))))
        for X, answers in groups
    ]
    uncertainties = widened(
        uncertainties, max(misfits), TWINS_SLACK if has_twins(fit) else NOISE_SLACK
    )
    return verdict(float(np.max([EPSILON, *errors])), uncertainties, findings.noise, tol)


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


def widened(uncertainties: Array, misfit: float, slack: float = NOISE_SLACK) -> Array:
    """A fit's own figures hold only if fresh answers miss by no more than their noise."""
    return uncertainties * max(1, misfit / slack)


def verdict(error: float, uncertainties: Array, noise: float, tol: float | None) -> Verdict:
    limit = min(noise ** (1 / 3), 0.1) if tol is None else tol
    objection = None
    if not error <= limit:
        objection = f"the model's outputs are off by {error:.1e}, and tol is {limit:.1e}"
    elif not np.all(uncertainties <= UNKNOWN):
        h = int(np.argmax(uncertainties))
        objection = (
            f"the answers do not confirm head {h}: its uncertainty is {uncertainties[h]:.1e}"
        )
    return Verdict(error, uncertainties, objection)
