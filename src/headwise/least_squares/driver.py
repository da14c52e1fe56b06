"""The one loop of nonlinear least squares: Levenberg–Marquardt, or Gauss–Newton if undamped."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

LEAST, MOST = 1e-14, 1e3  # damping: the rounding in a Gram matrix of unit columns, and a standstill


class Guess(Protocol):
    """Values for a problem's unknowns."""

    @property
    def misfit(self) -> float:
        """The norm of the residual."""

    def linearised(self, damping: float) -> "Step[Self]":
        """`damping` is the first that will be tried."""


G = TypeVar("G", bound=Guess)


@dataclass(frozen=True)
class Step(Generic[G]):
    take: Callable[[float], G]  # with this damping
    forecast: Callable[[], float] = lambda: math.nan  # the share of χ² to gain, if that is known
    least: float = LEAST  # damping
    most: float = MOST
    growth: float = 10  # of the damping, after a step that gains nothing


def descent(guess: G, steps: int, stall: float, damping: float = 0) -> Iterator[G]:
    """Each better guess, for at most `steps`, or until one leaves over `stall` of the misfit.

    A forecast of much more to gain overrules a stall, and one of little ends the search at once.
    """
    worthwhile = 4 * (1 - stall**2)
    for _ in range(steps):
        step = guess.linearised(damping)
        while not (trial := step.take(damping)).misfit < guess.misfit:
            damping *= step.growth
            if not 0 < damping <= step.most or step.forecast() < worthwhile:
                return
        left, guess = trial.misfit / guess.misfit, trial
        yield guess
        if left > 1 - (1 - stall) / 10 or (left > stall and not step.forecast() >= worthwhile):
            return
        damping = damping and max(damping / 10, step.least)


def descended(guess: G, steps: int, stall: float, damping: float = 0) -> G:
    """The last of `descent`."""
    return (deque(descent(guess, steps, stall, damping), maxlen=1) or [guess])[0]
