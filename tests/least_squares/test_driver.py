"""The one loop of descent, on Rosenbrock's valley."""

from dataclasses import dataclass

import numpy as np
import pytest

from headwise.least_squares.driver import Step, descended, descent


@dataclass
class Valley:
    x: np.ndarray

    def residual(self):
        return np.array([10 * (self.x[1] - self.x[0] ** 2), 1 - self.x[0]])

    @property
    def misfit(self):
        return np.linalg.norm(self.residual())

    def linearised(self, damping):
        J = np.array([[-20 * self.x[0], 10], [-1, 0]])
        gram, slope = J.T @ J, J.T @ self.residual()
        return Step(
            lambda damping: Valley(self.x - np.linalg.solve(gram + damping * np.eye(2), slope))
        )


START = Valley(np.array([-1.2, 1]))


def test_damping_leads_down_the_valley_and_every_step_gains():
    path = list(descent(START, 100, stall=0.9999, damping=1e-3))
    assert path[-1].x == pytest.approx([1, 1])
    assert np.all(np.diff([guess.misfit for guess in path]) < 0)


def test_an_undamped_step_that_overshoots_is_not_taken():
    assert descended(START, 100, stall=0.9999) is START


def test_a_stall_ends_the_descent():
    assert descended(START, 100, stall=0.5, damping=1e-3).misfit > 1
