"""A network's units in torch, and the network as the learner may ask it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from headwise.arrays import Array
from headwise.learners.network.curves import CURVES
from headwise.least_squares.solving import with_one
from headwise.models.sphere import Sphere


def device_named(name: Any) -> torch.device:
    try:
        (probe := torch.ones(1, dtype=torch.float64, device=name or "cpu")).cpu()
    except Exception as error:  # torch raises several types
        raise ValueError(f"device={name!r} cannot compute in float64 here: {error}") from None
    return probe.device


@dataclass(frozen=True)
class Inputs:
    """Unit j gives act(t[0, j]), times t[1, j] if it is gated, for t = [z, 1] @ weights."""

    weights: Tensor  # (1 or 2, d + 1, m)
    activation: str

    @property
    def count(self) -> int:
        return self.weights.shape[2]

    def __call__(self, Z: Tensor) -> Tensor:
        """What each unit gives at these points."""
        return self.values(with_one(Z) @ self.weights)

    def __getitem__(self, units: Tensor) -> Self:
        return replace(self, weights=self.weights[..., units])

    def joined(self, other: Self) -> Self:
        return replace(self, weights=torch.cat([self.weights, other.weights], dim=2))

    def first(self) -> Array:
        """What each unit's activation reads, as a `Sphere` takes it."""
        return self.weights[0].T.cpu().numpy()

    def values(self, t: Tensor) -> Tensor:
        active = CURVES[self.activation][0](t[0])
        return active * t[1] if len(t) == 2 else active

    def slopes(self, t: Tensor) -> Tensor:
        """The derivatives of `values` by each row of t."""
        curve, slope, _ = CURVES[self.activation]
        return torch.stack([slope(t[0]) * t[1], curve(t[0])]) if len(t) == 2 else slope(t)


@dataclass(frozen=True)
class Hidden:
    """The network that is sought. Points are drawn by NumPy, so a seed suits any device."""

    answers: Callable[[Array], Array]  # at points of the sphere, up to a small linear term
    sphere: Sphere
    allowed: float  # the longest residual that is put down to noise
    device: torch.device

    def __call__(self, Z: Tensor) -> Tensor:
        """At the nearest points of the sphere."""
        nearest = self.sphere.nearest(Z.flatten(0, -2).cpu().numpy())
        return self.tensor(self.answers(nearest)).view(Z.shape)

    def tensor(self, array: Array) -> Tensor:
        return torch.tensor(array, dtype=torch.float64, device=self.device)

    def normal(self, *shape: int) -> Tensor:
        return self.tensor(self.sphere.rng.standard_normal(shape))
