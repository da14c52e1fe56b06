"""The check of heads that a skip or an offset dwarfs, whose error then looks small."""

from dataclasses import replace

import numpy as np

from headwise.arrays import norm, relative
from headwise.checking.verdict import LENGTHS, NOISE_SLACK, UNKNOWN, Verdict, error_limit
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain
from headwise.oracle.access import Access
from headwise.probing.findings import Findings

ROWS = 16


def unless_heads_are_missed(
    layer: Layer,
    found: Verdict,
    access: Access,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
) -> Verdict:
    """Judge what the earlier tokens add to the last one's answer, which only heads can make."""
    if found.objection:
        return found
    limit = max(UNKNOWN, error_limit(findings.noise, tol))
    X = access.domain.sample(ROWS, LENGTHS[0], findings.scale, rng.spawn(1)[0])
    predicted = (whole := layer(X)) - layer(X[:, -1:])
    if found.error * norm(whole) < limit * norm(predicted):  # the error is small beside that too
        return found
    added = access.ask(X) - access.ask(X[:, -1:])
    missed = norm(added - predicted)
    noise = norm(findings.expected_noise(rounding_gain(layer, X)))
    if missed <= max(limit * norm(added), NOISE_SLACK * noise):
        return found
    share = relative(missed, norm(added))
    return replace(found, objection=f"the model misses {share:.0%} of what the heads add")
