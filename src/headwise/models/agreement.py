"""Whether a model agrees with another or with an oracle, given how well each of them is known."""

import math
from dataclasses import dataclass

import numpy as np

from headwise.models.attention import wrap
from headwise.models.base import Model
from headwise.models.comparison import Comparison, compare
from headwise.models.files import Stored
from headwise.models.kinds import restored
from headwise.models.rotary import LONGEST

EXACT = 1e-9  # the tolerance between models that carry no uncertainty, as in `equivalent`
PROMISE = 10  # a recovery is right to this many times its uncertainty
LOOSEST = 0.1  # the output error past which no noise excuses a model


@dataclass(frozen=True)
class Agreement:
    comparison: Comparison
    tolerances: list[float]  # for each matched head
    same: bool


def agreement(first: Stored, second: Stored, tol: float | None = None) -> Agreement:
    """Compare two models at the tolerance `tol`, or else at what their recoveries promise."""
    a, b = _through_readout(first, second), _through_readout(second, first)
    (heads_a, error_a), (heads_b, error_b) = _uncertainty(first), _uncertainty(second)

    def limit(uncertainty: float) -> float:
        return (PROMISE * uncertainty or EXACT) if tol is None else tol

    outputs = limit(error_a + error_b)
    # The skip is what the values leave unexplained, so it is as uncertain as they are.
    widest = limit(max([error_a + error_b, *heads_a, *heads_b]))
    longest = _longest_promised(first, second)
    found = compare(a, b, max_distance=longest)
    if found.unmatched:  # a recovery may merge heads that it cannot tell apart
        found = compare(a, b, widest, max_distance=longest)
    limits = [limit(heads_a[match.a] + heads_b[match.b]) for match in found.matched]
    same = (
        not found.differences
        and all(match.error <= most for match, most in zip(found.matched, limits, strict=True))
        and all(head.effect <= outputs and head.share <= widest for head in found.unmatched)
        and max(found.skip, found.offset, found.norm) <= widest
        and (a._output_gap(b) or 0) <= outputs
    )
    return Agreement(found, limits, bool(same))


def output_tolerance(stored: Stored, tol: float | None, noise: float = 1) -> float:
    """The largest output error at which a model agrees with an oracle of this relative noise.

    Sharp heads magnify the noise, so only half of the oracle's digits must match. With the noise
    left out, this is the most that any oracle would be allowed.
    """
    promised = PROMISE * _uncertainty(stored)[1]
    return max(promised, EXACT, min(math.sqrt(noise), LOOSEST)) if tol is None else tol


def _through_readout(stored: Stored, other: Stored) -> Model:
    """The model, projected as the other one was if that was recovered through a read-out."""
    own, readout = stored.notes.get("readout"), other.notes.get("readout")
    if readout is not None and own is not None and own != readout:
        raise ValueError("the two models were recovered through different read-outs (see --seed)")
    if readout is not None and own is None and len(readout) == stored.layer.outputs:
        return wrap(stored.layer.rounded.projected(np.array(readout)[:, None]))
    return restored(stored)


def _longest_promised(*models: Stored) -> int:
    """The longest distance at which every recovery among them was checked."""
    recoveries = (stored.notes.get("recovery") or {} for stored in models)
    lengths = [fields["checked_length"] for fields in recoveries if "checked_length" in fields]
    return int(min(lengths)) - 1 if lengths else LONGEST


def _uncertainty(stored: Stored) -> tuple[list[float], float]:
    """Each head's uncertainty, and the output error."""
    recovery = stored.notes.get("recovery")
    if recovery is None:
        return [0.0] * len(stored.layer.heads), 0.0
    return recovery["uncertainty"], recovery["error"]
