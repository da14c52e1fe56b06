"""A carrier, which is a step that no head scores, found before any key is known.

The answers to the steps c and −c cancel only if every head gives both the same weight.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from headwise.arrays import Array, lengths, norm, unit
from headwise.errors import Setback
from headwise.learners.scores.differences import Differences
from headwise.least_squares.driver import Step, descended

FIRST_WIDTH = 64  # of the slice that is searched. It must be well past the count of heads.
TURN = 0.05  # the angle of a finite difference, and the change in a site's setting
STEPS, STALL, DAMPING = 15, 0.85, 1e-2
AT_NOISE = 100  # times the answers' precision
ROOM = 0.6  # of the longest step, so that others can be added to a carrier

Sites = Callable[[float], Differences]  # from a setting that is only roughly known, such as an eps


@dataclass(frozen=True)
class Carrier:
    sites: Sites | None
    g: Differences
    basis: Array  # of the slice
    step: Array
    setting: float = 0

    def uneven(self, steps: Array) -> Array:
        """The answers' even part over the size of their odd part, which a null step would lack."""
        forth, back = self.g(np.array([steps, -steps]))
        return np.asarray((forth + back) / lengths(forth - back)[..., None].clip(min=1e-300))

    @cached_property
    def residual(self) -> Array:
        return self.uneven(self.step)

    @property
    def misfit(self) -> float:
        return norm(self.residual)

    def moved(self, turn: Array, change: float) -> "Carrier":
        step, setting = norm(self.step) * unit(unit(self.step) + turn), self.setting + change
        g = self.sites(setting) if self.sites and change else self.g
        return replace(self, g=g, step=step, setting=setting)

    def linearised(self, damping: float) -> Step["Carrier"]:
        across = np.linalg.qr(np.vstack([self.step, self.basis]).T)[0].T[1 : len(self.basis)]
        turned = norm(self.step) * unit(unit(self.step) + TURN * np.array([across, -across]))
        J = np.subtract(*self.uneven(turned))
        sides = (self.moved(0 * self.step, x * TURN).residual for x in (1, -1))
        J = np.vstack([J, np.subtract(*sides) if self.sites else 0 * J[0]]) / (2 * TURN)
        gram, scale = J @ J.T, np.mean(lengths(J) ** 2) + 1e-300

        def take(damping: float) -> Carrier:
            x = np.linalg.solve(gram + damping * scale * np.eye(len(J)), -J @ self.residual)
            return self.moved(x[:-1] @ across, float(x[-1].clip(-1, 1)))

        return Step(take, least=1e-6, most=10)


def find_carrier(g: Differences, soft: float, sites: Sites | None = None) -> Carrier:
    """In wider and wider slices. With `sites`, of which `g` is at 0, it finds a setting."""
    # At right angles to the centre, opposite steps give tokens of one length.
    rows = np.linalg.qr(np.vstack([g.q, g.basis[1:]]).T)[0].T[1:]
    found, width = Carrier(sites, g, rows, rows[0] * min(2 * soft, ROOM * g.reach / 1.25)), 0
    while width < len(rows):
        width = max(2 * width, FIRST_WIDTH)
        found = descended(replace(found, basis=rows[:width]), STEPS, STALL, DAMPING)
        if found.misfit < AT_NOISE * g.findings.precision:
            return found
    raise Setback("no step is scored by none of the heads")
