"""Algorithm 1's decoding and matching with proofs, in ball arithmetic."""

from itertools import pairwise

import numpy as np
from flint import arb, arb_mat

from headwise.arrays import Array, floats
from headwise.errors import RecoveryError, Setback
from headwise.learners.interpolation import poles
from headwise.learners.interpolation.poles import Poles
from headwise.precision import entries, matrix, middle, objects

INFLATIONS = 6


class Prover:
    """A decoder whose balls hold the true poles, and which notes the separation it meets."""

    def __init__(self) -> None:
        self.pole_gap = self.smallest_residue = self.matching_margin = np.inf
        self.conditioning = 0.0

    def decode(self, samples: Array) -> Poles:
        try:
            rough = poles.decode(middle(samples))
        except Setback:
            raise RecoveryError(
                "No enclosure: the pole gap or the smallest residue is too small for these "
                "answers, which do not show `heads` distinct poles. There may be fewer heads."
            ) from None
        scores, values = np.empty_like(rough.scores), np.empty_like(rough.values)
        for pair, row in enumerate(samples):
            centre = middle(np.concatenate([rough.scores[pair], rough.values[pair]]))
            scores[pair], values[pair] = np.split(self._enclose(centre, row), 2)
        return Poles(scores, values)

    def match(self, known: Poles, new: Poles, bridge: Array, weight: int, same_u: bool) -> Poles:
        """The true partner's sum always meets a score of the bridge, so a lone one is it."""
        order = np.zeros(new.scores.shape, int)
        for pair, across in enumerate(self.decode(bridge).scores):
            gaps = np.add.outer(known.scores[pair], new.scores[pair])[:, :, None] - weight * across
            meets = np.frompyfunc(lambda gap: gap.contains(0), 1, 1)(gaps).astype(bool).any(axis=2)
            nearest = np.sort(np.abs(floats(gaps)).min(axis=2))
            self.matching_margin = min(self.matching_margin, nearest[:, 1:].min(initial=np.inf))
            if not meets.any(axis=1).all():
                raise broken_assumption("scores do not add up across pairs")
            if (meets.sum(axis=1) > 1).any():
                raise RecoveryError(
                    f"No enclosure: the matching margin, {self.matching_margin:.1e}, is too small "
                    "for these answers. Make them more precise, or try another `rng`."
                )
            order[pair] = meets.argmax(axis=1)
        return new.in_order(order)

    def _enclose(self, centre: Array, samples: Array) -> Array:
        """Krawczyk's test: a box that it maps into itself holds a solution for all the samples.

        That solution is the truth, since 2H samples fix a sum of H poles.
        """
        scores, values = np.split(centre, 2)
        inverse = inverse_jacobian(centre)
        predicted = shares(scores) @ values
        first = entries(inverse * matrix((samples - predicted)[:, None]))[:, 0]
        identity, box = arb_mat(np.eye(len(centre)).tolist()), first
        for _ in range(INFLATIONS):
            wider = objects([arb(0, 1.25 * x.abs_upper()) for x in box])
            contraction = identity - inverse * matrix(_jacobian(centre + wider))
            box = first + entries(contraction * matrix(wider[:, None]))[:, 0]
            if proved := all(map(arb.contains_interior, wider, box)):
                break

        r = np.exp(scores)
        gap = float(np.abs(floats(np.diff(np.sort(r)))).min(initial=np.inf))
        residues = np.abs(floats(r * values))
        conditioning = float(np.abs(floats(entries(inverse))).sum(axis=1).max())
        self.pole_gap = min(self.pole_gap, gap)
        self.smallest_residue = min(self.smallest_residue, float(residues.min()))
        self.conditioning = max(self.conditioning, conditioning)
        found = np.sort(centre[: len(r)] + box[: len(r)])
        distinct = all(a < b for a, b in pairwise(found))
        if not (proved and distinct and not any(c.contains(0) for c in values + box[len(r) :])):
            raise _too_small(gap, residues, conditioning)
        return np.asarray(centre + box)


def shares(scores: Array) -> Array:
    """r_h / (m + r_h) for m = 1..2H, (2H, H). Each score appears once, which keeps balls tight."""
    return np.asarray(1 / (1 + np.outer(np.arange(1, 2 * len(scores) + 1), np.exp(-scores))))


def inverse_jacobian(centre: Array) -> arb_mat:
    """The derivative of a pair's scores and values by its samples."""
    identity = arb_mat(np.eye(len(centre)).tolist())
    return matrix(_jacobian(centre)).solve(identity, algorithm="approx").mid()


def broken_assumption(symptom: str) -> RecoveryError:
    return RecoveryError(
        f"No enclosure: {symptom}, so an assumption is false. There are more heads than `heads`, "
        "or errors above `answer_error`, or a query bias, skip or offset."
    )


def _jacobian(point: Array) -> Array:
    scores, values = np.split(point, 2)
    share = shares(scores)
    return np.hstack([values * share * (1 - share), share])


def _too_small(gap: float, residues: Array, conditioning: float) -> RecoveryError:
    # Errors grow as the inverse of a residue, and as the inverse square of a gap or faster.
    by_gap, by_residue = min(gap, 1) ** 2, residues.min() / residues.max()
    if min(by_gap, by_residue) > 1e-6:
        cause = f"the interpolation's conditioning, {conditioning:.1e}, is too poor"
    elif by_gap < by_residue:
        cause = f"the pole gap, {gap:.1e}, is too small"
    else:
        cause = f"the smallest residue, {residues.min():.1e}, is too small"
    return RecoveryError(f"No enclosure: {cause} for these answers. Make them more precise.")
