"""The check of heads that a skip or an offset dwarfs, whose error then looks small."""

from dataclasses import replace

from headwise.arrays import norm, relative, rms
from headwise.checking.verdict import LENGTHS, UNKNOWN, Check, Verdict
from headwise.models.layer import Layer
from headwise.probing import measure

ROWS = 16
CLEAR = 5  # times the noise of one answer, which two of them miss by 1.4 times


def unless_heads_are_missed(layer: Layer, found: Verdict, check: Check) -> Verdict:
    """Judge what the earlier tokens add to the last one's answer, which only heads can make.

    `check` has the oracle as it is, with no view.
    """
    if found.objection:
        return found
    layer, limit, rng = layer.rounded, max(UNKNOWN, found.limit), check.rng.spawn(1)[0]
    access = check.within(
        replace(check.domain, entry=found.input_limit or check.domain.entry)
    ).access
    X = access.domain.sample(ROWS, LENGTHS[0], check.findings.scale, rng)
    predicted = (whole := layer(X)) - layer(X[:, -1:])
    if found.error * norm(whole) < limit * norm(predicted):  # the error is small beside that too
        return found
    added = access.ask(X) - access.ask(X[:, -1:])
    missed = rms(added - predicted)
    if missed <= max(limit * rms(added), CLEAR * check.findings.noise * rms(whole)):
        return found
    if missed <= CLEAR * measure.noise(access, X[:4], rng):  # the probe's figure may be a view's
        return found
    return found.refused(
        f"the model misses {relative(missed, rms(added)):.0%} of what the heads add"
    )
