"""With wide outputs nothing need be saturated: an answer is a known mix of the attention weights.

For [q + u_1, ..., q + u_m, q], less the answer to [q], that is Σ_h Σ_i weight[h, i] · u_i v_h.
If those H·m vectors are independent, one query gives H·m scores.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, lengths
from headwise.learners.isolation.pairs import ROUNDS, Pairs
from headwise.models.layer import Matrix

SIZES = (8, 4, 2, 1)  # tokens beside q: more save queries but not tokens, and cost accuracy
WORST = 300  # the most that reading a weight may amplify the noise
SPREAD = 0.6  # the RMS score that the strongest head being read should have
PILOT = 4  # groups, and steps, that set the scales
HARD = 6.0  # a score past this starves the other tokens of weight, so the query is asked again


@dataclass(frozen=True)
class Mixer:
    """Reads scores for groups of m rows of a basis. The last group wraps round to the first."""

    g: Pairs
    values: Sequence[Matrix]
    dual: Array  # (d, d): the inverse of that basis
    rows: Array  # (groups, m, d)
    unmix: Array  # (groups, k, H·m): from an answer to the weights

    def scores(self, groups: Array, last: Array, size: float) -> Array:
        """size · u·k_h(q) for each group's rows u and each last token q: (groups, q, H, m)."""
        _, m, d = self.rows.shape
        alone, count = self.g.alone(last), max(1, self.g.access.chunk(m + 1) // len(last))
        answers = np.empty((len(groups), *alone.shape))
        for at in range(0, len(groups), count):
            u = size * self.rows[groups[at : at + count], None]
            X = np.empty((len(u), len(last), m + 1, d))
            X[:, :, m] = last
            np.add(u, last[:, None], out=X[:, :, :m])
            np.subtract(self.g.ask(X), alone, out=answers[at : at + count])
        mixed = np.array([x @ self.unmix[group] for x, group in zip(answers, groups, strict=True)])
        shares = mixed.reshape(len(groups), len(last), -1, m) / size
        own = 1 - shares.sum(axis=3, keepdims=True)
        return np.asarray(np.log(shares.clip(min=1e-9) / own.clip(min=1e-9)))

    def moves(self, groups: Array, steps: Array, size: float, start: Array, heads: Array) -> Array:
        """How far the scores move from `start`, at q = 0, by each step: (heads, rows, steps)."""
        start = start[groups][:, :, heads]
        scores = self.scores(groups, steps, size)[:, :, heads]
        moved, fraction = scores - start, 1.0
        hard = np.abs(scores).max(axis=(2, 3)) > HARD
        for _ in range(ROUNDS):
            fraction /= 3
            for i in np.flatnonzero(hard.any(axis=1)):
                again = self.scores(groups[i : i + 1], fraction * steps[hard[i]], size)[0][:, heads]
                moved[i, hard[i]] = (again - start[i]) / fraction
                hard[i, hard[i]] = np.abs(again).max(axis=(1, 2)) > HARD
        return np.asarray(moved.transpose(2, 0, 3, 1).reshape(len(heads), -1, len(steps)))


def find_mixer(
    g: Pairs, values: Sequence[Matrix], basis: Array, dual: Array, most: int = SIZES[0]
) -> Mixer | None:
    """The mixer with the most tokens that these value maps keep apart, if any."""
    count, k = len(basis), g.linear.shape[1]
    longest = min(min(v.width for v in values), g.access.domain.length(9) - 1, most)
    sizes = [m for m in SIZES if m <= longest and 2 * m * len(values) <= k]
    carried = np.stack([v.after(basis) for v in values], axis=1) if sizes else np.empty(0)
    for m in sizes:
        which = np.resize(np.arange(count), (-(-count // m), m))
        parts = carried[which].transpose(0, 2, 1, 3).reshape(len(which), -1, k)
        scales = lengths(parts)[..., None]
        parts /= scales
        try:
            inverse = np.linalg.inv(parts @ parts.mT)
        except np.linalg.LinAlgError:
            continue
        if np.abs(inverse.diagonal(axis1=1, axis2=2)).max() < WORST**2:
            return Mixer(g, values, dual, basis[which], ((inverse / scales) @ parts).mT)
    return None


def largest_rms(by_head: Array) -> float:
    return float(np.sqrt(np.mean(by_head**2, axis=(1, 2)).max()))
