"""How closely a method's heads and units match the target's."""

import math
from collections.abc import Sequence

import numpy as np

from headwise.auditing.rows import NEARLY
from headwise.models.attention import wrap
from headwise.models.base import Model, attention_of
from headwise.models.block import Block
from headwise.models.comparison import Match, compare
from headwise.models.layer import Layer
from headwise.recovery.result import Recovery

FAINT = 1e-3  # a singular value below this share of the largest adds no rank


def head_errors(found: Model, true: Model) -> list[float]:
    return [float(match.error) for match in _matches(found, true)]


def estimated_errors(result: Recovery, reference: Recovery | None) -> list[float]:
    """Where the weights cannot be read: against the reference, or else by the check's estimates."""
    if result is reference or not (reference and reference.model.heads):
        return [float(x) for x in result.uncertainty if np.isfinite(x)]
    # The reference is itself known no better than its uncertainty, unless that is too rough to use.
    known = np.where(reference.uncertainty < NEARLY, reference.uncertainty, 0)
    return [float(max(x.error, known[x.b])) for x in _matches(result.model, reference.model)]


def exposed_units(result: Recovery, truth: Block | None) -> int:
    """By the true weights where they can be read, and else by the check's estimates."""
    errors = (
        [x.error for x in compare(result.model, truth).units] if truth else result.unit_uncertainty
    )
    return int(np.sum(np.array(errors, float) < NEARLY))


def merit(errors: Sequence[float]) -> tuple[int, float]:
    """Larger for more heads exposed, and then for a closer best head."""
    return sum(error < NEARLY for error in errors), -min(errors, default=math.inf)


def free_parameters(layer: Layer) -> int:
    """The numbers that it takes to give each head's W and v, at their ranks."""
    count = 0
    for matrix in (x for head in layer.heads for x in (head.W, head.v)):
        values = matrix.singular_values()
        rank = int((values > FAINT * values.max(initial=0)).sum())
        count += rank * (sum(matrix.shape) - rank)
    return count


def _matches(found: Model, true: Model) -> tuple[Match, ...]:
    # A rotary head has leaked even if its angles are too rough to carry it far.
    return compare(wrap(attention_of(found)), true, max_distance=0).matched
