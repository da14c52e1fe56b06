"""Answers less the answer to the last token alone, which leaves only what the heads add."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from headwise.arrays import Array
from headwise.oracle.access import Access
from headwise.oracle.views import averaged
from headwise.probing.findings import Findings


@dataclass(frozen=True)
class Differences:
    """For [q + u_1, ..., q + u_m, q] that is Σ_h Σ_i weight[h, i] · u_i v_h."""

    access: Access
    findings: Findings
    linear: Array  # (d, k): the answer to [q] is q @ linear + offset
    q: Array  # the last token at which the heads were found
    basis: Array  # (d, d): random orthonormal directions to step along
    rng: np.random.Generator
    shifted: bool = False  # whether each head adds unknown constants to its score and its value

    def __call__(self, u: Array, copies: int = 1) -> Array:
        """For [q + u, q], and u of any leading shape. Copies of q lower a score by ln(copies)."""
        d, alone = len(self.q), self.alone(self.q)
        flat, count = u.reshape(-1, d), self.access.chunk(1 + copies)
        answers = np.empty((len(flat), len(alone)))
        for at in range(0, len(flat), count):
            X = np.empty((len(flat[at : at + count]), 1 + copies, d))
            X[:, 1:] = self.q
            np.add(self.q, flat[at : at + count], out=X[:, 0])
            np.subtract(self.ask(X), alone, out=answers[at : at + count])
        return answers.reshape(*u.shape[:-1], -1)

    def ask(self, X: Array) -> Array:
        answers = self.access.ask_scratch(X.reshape(-1, *X.shape[-2:]))
        return answers.reshape(*X.shape[:-2], -1)

    def alone(self, q: Array) -> Array:
        return np.asarray(q @ self.linear + self.findings.offset)

    @property
    def reach(self) -> float:
        """The domain's radius, or less if q leaves little room for steps."""
        radius = self.access.domain.radius
        return float(min(radius, 1.25 * np.sqrt(radius**2 - self.q @ self.q)))

    def hidden(self, last: Array, answers: Array) -> Array:
        """The directions along which these answers do not show what the heads add."""
        return np.empty((0, answers.shape[-1]))

    def averaged(self, repeats: int) -> Self:
        """The same function from so many answers a query, which divides the noise by their root."""
        access = averaged(self.access, repeats, self.findings.precision, self.rng)
        return replace(self, access=access)

    def fitting(self, u: Array) -> Array:
        """Each step from q, shortened as far as the domain needs."""
        return np.asarray(u * self.access.domain.room(self.q, u)[..., None])
