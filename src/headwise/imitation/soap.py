"""SOAP: Adam in the eigenbases of each matrix's gradients (Vyas et al., arXiv 2409.11321)."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The decay of the gradients' mean, and of their squares. Both are faster than in the paper, since
# a student's gradients shrink by orders of magnitude within a few hundred steps.
MOMENTUM, MEMORY = 0.8, 0.9
DECAY = 0.3  # of matrices, for each unit of the learning rate
REFRESH = 20  # steps between new bases
# A basis costs the square of its side in every step, and the shorter side's gives most of the gain.
CHEAP, WIDEST = 256, 4096


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float) -> None:
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weights in (x for x in group["params"] if x.grad is not None):
                gradient, stride = weights.grad, 1.0
                if weights.ndim > 1:
                    gradient = gradient.flatten(0, -2)
                    weights.mul_(1 - DECAY * group["lr"])
                    # Past Glorot's size, steps grow with the matrix, so any size can be reached.
                    stride = (weights.square().mean() * sum(weights.shape) / 2).sqrt().clamp(1)
                moments = self.state[weights] = self.state[weights] or _Moments(gradient)
                weights.sub_(
                    moments.direction(gradient).view_as(weights) * stride, alpha=group["lr"]
                )


class _Moments:
    """One tensor's running averages. A vector has no bases, and so gets plain Adam."""

    def __init__(self, G: Tensor) -> None:
        widest = min(max(CHEAP, min(G.shape)), WIDEST) if G.ndim == 2 else 0
        sides = [axis for axis, n in enumerate(G.shape) if n <= widest]
        self.covariances = {axis: G.new_zeros(G.shape[axis], G.shape[axis]) for axis in sides}
        self.bases: dict[int, Tensor] = {}
        self.mean, self.square, self.steps = torch.zeros_like(G), torch.zeros_like(G), 0

    def direction(self, G: Tensor) -> Tensor:
        for axis, covariance in self.covariances.items():
            rows = G.T if axis else G
            covariance.addmm_(rows, rows.T, beta=MEMORY)
        if self.steps % REFRESH == 0:
            self._refresh()
        self.steps += 1
        self.mean.lerp_(G, 1 - MOMENTUM)
        self.square.lerp_(self._turned(G).square(), 1 - MEMORY)
        size = (self.square / (1 - MEMORY**self.steps)).sqrt_().add_(1e-12)
        return self._turned(self._turned(self.mean) / size, back=True) / (1 - MOMENTUM**self.steps)

    def _turned(self, G: Tensor, back: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            Q = basis.T if back else basis
            G = G @ Q if axis else Q.T @ G
        return G

    def _refresh(self) -> None:
        """One step of orthogonal iteration, which keeps each direction near its place."""
        for axis, covariance in self.covariances.items():
            Q = self.bases.get(axis, torch.eye(len(covariance)).to(covariance))
            image = covariance @ Q
            order = (Q * image).sum(0).argsort(descending=True)
            self.square = self.square.index_select(axis, order)
            self.bases[axis] = torch.linalg.qr(image[:, order]).Q
