"""The sphere of normalised tokens, and points on it that show a network's units."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, dots, lengths, unit
from headwise.models.feed_forward import FeedForward

AIMED, SPREAD = 0.6, 1.5  # the share of a point that is aimed; and its scatter round a bend
PARENTS, CHILDREN, GENERATIONS = 12, 48, 8  # of the search for the largest residual
CHEAP = 80_000  # entries of random points, which a search may draw however few the units are


@dataclass(frozen=True)
class Sphere:
    """Its points have a length of √d, and if `centred`, as under a LayerNorm, a mean of zero."""

    dim: int
    centred: bool
    rng: np.random.Generator

    def nearest(self, Z: Array) -> Array:
        return np.asarray(np.sqrt(self.dim) * unit(Z - self.centred * Z.mean(-1, keepdims=True)))

    def random(self, count: int) -> Array:
        return self.nearest(self.rng.standard_normal((count, self.dim)))

    def aimed(self, network: FeedForward, count: int) -> Array:
        """Points that each put a few units near their bends, every unit in its turn."""
        together = self._together(self._bends(network))
        turns = [np.resize(self.rng.permutation(network.units), count) for _ in range(together)]
        return self._at_bends(network, np.array(turns))

    def searching(self, network: FeedForward, each: int) -> Array:
        """Where to look for units that it lacks: random points, and so many aimed at each unit."""
        count = max(network.units, self.dim)
        return np.vstack(
            [self.random(max(count, CHEAP // self.dim)), self.aimed(network, each * count)]
        )

    def waking(self, network: FeedForward, times: Array, most: int) -> Array:
        """At most so many points, which put each unit near its bend about so many times."""
        units = self.rng.permutation(np.repeat(np.arange(network.units), times.astype(int)))
        together = self._together(self._bends(network)[units])
        count = min(len(units) // together, most)
        return self._at_bends(network, units[: together * count].reshape(together, count))

    def _bends(self, network: FeedForward) -> Array:
        """How far each lies along its unit's direction."""
        weights, radius = network._weights()[0], np.sqrt(self.dim)
        bends = -weights[:, -1] / lengths(weights[:, :-1]).clip(min=1e-300)
        return np.asarray(bends.clip(-radius, radius))

    def _together(self, bends: Array) -> int:
        """How many such units one point has room for."""
        return max(1, int(AIMED * self.dim / (bends @ bends / max(len(bends), 1) + SPREAD**2)))

    def _at_bends(self, network: FeedForward, chosen: Array) -> Array:
        """`chosen` has a column of units for each point."""
        bends, directions = self._bends(network), unit(network._weights()[0, :, :-1])
        Z = np.zeros((chosen.shape[1], self.dim))
        for units in chosen:
            Z += self.rng.normal(bends[units], SPREAD)[:, None] * directions[units]
        room = np.sqrt((1 - dots(Z, Z) / self.dim).clip(min=0))
        return self.nearest(Z + room[:, None] * self.random(len(Z)))

    def climbed(
        self, residual: Callable[[Array], Array], Z: Array, R: Array
    ) -> tuple[Array, Array]:
        """New points and their residuals, bred from those with the largest. Z has the residuals R.

        A unit that the model lacks grows fast along its own direction, so the search follows it.
        """
        start = len(Z)
        for _ in range(GENERATIONS):
            best = Z[np.argsort(-lengths(R))[:PARENTS]]
            first, second = self.rng.choice(best, (2, CHILDREN))
            children = self.nearest(first + (second + self.random(CHILDREN)) / 2)
            Z, R = np.vstack([Z, children]), np.vstack([R, residual(children)])
        return Z[start:], R[start:]
