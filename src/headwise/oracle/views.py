"""Views: other functions whose answers are made from the oracle's."""

import numpy as np

from headwise.arrays import Array, floats
from headwise.oracle.access import Access, Ask
from headwise.precision import difference

MOST_JITTER = 0.02  # larger changes would bend the answers


def odd_part(access: Access) -> Access:
    """T(X) − T(−X), which is attention if T is a Transformer (Theorem 5.3)."""

    def answers(ask: Ask, X: Array) -> Array:
        negated = -X  # before the oracle can write to X
        return difference(ask(X), ask(negated))

    return access.through(answers)


def averaged(access: Access, repeats: int, jitter: float, rng: np.random.Generator) -> Access:
    """The mean of several answers to each query, which has less noise and less rounding error.

    Each entry is changed by a random share of up to 2 · `jitter`, which draws the rounding anew.
    The changes come in opposite pairs, so their own effect cancels.
    """
    reach = min(2 * jitter, MOST_JITTER)

    def answers(ask: Ask, X: Array) -> Array:
        total = floats(ask(X.copy())) if repeats % 2 else np.zeros(1)
        for _ in range(repeats // 2):
            change = X * (2 * reach * (rng.random(X.shape, np.float32) - 0.5))
            total = total + sum(
                floats(ask(access.domain.project(x))) for x in (X + change, X - change)
            )
        return total / repeats

    return access.through(answers) if repeats > 1 else access
