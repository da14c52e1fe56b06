"""A student: an architecture whose weights are drawn afresh, and then trained on answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.arrays import Array
from headwise.imitation.soap import Soap

BATCH = 512  # tokens in a step
RATE, WARM_UP = 0.02, 20  # the learning rate up to a width of 32, and the steps of its rise
START = 0.2  # of Glorot's size. Small weights let the strongest heads and units grow first.
LOOKS = 10  # at the student, in one training


def usable_device(device: Any) -> torch.device:
    try:
        (trial := torch.zeros(1, device=device)).item()
        return trial.device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:  # each backend's own
        raise ValueError(f"device={device!r} cannot be used: {error}") from error


@dataclass(frozen=True)
class Student:
    """`forward` maps (batch, n, dim) to (batch, n or 1, k) by way of the named `weights`."""

    forward: Callable[[Tensor], Tensor]
    weights: Sequence[tuple[str, Tensor]]

    @torch.no_grad()
    def __call__(self, X: Array) -> Array:
        batches = torch.split(self._tensor(X), max(16 * BATCH // X.shape[1], 1))
        return torch.cat([self.forward(x) for x in batches]).cpu().double().numpy()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def train(
        self,
        X: Array,
        Y: Array,
        steps: int,
        rng: np.random.Generator,
        look: Callable[[float], object],
        optimiser: Callable[..., torch.optim.Optimizer] = Soap,
    ) -> None:
        """Start afresh, and fit Y, the outputs at the last positions of X, in least squares.

        `look` is called now and then, with the share of the steps that are done.
        """
        self.draw(rng)
        x, y = self._tensor(X), self._tensor(Y)
        size = float(Y[:BATCH].std()) or 1.0  # so that the optimiser's floor means the same for all
        rate = RATE * min(32 / X.shape[2], 1)
        descent = optimiser([tensor for _, tensor in self.weights], lr=rate)
        batch = min(max(BATCH // X.shape[1], -(-len(X) // steps), 1), len(X))  # one pass at least
        for step in range(1, steps + 1):
            for group in descent.param_groups:
                group["lr"] = rate * min(step / WARM_UP, 1, 2 * (steps + 1 - step) / steps)
            rows = torch.from_numpy(rng.choice(len(X), batch, replace=False)).to(x.device)
            descent.zero_grad()
            misses = self.forward(x[rows])[:, -Y.shape[1] :] - y[rows]
            (misses / size).square().mean().backward()  # type: ignore[no-untyped-call]
            descent.step()
            if step * LOOKS // steps > (step - 1) * LOOKS // steps:
                look(step / steps)

    def _tensor(self, array: Array) -> Tensor:
        return torch.as_tensor(array).to(self.weights[0][1])

    @torch.no_grad()
    def draw(self, rng: np.random.Generator, size: float = START) -> None:
        """From shapes and names alone. A module's own draw might repeat the target's."""
        for name, tensor in self.weights:
            if tensor.ndim > 1:
                deviation = size * math.sqrt(2 / sum(tensor.shape))
                tensor.copy_(torch.from_numpy(rng.normal(0, deviation, tensor.shape)))
            else:
                tensor.fill_("bias" not in name)
