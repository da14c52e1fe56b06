"""Patterns: steps in the span of the keys, which turn chosen heads on and the others off."""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr
from scipy.special import expit

from headwise.arrays import Array, lengths, norm, svd, unit
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.learners.separation.slices import Keys

SATURATED = 12.0  # a score that turns a head fully on or off
OPPOSED = 6  # steps that also go the other way, whose mean is a reading at the pattern itself
SHARE = 0.7  # of the room, for a pattern and for a step at right angles to it
PARALLEL = 1e-3  # keys within about this angle are turned together, or within their own error


def directions(keys: Array, precision: float) -> tuple[Array, Array]:
    """Rows that each move along one key by one unit and along no other; and a basis of the rest."""
    left, sizes, rows = svd(unit(keys), full_matrices=True)
    rank = int(np.sum(sizes > max(PARALLEL, precision) * sizes[0]))
    return left[:, :rank] / sizes[:rank] @ rows[:rank], rows[rank:]


def distinct_lengths(keys: Array, dual: Array) -> Array:
    """The length of the part of each key that is at right angles to the others."""
    return np.asarray(lengths(keys) / lengths(dual).clip(min=1) + 1e-100)


def centring(keys: Keys, longest: float, precision: float) -> Array:
    """A step no longer than this, which undoes the shifts that leave a head far from turning."""
    excess = keys.shifts - keys.shifts.clip(-1, 0)
    step = -(excess / lengths(keys.vectors).clip(min=1e-100)).clip(-longest, longest)
    step = step @ directions(keys.vectors, precision)[0]
    return np.asarray(step / max(1, norm(step) / longest))


@dataclass(frozen=True)
class Patterns:
    g: Differences
    keys: Array  # (H, d)
    shifts: Array  # (H,)
    dual: Array  # (H, d): from `directions`
    longest: float  # the length that a pattern, and a step from it, may each have

    def weights(self, patterns: Array) -> Array:
        """Each head's attention to q + pattern, (patterns, H)."""
        return np.asarray(expit(patterns @ self.keys.T + self.shifts))

    def scoring(self, scores: Array) -> Array:
        """Patterns that give the heads these scores, or less where a head is too faint."""
        scores = scores - self.shifts
        most = self.longest * np.abs(unit(scores))
        reach = np.minimum(np.abs(scores) / lengths(self.keys).clip(min=1e-100), most)
        steps = (np.sign(scores) * reach) @ self.dual
        steps /= np.maximum(1, lengths(steps) / self.longest)[:, None]
        return SHARE * self.g.fitting(steps / SHARE)

    def turning_on(self, on: Array) -> Array:
        """`on` is boolean, (patterns, H)."""
        return self.scoring(np.where(on, SATURATED, -SATURATED))

    def most_distinct(self) -> Array:
        """H patterns whose weights differ most. At best each turns one head on, alone."""
        H = len(self.keys)
        alone = self.turning_on(np.eye(H, dtype=bool))
        if np.abs(self.weights(alone) - np.eye(H)).max() < 0.1:
            return alone
        sizes = np.geomspace(0.3, SATURATED, 20 * H)[:, None]
        options = np.vstack([alone, self.scoring(sizes * self.g.rng.standard_normal((20 * H, H)))])
        chosen = options[qr(self.weights(options).T, mode="r", pivoting=True)[1][:H]]
        if np.linalg.cond(self.weights(chosen)) * self.g.findings.precision > 0.3:
            raise Setback("some heads are too alike, or too faint, to be turned on one at a time")
        return np.asarray(chosen)

    def slopes(self, patterns: Array, directions: Array) -> Array:
        """Of the answers at each pattern, along unit directions that no head scores.

        The shape is (patterns, directions, k).
        """
        g, steps = self.g, self.longest * np.vstack([directions, -directions[:OPPOSED]])
        steps *= min(g.access.domain.room(g.q + x, steps).min() for x in patterns)
        forth, back = np.split(np.array([g(x + steps) for x in patterns]), [len(directions)], 1)
        start = (forth[:, : back.shape[1]] + back).mean(axis=1, keepdims=True) / 2
        return np.asarray((forth - start) / norm(steps[0]))

    def slopes_by_head(self, patterns: Array, directions: Array) -> Array:
        """From H patterns, each head's own values along the directions: (H, directions, k)."""
        return np.tensordot(
            np.linalg.inv(self.weights(patterns)), self.slopes(patterns, directions), 1
        )
