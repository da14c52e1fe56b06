"""Views: other functions whose answers are made from the oracle's."""

import numpy as np

from headwise.arrays import Array, dots, floats
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.oracle.domain import Domain
from headwise.precision import difference

MOST_JITTER = 0.02  # larger changes would bend the answers
INTERIOR = 0.995  # of √d. Nearer the surface, tokens grow until their residual drowns the heads.


def odd_part(access: Access) -> Access:
    """T(X) − T(−X), which is attention if T is a Transformer (Theorem 5.3)."""

    def answers(ask: Ask, X: Array) -> Array:
        negated = -X  # before the oracle can write to X
        return difference(ask(X), ask(negated))

    return access.through(answers)


def norm_undone(
    access: Access, before: Norm, skip: Array | None = None, largest: float = np.inf
) -> Access:
    """What follows a norm, on normalised tokens z. Those fill the ball of radius √d.

    The norm turns z · √(eps / (1 − |z|²/d)) into z. For a z on the surface, that is cut to entries
    of about `largest`. The raw last token's `skip` is taken out of the answers.
    """
    d, limit = access.dim, access.domain.norm

    def answers(ask: Ask, Z: Array) -> Array:
        seen = before.centred(Z)
        room = np.maximum(1 - dots(seen, seen) / d, before.eps * (8 / largest) ** 2)
        Z *= np.sqrt(before.eps / room)[..., None]
        residual = 0 if skip is None else Z[:, -1] @ skip
        return floats(ask(Z)) - residual

    radius = INTERIOR / np.sqrt(1 / d + before.eps / limit**2)
    return access.through(answers, Domain(d, radius, max_length=access.domain.max_length))


def without_gain(access: Access, after: Norm) -> Access:
    """The output of a final norm, before its gain and bias."""
    return access.through(lambda ask, X: after.centred((floats(ask(X)) - after.bias) / after.gain))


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
