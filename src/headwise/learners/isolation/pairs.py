"""The queries that isolation asks, and how scores are read from their answers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import logit

from headwise.arrays import Array, dots, rms
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences

SOFT = 4.0  # a score past this is read with over 14 times the noise, so it is asked again
ROUNDS = 12  # of asking again; each takes a step to about a tenth, or less


@dataclass(frozen=True)
class Pairs(Differences):
    """Answers to [q + u, q], less the answer to [q]:  g(u) = Σ_h (u·v_h) σ(u·k_h(q))."""

    @property
    def unit(self) -> float:
        """About the length of u that gives the probe's heads a score of one."""
        return float(self.findings.scale**2 / rms(self.q))

    @property
    def saturation(self) -> float:
        """A head whose score is past this is fully on or fully off."""
        return float(-np.log(self.findings.precision))

    @property
    def sharpness(self) -> float:
        """At a radius with scores this large, one head is soft at a time and still readable.

        Readings are off by about 1/sharpness from the other heads, and by precision × sharpness
        from rounding.
        """
        return float(min(self.findings.precision ** (-2 / 3) / 3, 1e7))

    @property
    def far(self) -> float:
        """A radius at which even a head far weaker than the rest is a step function."""
        return max(1e6 * self.sharpness * self.unit, 1e3 * self.findings.large_scale)


def share(part: Array, whole: Array) -> Array:
    """How much of the output `whole` is in `part`."""
    return np.asarray(dots(part, whole) / dots(whole, whole))


def score(weight: Array) -> Array:
    """The score that gives a token this weight against one other; ±14 if it is saturated."""
    return np.asarray(logit(np.clip(weight, 1e-6, 1 - 1e-6)))


def slopes(
    read: Callable[[Array, Array], Array], start: Array, first: Array | None = None
) -> Array:
    """How far each of a set of steps moves a score from `start`.

    `read(which, fraction)` gives the scores after that fraction of those steps, and `first`
    holds the scores after the whole steps, if they are known.
    """
    result, fraction = np.empty(len(start)), np.ones(len(start))
    which = np.arange(len(start))
    scores = read(which, fraction) if first is None else first
    for _ in range(ROUNDS):
        moved = scores - start[which]
        result[which] = moved / fraction[which]
        hard = np.abs(scores) > SOFT
        which = which[hard]
        if not len(which):
            return result
        fraction[which] /= np.maximum(np.abs(moved[hard]), 2)
        scores = read(which, fraction[which])
    raise Setback("a head's weight does not follow a softmax of linear scores")
