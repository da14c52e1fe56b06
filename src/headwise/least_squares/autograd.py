"""Gauss–Newton in torch for weights that belong to heads, with no Jacobian in memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.autograd import grad

from headwise.least_squares.driver import Step
from headwise.least_squares.solving import Map, conjugate_gradients

INNER = 50  # steps of conjugate gradients
PROBES = 8  # random residuals that measure the curvature


@dataclass(frozen=True)
class HeadsGuess:
    """Each weight is (heads, rows, a head's own coordinates), and its rows meet even data."""

    weights: Sequence[Tensor]
    predicted: Callable[..., Tensor]  # from the weights, in their type
    target: Tensor  # (heads, numbers): each head has its own

    @cached_property
    def residual(self) -> Tensor:
        return self.target - self.predicted(*self.weights)

    @cached_property
    def misfit(self) -> float:
        return float(self.residual.square().mean().sqrt())

    def linearised(self, damping: float) -> Step["HeadsGuess"]:
        """In float32. The backward pass gives Jᵀ, and a second one, through the first, gives J."""
        start = torch.cat([x.flatten(1) for x in self.weights], dim=1)
        with torch.enable_grad():
            y = self.predicted(*self._split(x := start.float().requires_grad_()))
            (pulled,) = grad(y, x, u := torch.zeros_like(y).requires_grad_(), create_graph=True)

        def back(change: Tensor) -> Tensor:
            return grad(y, x, change.to(y), retain_graph=True)[0]

        seeded = torch.Generator().manual_seed(0)
        probes = [self._split(back(torch.randn(y.shape, generator=seeded))) for _ in range(PROBES)]
        grams = [_gram(torch.cat(rows, dim=1).double()) for rows in zip(*probes, strict=True)]
        metric, conditioner = self._times(grams), self._times([x.inverse() for x in grams])
        gradient = back(self.residual / self.misfit)

        def take(damping: float) -> HeadsGuess:
            def damped(v: Tensor) -> Tensor:
                return back(grad(pulled, u, v, retain_graph=True)[0]) + damping * metric(v)

            step = conjugate_gradients(damped, gradient, conditioner, INNER)
            moved = self._split(start + self.misfit * step)
            return HeadsGuess(moved, self.predicted, self.target)

        return Step(take, least=1e-6, most=1e2)

    def _split(self, flat: Tensor) -> list[Tensor]:
        parts = torch.split(flat, [x[0].numel() for x in self.weights], dim=1)
        return [*map(Tensor.reshape_as, parts, self.weights)]

    def _times(self, matrices: list[Tensor]) -> Map:
        def times(v: Tensor) -> Tensor:
            pairs = zip(self._split(v), matrices, strict=True)
            return torch.cat([(a @ b.to(a)).flatten(1) for a, b in pairs], dim=1)

        return times


def _gram(rows: Tensor) -> Tensor:
    """Each head's curvature across its own coordinates. From few rows, mostly its diagonal."""
    gram = rows.mT @ rows / rows.shape[1]
    sizes = gram.diagonal(0, 1, 2)
    floor = 1e-7 * sizes.mean(1, keepdim=True) + 1e-12 * sizes.mean() + 1e-30
    return gram + (sizes * (gram.shape[1] / rows.shape[1]) ** 2 + floor).diag_embed()
