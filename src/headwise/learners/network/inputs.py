"""Each unit's input weights, from its own part of the slopes: one small regression a unit.

A plain unit's part is act′(w·z + b), times a vector. A gated unit's part has two coordinates, and
one mix of them is act(g·z + b).
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Self

import numpy as np
import torch
from torch import Tensor

from headwise.arrays import Array
from headwise.learners.network.curves import CURVES, SMOOTH, Curve
from headwise.learners.network.directions import Directions
from headwise.learners.network.slopes import Slopes
from headwise.least_squares.solving import conjugate_gradients, rough, solved, unit, with_one

SIZES = 0.35, 0.5, 0.7, 1, 1.4, 2, 3, 6  # of a first guess
BIASES = np.arange(-5, 2, 0.5)  # in its sizes
SAMPLE = 24  # units whose curves tell the activation
POOR, FAR = 2, 5  # times the misfit that is expected of a unit; and times that again
SWEEPS = 3  # through the fresh starts for such units
FEW = 256  # points that choose it
ANGLES = 4  # mixes of a gated unit's two coordinates that are tried
STEPS, INNER = 20, 8  # of Levenberg–Marquardt, and of conjugate gradients in each
STALL, IDLE = 0.95, 4  # a unit is done after so many bad steps in a row, or half as many poor ones
AT_ONCE = 128  # units, whose curves then stay in the processor's cache


def unit_signals(slopes: Slopes, found: Directions) -> Tensor:
    """Each unit's part of the slopes at each point, (m, 1 or 2, n)."""
    matrices = found.matrices()
    parts = solved(matrices @ matrices.T, matrices @ slopes.slopes.flatten(1).T)
    return parts.view(*found.along.shape[:2], -1)


def activation_misfits(points: Tensor, signals: Tensor, names: Iterable[str]) -> dict[str, float]:
    """The share of a strong unit's curve that each activation typically misses."""
    signals = signals[signals.flatten(1).norm(dim=1).argsort()[len(signals) // 2 :]]
    signals, design = signals[:: -(-len(signals) // SAMPLE)], _design(points)[0]

    @cache  # ReLU and GELU share a smooth curve
    def fitted(curves: Sequence[Curve]) -> Tensor:
        return _Curves.of(design, signals, curves, tails=False).fitted() @ design

    def misfit(name: str) -> float:
        exact = _Curves.of(design, signals, CURVES[name], tails=False)
        return float(exact.misfit(fitted(SMOOTH[name])).median())

    return {name: misfit(name) for name in names}


def input_weights(
    points: Tensor, signals: Tensor, activation: str, tails: bool
) -> tuple[Tensor, Tensor]:
    """The weights (m, d + 1) on the span of the points, and the share that each curve misses."""
    design, back = _design(points)
    curves = _Curves.of(design, signals, SMOOTH[activation], tails)
    return (W := curves.fitted()).double() @ back, curves.misfit(W @ design)


def _design(points: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows that span the affine functions of the points, and the weights of each."""
    X = with_one(points)
    left, sizes, right = torch.linalg.svd(X, full_matrices=False)
    kept = sizes > 1e-6 * sizes[0]
    return left[:, kept].T.float().contiguous(), right[kept] / sizes[kept, None]


@dataclass(frozen=True)
class _Curves:
    """Some units' signals, to be explained by a curve of t = W @ design.

    A curve's scale and level are free. A unit that is rarely on shows its weights in the tail of
    its curve, so with `tails` each point counts relative to its own size.
    """

    design: Tensor
    quick: Tensor  # the design again, for the search of a step
    curves: Sequence[Curve]
    tails: bool
    signals: Tensor
    weights: Tensor  # (units, n)
    basis: Tensor  # (units, 2 or 3, n): orthonormal, of the weighted level and signals

    @classmethod
    def of(cls, design: Tensor, signals: Tensor, curves: Sequence[Curve], tails: bool) -> Self:
        signals = signals.float()
        sizes = signals.norm(dim=1)
        usual = (sizes.median if tails else sizes.max)(1, keepdim=True).values
        weights = unit(1 / (sizes + 3 * usual).clamp(1e-18))
        rows = torch.cat([weights[:, None], signals * weights[:, None]], dim=1)
        basis = torch.linalg.qr(rows.mT).Q.mT.contiguous()
        return cls(design, rough(design), curves, tails, signals, weights, basis)

    def __getitem__(self, units: Tensor) -> Self:
        signals, weights, basis = self.signals[units], self.weights[units], self.basis[units]
        return replace(self, signals=signals, weights=weights, basis=basis)

    @property
    def order(self) -> int:
        """Of the derivative that the signals show."""
        return 2 - self.signals.shape[1]

    def curve(self, t: Tensor, order: int = 0) -> Tensor:
        return self.curves[self.order + order](t) * self.weights

    def outside(self, y: Tensor, rows: int = 3) -> Tensor:
        basis = self.basis[:, :rows]
        return y - ((y[:, None] @ basis.mT) @ basis)[:, 0]

    def misfit(self, t: Tensor) -> Tensor:
        y = self.outside(self.curve(t), 1)
        return torch.nan_to_num(self.outside(y).norm(dim=1) / y.norm(dim=1), 1.0)

    def fitted(self) -> Tensor:
        """A first fit finds each direction, but may settle on a wrong size and bias along it.

        So the units that fit worst start again on either side of the curve's dip, both ways round.
        """
        t, best = self.descended(self.best_along(self.rising(), BIASES))
        # Noise is alike for all the units, and the error of a long step is a like share of each.
        sizes = self.outside(self.signals[:, 0] * self.weights, 1).norm(dim=1)
        enough = POOR * ((best * sizes).median() / sizes).clamp(min=best.quantile(0.2))
        poor = (best > enough).nonzero()[:, 0]
        for _ in range(SWEEPS):
            before = best.clone()
            for sign, biases in product((1, -1), np.array_split(BIASES, 2)):
                if len(poor := poor[best[poor] > enough[poor]]):
                    some, along = self[poor], sign * (t[poor] - t[poor].mean(1, True))
                    moved, now = some.descended(
                        some.best_along([along], biases), FAR * enough[poor]
                    )
                    better = now < best[poor]
                    t[poor[better]], best[poor[better]] = moved[better], now[better]
            poor = poor[(best < STALL * before)[poor]]
        return t @ self.design.T

    def rising(self) -> Iterator[Tensor]:
        """The linear functions that best follow the ranks of a signal, or of its size."""
        n, first, last = self.design.shape[1], self.signals[:, 0], self.signals[:, -1]
        scores = torch.special.ndtri((torch.arange(n).to(first) + 0.5) / n)
        for angle in np.linspace(0, np.pi, 1 if self.order else ANGLES, endpoint=False):
            mix = np.cos(angle) * first + np.sin(angle) * last
            for y in mix, mix.abs():
                yield (found := scores[y.argsort().argsort()] @ self.design.T @ self.design)
                yield -found

    def best_along(self, directions: Iterable[Tensor], biases: Array) -> Tensor:
        """The best t of a grid, judged on a few of the points."""
        few = _Curves.of(self.design[:, :FEW], self.signals[..., :FEW], self.curves, self.tails)
        t, best = torch.zeros_like(self.weights), torch.full_like(self.weights[:, 0], torch.inf)
        grid = torch.tensor([*product(SIZES, biases)]).to(t)
        for u in (unit(x) * x.shape[1] ** 0.5 for x in directions):
            misfits = torch.stack([few.misfit(size * (u[:, :FEW] + bias)) for size, bias in grid])
            now, (size, bias) = misfits.amin(0), grid[misfits.argmin(0)].T[..., None]
            t, best = (size * (u + bias)).where((now < best)[:, None], t), best.minimum(now)
        return t

    def descended(self, t: Tensor, wrong: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Levenberg–Marquardt on many units at once, each with its own damping and its own end.

        A unit whose misfit is still over `wrong` goes on, however slowly it gains.
        """
        best = self.misfit(t)
        damping, idle = torch.full_like(best, 0.1), torch.zeros_like(best)
        for _ in range(STEPS):
            for units in torch.split((idle < IDLE).nonzero()[:, 0], AT_ONCE):
                some, before = self[units], best[units]
                moved = t[units] + some.step(t[units], damping[units])
                better = (now := some.misfit(moved)) < before
                t[units[better]], best[units[better]] = moved[better], now[better]
                damping[units] *= 5 - 4.75 * better
                slow = now > STALL * before
                if wrong is not None:
                    slow &= ~better | (now < wrong[units])
                idle[units] = (idle[units] + 1 + better) * slow
            if (idle >= IDLE).all():
                break
        return t, best

    def step(self, t: Tensor, damping: Tensor) -> Tensor:
        y, D = self.outside(self.curve(t), 1), self.curve(t, 1)
        own, D = unit(y), D / y.norm(dim=1, keepdim=True).clamp(1e-30)
        ridge = damping[:, None] * D.square().mean(1, keepdim=True)

        def across(change: Tensor) -> Tensor:  # the curve's own size is free
            return change - own * (own * change).sum(1, keepdim=True)

        def curvature(W: Tensor) -> Tensor:
            change = across(self.outside(across(D * (W.to(self.quick) @ self.quick))))
            return torch.add(ridge * W, (D * change).to(self.quick) @ self.quick.T)

        gradient = -(D * across(self.outside(own))) @ self.design.T
        return conjugate_gradients(curvature, gradient, lambda x: x, INNER).mm(self.design)
