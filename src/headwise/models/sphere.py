"""The sphere of normalised tokens, and points on it that show a network's units."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, dots, lengths, unit
from headwise.models.feed_forward import FeedForward

AIMED, SPREAD = 0.6, 1.5  # the share of a point that is aimed; and its scatter round a bend
PARENTS, CHILDREN, GENERATIONS = 12, 48, 8  # of the search for the largest residual
CHEAP = 80_000  # entries of random points, which a wide search may draw however few the units are


@dataclass(frozen=True)
class Sphere:
    """Its points have a length of √d, and if `centred`, as under a LayerNorm, a mean of zero.

    `weights` has a row for each unit: what its activation reads, and then its bias.
    """

    dim: int
    centred: bool
    rng: np.random.Generator

    def nearest(self, Z: Array) -> Array:
        return np.asarray(np.sqrt(self.dim) * unit(Z - self.centred * Z.mean(-1, keepdims=True)))

    def random(self, count: int) -> Array:
        return self.nearest(self.rng.standard_normal((count, self.dim)))

    def bends(self, weights: Array) -> Array:
        """How far along its own direction each unit bends, in spreads of a random point."""
        bends: Array = -weights[:, -1] / lengths(weights[:, :-1]).clip(min=1e-300)
        return bends.clip(-np.sqrt(self.dim), np.sqrt(self.dim))

    def at_once(self, weights: Array) -> int:
        """At how many units one point can be aimed."""
        fitting = AIMED * self.dim / (np.mean(self.bends(weights) ** 2) + SPREAD**2)
        return int(np.clip(fitting, 1, len(weights)))

    def aimed(self, weights: Array, count: int) -> Array:
        """Points that each put a few units near their bends, every unit in its turn."""
        d, bends, directions = self.dim, self.bends(weights), unit(weights[:, :-1])
        Z = np.zeros((count, d))
        order = self.rng.permutation(len(weights))
        for shift in self.rng.choice(order, self.at_once(weights), replace=False):
            chosen = np.resize(np.roll(order, shift), count)
            Z += self.rng.normal(bends[chosen], SPREAD)[:, None] * directions[chosen]
        return self.filled(Z)

    def filled(self, Z: Array) -> Array:
        """Points inside the sphere, each moved out to it in a random direction."""
        room = np.sqrt((1 - dots(Z, Z) / self.dim).clip(min=0))
        return self.nearest(Z + room[:, None] * self.random(len(Z)))

    def searching(self, network: FeedForward, each: int, wide: bool = True) -> Array:
        """Where to look for units that it lacks: random points, and so many aimed at each unit."""
        count = max(network.units, self.dim)
        aimed = self.aimed(network._weights()[0], each * count)
        return np.vstack([self.random(max(count, wide * CHEAP // self.dim)), aimed])

    def climbed(self, residual: Callable[[Array], Array], Z: Array) -> tuple[Array, Array]:
        """Z and then points bred from those with the largest residuals; and the residual at each.

        A unit that the model lacks grows fast along its own direction, so the search follows it.
        """
        R = residual(Z)
        for _ in range(GENERATIONS):
            best = Z[np.argsort(-lengths(R))[:PARENTS]]
            first, second = self.rng.choice(best, (2, CHILDREN))
            children = self.nearest(first + (second + self.random(CHILDREN)) / 2)
            Z, R = np.vstack([Z, children]), np.vstack([R, residual(children)])
        return Z, R
