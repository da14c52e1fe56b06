"""Each unit's input weights, from its own part of the slopes: one small regression a unit.

A plain unit's part is act′(w·z + b), times a vector. A gated unit's part has two coordinates, and
one mix of them is act(g·z + b).
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from headwise.arrays import Array
from headwise.learners.network.curves import CURVES, SMOOTH, Curve
from headwise.learners.network.directions import Directions
from headwise.learners.network.slopes import Slopes
from headwise.least_squares.solving import conjugate_gradients, solved, unit, with_one

SIZES = 0.35, 0.5, 0.7, 1, 1.4, 2, 3, 6  # of a first guess
BIASES = np.arange(-5, 2, 0.5)  # in its sizes
SAMPLE = 24  # units whose curves tell the activation
POOR = 2  # times the misfit of the better units
FEW = 256  # points that choose it
ANGLES = 4  # mixes of a gated unit's two coordinates that are tried
STEPS, INNER = 20, 8  # of Levenberg–Marquardt, and of conjugate gradients in each
AT_ONCE = 128  # units, whose curves then stay in the processor's cache


def unit_signals(slopes: Slopes, found: Directions) -> Tensor:
    """Each unit's part of the slopes at each point, (m, 1 or 2, n)."""
    matrices = found.matrices()
    parts = solved(matrices @ matrices.T, matrices @ slopes.slopes.flatten(1).T)
    return parts.view(*found.along.shape[:2], -1)


def activation_misfits(points: Tensor, signals: Tensor, names: Iterable[str]) -> dict[str, float]:
    """The share of a strong unit's curve that each activation typically misses."""
    signals = signals[signals.flatten(1).norm(dim=1).argsort()[len(signals) // 2 :]]
    signals, design = signals[:: -(-len(signals) // SAMPLE)].float(), _design(points)[0]

    @cache  # ReLU and GELU share a smooth curve
    def fitted(curves: Sequence[Curve]) -> Tensor:
        return _Curves(design, signals, curves, tails=False).fitted() @ design

    def misfit(name: str) -> float:
        exact = _Curves(design, signals, CURVES[name], tails=False)
        return float(exact.misfit(fitted(SMOOTH[name])).median())

    return {name: misfit(name) for name in names}


def input_weights(points: Tensor, signals: Tensor, activation: str, tails: bool) -> Tensor:
    """The weights (m, d + 1) on the span of the points."""
    design, back = _design(points)
    parts = (
        _Curves(design, x.float(), SMOOTH[activation], tails) for x in torch.split(signals, AT_ONCE)
    )
    return torch.cat([x.fitted() for x in parts]).double() @ back


def _design(points: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows that span the affine functions of the points, and the weights of each."""
    X = with_one(points)
    left, sizes, right = torch.linalg.svd(X, full_matrices=False)
    kept = sizes > 1e-6 * sizes[0]
    return left[:, kept].T.float().contiguous(), right[kept] / sizes[kept, None]


class _Curves:
    """Some units' signals, to be explained by a curve of t = W @ design.

    A curve's scale and level are free. A unit that is rarely on shows its weights in the tail of
    its curve, so with `tails` each point counts relative to its own size.
    """

    def __init__(
        self, design: Tensor, signals: Tensor, curves: Sequence[Curve], tails: bool
    ) -> None:
        self.design, self.curves, self.tails = design, curves, tails
        self.order = 2 - signals.shape[1]  # of the derivative that the signals show
        self.signals = signals
        sizes = signals.norm(dim=1)
        usual = (sizes.median if tails else sizes.max)(1, keepdim=True).values
        self.weights = unit(1 / (sizes + 3 * usual).clamp(1e-18))
        rows = torch.cat([self.weights[:, None], signals * self.weights[:, None]], dim=1)
        self.basis: Tensor = torch.linalg.qr(rows.mT).Q.mT.contiguous()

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
        for sign, biases in product((1, -1), np.array_split(BIASES, 2)):
            if len(poor := (best > POOR * best.quantile(0.2)).nonzero()[:, 0]):
                some, along = (
                    _Curves(self.design, self.signals[poor], self.curves, self.tails),
                    sign * t[poor],
                )
                moved, now = some.descended(some.best_along([along - along.mean(1, True)], biases))
                better = now < best[poor]
                t[poor[better]], best[poor[better]] = moved[better], now[better]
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
        few = _Curves(self.design[:, :FEW], self.signals[..., :FEW], self.curves, self.tails)
        t, best = torch.zeros_like(self.weights), torch.full_like(self.weights[:, 0], torch.inf)
        grid = torch.tensor([*product(SIZES, biases)]).to(t)
        for u in (unit(x) * x.shape[1] ** 0.5 for x in directions):
            misfits = torch.stack([few.misfit(size * (u[:, :FEW] + bias)) for size, bias in grid])
            now, (size, bias) = misfits.amin(0), grid[misfits.argmin(0)].T[..., None]
            t, best = (size * (u + bias)).where((now < best)[:, None], t), best.minimum(now)
        return t

    def descended(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Levenberg–Marquardt on every unit at once, each with its own damping."""
        best = self.misfit(t)
        damping = torch.full_like(best, 0.1)
        for _ in range(STEPS):
            moved = t + self.step(t, damping)
            better, gained = (now := self.misfit(moved)) < best, now < 0.9 * best
            t, best = moved.where(better[:, None], t), best.minimum(now)
            if not (gained | (~better & (best > 3 * best.median()) & (damping < 3))).any():
                break
            damping = damping * (5 - 4.75 * better)
        return t, best

    def step(self, t: Tensor, damping: Tensor) -> Tensor:
        y, D = self.outside(self.curve(t), 1), self.curve(t, 1)
        own, D = unit(y), D / y.norm(dim=1, keepdim=True).clamp(1e-30)
        ridge = damping[:, None] * D.square().mean(1, keepdim=True)

        def across(change: Tensor) -> Tensor:  # the curve's own size is free
            return change - own * (own * change).sum(1, keepdim=True)

        def curvature(W: Tensor) -> Tensor:
            change = across(self.outside(across(D * (W @ self.design))))
            return torch.addmm(ridge * W, D * change, self.design.T)

        gradient = -(D * across(self.outside(own))) @ self.design.T
        return conjugate_gradients(curvature, gradient, lambda x: x, INNER).mm(self.design)
