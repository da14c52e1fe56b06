"""Counting the heads: far from the origin, g jumps once for each head along any half circle.

Here and in the rest of this folder, g is the function that `Pairs` defines.
"""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, lengths, orthonormal, rms
from headwise.errors import Setback
from headwise.learners.isolation.pairs import Pairs

FIRST_ARCS = 8
MAX_JUMPS = 256
VISIBLE = 200  # a jump must be this many times the noise for its key to be read
CLEARANCE = 48  # reading a key reaches this many score units to one side of its jump


@dataclass(frozen=True)
class Jumps:
    plane: Array  # (2, d), orthonormal
    angles: Array  # (H,), rising in (0, π)
    radius: float

    def at(self, angles: Array) -> Array:
        """Unit vectors on the circle."""
        return np.asarray(np.column_stack([np.cos(angles), np.sin(angles)]) @ self.plane)

    def gaps(self) -> Array:
        """The angle back from each jump to the one before it."""
        return np.diff(self.angles, prepend=self.angles[-1:] - np.pi)


def find_jumps(g: Pairs, radius: float, rng: np.random.Generator) -> Jumps:
    """Halve every arc whose ends and middle are not on one sinusoid."""
    circle = Jumps(orthonormal(2, len(g.q), rng), np.empty(0), radius)

    def sample(angles: Array) -> Array:
        return g(radius * circle.at(angles)) / radius

    width = np.pi / FIRST_ARCS
    starts = width * np.arange(FIRST_ARCS + 1)
    ends = sample(starts)
    visible = VISIBLE * g.findings.expected_noise(np.array(radius * rms(ends))) / radius
    starts, left, right = starts[:-1], ends[:-1], ends[1:]
    while len(starts):
        width /= 2
        middle = sample(starts + width)
        bent = lengths(2 * np.cos(width) * middle - left - right) > visible
        if bent.sum() > MAX_JUMPS:
            raise Setback(
                f"on large tokens the answers are not linear between {MAX_JUMPS} jumps or fewer, "
                "as they are for attention with at most that many heads"
            )
        starts, left, middle, right = starts[bent], left[bent], middle[bent], right[bent]
        if width < 0.25 / g.sharpness:
            break
        starts = np.concatenate([starts, starts + width])
        left, right = np.concatenate([left, middle]), np.concatenate([middle, right])

    jumps = Jumps(circle.plane, np.sort(starts + width), radius)
    if np.any(jumps.gaps() < CLEARANCE / g.sharpness):
        raise Setback("some jumps in the answers are too close or too faint to be told apart")
    return jumps
