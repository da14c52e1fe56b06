"""One head's key at a time: its logistic curve must lie in the span of the answers.

A key here has its shift as its last entry, and curves are rows.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
from scipy.special import expit

from headwise.arrays import Array, lengths, unit
from headwise.least_squares.driver import Step, descended

SPREADS, SHIFTS = np.geomspace(0.2, 20, 7), (-6, -3, -1, 0, 1, 3, 6)  # of a first guess's scores
STEPS, STALL, DAMPING = 40, 0.98, 1e-3
SAME = 0.98  # the cosine past which two keys are one


class Curves:
    """Answers at the points x, which are a mix of the heads' curves."""

    def __init__(self, x: Array, answers: Array) -> None:
        self.X = np.column_stack([x, np.ones(len(x))])
        self.linear = np.linalg.qr(self.X)[0]
        self.span = np.linalg.qr(np.column_stack([answers, np.ones(len(x))]))[0]

    def misfits(self, keys: Array) -> Array:
        """Relative to a curve's bend, since faint heads together nearly span every straight one."""
        curves = expit(keys @ self.X.T)
        bends = lengths(_outside(curves, self.linear)).clip(min=1e-12)
        return np.asarray(lengths(_outside(curves, self.span)) / bends)

    def sized(self, directions: Array) -> Array:
        """Each direction as a key, with the best size and shift of a grid."""
        scaled = directions / (self.X[:, :-1] @ directions.T).std(axis=0)[:, None]
        grid = [
            np.column_stack([spread * scaled, np.full(len(scaled), shift)])
            for spread, shift in product(SPREADS, SHIFTS)
        ]
        best = np.argmin([*map(self.misfits, grid)], axis=0)
        return np.asarray(np.array(grid)[best, np.arange(len(scaled))])

    def keys_from(self, starts: Array) -> Array:
        """The best distinct keys to which these descend, no more than there are heads."""
        found = [descended(_LoneKey(self, key), STEPS, STALL, DAMPING) for key in starts]
        kept: list[Array] = []
        for key in (x.key for x in sorted(found, key=lambda x: x.misfit)):
            if all(abs(unit(key[:-1]) @ unit(other[:-1])) < SAME for other in kept):
                kept.append(key)
        return np.array(kept[: self.span.shape[1] - 1])


@dataclass(frozen=True)
class _LoneKey:
    data: Curves
    key: Array

    @cached_property
    def misfit(self) -> float:
        return float(self.data.misfits(self.key))

    def linearised(self, damping: float) -> Step["_LoneKey"]:
        data, curve = self.data, expit(self.data.X @ self.key)
        slopes = data.X.T * (curve * (1 - curve))
        residual, bend = _outside(curve, data.span), _outside(curve, data.linear)
        J = _outside(slopes, data.span) - np.outer(slopes @ bend, residual) / (bend @ bend + 1e-300)
        gram = J @ J.T

        def take(damping: float) -> _LoneKey:
            ridge = np.diag(damping * gram.diagonal() + 1e-300)
            return _LoneKey(data, self.key - np.linalg.solve(gram + ridge, J @ residual))

        return Step(take, least=1e-9, most=max(1e3 * damping, 1e-3))


def _outside(curves: Array, span: Array) -> Array:
    return np.asarray(curves - curves @ span @ span.T)
