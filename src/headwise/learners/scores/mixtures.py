"""With wide outputs nothing need be saturated: an answer is a known mix of the attention weights.

For [q + u_1, ..., q + u_m, q], less the answer to [q], that is Σ_h Σ_i weight[h, i] · u_i v_h.
If those H·m vectors are independent, one query gives H·m scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np
from scipy.linalg.lapack import dtrtri

from headwise.arrays import Array, lengths, norm
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.effort import budget, goal
from headwise.models.matrix import Matrix

SIZES = (32, 24, 16, 12, 8, 4, 2, 1)  # tokens beside q: more save queries, and cost accuracy
WORST = 300  # the most that reading a weight may amplify the noise
MIXED_SPREAD = 0.6  # the RMS score that the strongest head being read should have
PILOT = 4  # groups, and steps, that set the scales
ROUNDS = 12  # of asking again with a shorter step
HARD = 6.0  # a score past this starves the other tokens of weight, so the query is asked again
RANGE = 3  # how far below the strongest head the goal should still be met
LOSS = 3 / MIXED_SPREAD  # from the noise in a score to the error in W, with few rows to spare
OVERLAP = "the heads' values overlap too much to be told apart in one answer"


@dataclass(frozen=True)
class Mixer:
    """Reads scores for groups of m rows of a basis. The last group wraps round to the first."""

    g: Differences
    values: Sequence[Matrix]
    dual: Array  # (d, d): the inverse of that basis
    rows: Array  # (groups, m, d): the steps u that are sent, which are those rows after `_simplex`
    unmix: Array  # (groups, k, H·m): from an answer to the weights
    noise: float  # expected in a score

    @cached_property
    def spans(self) -> Array:
        """Orthonormal columns that span the answers to each group."""
        return np.asarray(
            self.unmix @ np.linalg.inv(np.linalg.cholesky(self.unmix.mT @ self.unmix)).mT
        )

    def scores(self, groups: Array, last: Array, size: float) -> Array:
        """size · u·k_h(q) for each group's rows u and each last token q: (groups, q, H, m)."""
        _, m, d = self.rows.shape
        alone, count = self.g.alone(last), max(1, self.g.access.chunk(m + 1) // len(last))
        shares = np.empty((len(groups), len(last), self.unmix.shape[2]))
        for at in range(0, len(groups), count):
            u = size * self.rows[some := groups[at : at + count], None]
            X = np.empty((len(u), len(last), m + 1, d))
            X[:, :, m] = last
            np.add(u, last[:, None], out=X[:, :, :m])
            for i, (group, answers) in enumerate(zip(some, self.g.ask(X), strict=True)):
                shares[at + i] = (answers - alone) @ self.unmix[group]
        shares = shares.reshape(len(groups), len(last), -1, m) / size
        own = 1 - shares.sum(axis=3, keepdims=True)
        return np.asarray(np.log(shares.clip(min=1e-9) / own.clip(min=1e-9)) @ _simplex(m, -1))

    def moves(self, groups: Array, steps: Array, size: float, start: Array, heads: Array) -> Array:
        """How far the scores move from `start`, at q = 0, by each step: (heads, rows, steps)."""
        start = start[groups][:, :, heads]
        limit = float(np.clip(-np.log(5 * self.noise), 3, HARD))  # so that weights clear the noise

        def saturated(scores: Array, start: Array) -> Array:
            far = (np.abs(scores) > limit) & (np.abs(scores - start) > limit / 3)
            return np.asarray(far.any(axis=(-2, -1)))

        scores = self.scores(groups, steps, size)[:, :, heads]
        moved, hard, fraction = scores - start, saturated(scores, start), 1.0
        for _ in range(ROUNDS):
            fraction /= 3
            for i in np.flatnonzero(hard.any(axis=1)):
                again = self.scores(groups[i : i + 1], fraction * steps[hard[i]], size)[0][:, heads]
                moved[i, hard[i]] = (again - start[i]) / fraction
                hard[i, hard[i]] = saturated(again, start[i])
        return np.asarray(moved.transpose(2, 0, 3, 1).reshape(len(heads), -1, len(steps)))


def find_mixer(
    g: Differences,
    values: Sequence[Matrix],
    basis: Array,
    dual: Array,
    most: int = SIZES[0],
    noise_factor: float = 1,
    least: float = 0,
) -> Mixer | None:
    """A mixer whose tokens these value maps keep apart, if there is one.

    It has the most tokens that meet the goal, or else the fewest that read W within the budget.
    The noise is `noise_factor` times what the steps alone would cause. Fewer tokens than `least`
    cost too many queries, and are the last resort.
    """
    k, rank = g.linear.shape[1], min(v.width for v in values)
    longest = min(max(1, rank // 2), g.access.domain.length(most + 1) - 1)
    sizes = [m for m in SIZES if m <= longest and (2 * m * len(values) <= k or m == 1)]
    carried = np.stack([v.after(basis) for v in values], axis=1)
    # The noise in each output, for steps of length one.
    level = noise_factor * g.findings.precision * norm(carried) / np.sqrt(len(basis) * k)

    def mixer(m: int, groups: int) -> Mixer | None:
        which = np.resize(np.arange(len(basis)), (groups, m))
        parts = (_simplex(m) @ carried[which].swapaxes(1, 2)).reshape(groups, -1, k)
        scales = lengths(parts)[..., None].clip(min=1e-150)
        parts /= scales
        try:
            inverse = np.array([_inverse(gram) for gram in parts @ parts.mT])
        except np.linalg.LinAlgError:
            return None
        gains = np.abs(inverse.diagonal(axis1=1, axis2=2))
        if not gains.max() < WORST**2:
            return None
        variance = (gains / scales[..., 0] ** 2).reshape(groups, -1, m).mean(axis=(0, 2)).max()
        unmix = ((inverse / scales) @ parts).mT
        rows = _simplex(m) @ basis[which]
        return Mixer(g, values, dual, rows, unmix, (m + 1) * level * np.sqrt(variance))

    def meets_goal(m: int) -> bool:
        trial = mixer(m, 2)
        return trial is not None and RANGE * LOSS * trial.noise <= goal(g.findings)

    d = len(basis)
    fewest = sorted(sizes, key=lambda m: abs(np.log(m / max(2, d**2 / budget(d)))))
    fewest.sort(key=lambda m: max(least - m, 0))
    best = (m for m in sizes if m >= least and meets_goal(m))
    mixers = (mixer(m, -(-d // m)) for m in chain(best, fewest))
    return next(filter(None, mixers), None)


def fewest_tokens(values: Sequence[Matrix], readings: int) -> float:
    """The tokens a query with which so many readings suffice, if W has the rank of the values."""
    d = values[0].shape[0]
    return float(2.8 * min(np.median([v.width for v in values]), d / 3) * d / readings)


def _inverse(gram: Array) -> Array:
    """By Cholesky's method, which takes a third of the time of a general inverse."""
    half = dtrtri(np.linalg.cholesky(gram), lower=True)[0]
    return np.asarray(half.T @ half)


def _simplex(m: int, power: int = 1) -> Array:
    """Stretches the mean of m orthonormal steps, so that they and q are equally far apart.

    Otherwise q's own weight, which every score is read against, is √m times noisier than the rest.
    """
    return np.asarray(np.eye(m) + (np.sqrt(m + 1) ** power - 1) / m)


def largest_rms(by_head: Array) -> float:
    return float(np.sqrt(np.mean(by_head**2, axis=(1, 2)).max()))
