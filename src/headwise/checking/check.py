"""A model's output error on fresh queries, and whether it may be called right."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative
from headwise.checking.uncertainty import AIMED_QUERIES, Sample, uncertainty
from headwise.models.layer import Layer
from headwise.models.response import soft_inputs
from headwise.oracle.gateway import Gateway
from headwise.oracle.probe import Findings

LENGTHS = (3, 8)  # two tokens cannot tell (W, v) from (−W, −v)
PLAIN = 8  # queries at each length and scale
SOFT = 5  # queries at each length for each head
UNKNOWN = 0.05  # past this, ten times a head's uncertainty is no useful bound on its error


@dataclass(frozen=True)
class Verdict:
    error: float
    uncertainty: Array
    objection: str | None


def check(
    layer: Layer, gateway: Gateway, findings: Findings, tol: float | None, rng: np.random.Generator
) -> Verdict:
    lengths = [min(n, gateway.max_length or n) for n in LENGTHS]
    scales = (1, findings.scale, 8 * findings.scale)
    # The plain groups owe nothing to the model, so they also meet heads that it lacks.
    groups = [[s * rng.standard_normal((PLAIN, n, layer.dim)) for n in lengths] for s in scales]
    groups += [[soft_inputs(head, SOFT, n, 2.0, rng) for n in lengths] for head in layer.heads]
    gateway.expect(sum(len(X) for g in groups for X in g) + AIMED_QUERIES * len(layer.heads))

    samples, error = [], EPSILON
    for number, group in enumerate(groups):
        answers = [gateway.ask(X, extreme=number > 0) for X in group]
        fresh = [Sample(X, y - layer(X)) for X, y in zip(group, answers, strict=True)]
        missed = norm(np.concatenate([sample.residual for sample in fresh]))
        error = max(error, relative(missed, norm(np.concatenate(answers))))
        samples += fresh
    spread = uncertainty(layer, samples, gateway, findings, rng)

    limit = min(findings.noise ** (1 / 3), 0.1) if tol is None else tol
    objection = None
    if not error <= limit:
        objection = f"the model's outputs are off by {error:.1e}, and tol is {limit:.1e}"
    elif not np.all(spread <= UNKNOWN):
        h = int(np.argmax(spread))
        objection = f"the answers do not confirm head {h}: its uncertainty is {spread[h]:.1e}"
    return Verdict(error, spread, objection)
