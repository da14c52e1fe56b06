"""What a check works with, and its verdict on whether a model may be called right."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from headwise.arrays import Array, norm, relative
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.oracle.domain import Domain
from headwise.probing.findings import Findings
from headwise.reasons import Reason

LENGTHS = (3, 8)  # two tokens cannot tell (W, v) from (−W, −v)
CHECK_LENGTH = 256  # the longest sequence to try, unless the user says otherwise
LONGEST_CHECK = 2**17  # ten such sequences of 1,024 entries a token take 10 GB
NOISE_SLACK = 10  # the probe's figure for the noise is rough, and is taken on softer scores
UNKNOWN = 0.05  # past this, ten times a head's uncertainty is a poor bound on its error
UNKNOWN_IF_COARSE = 0.3  # past this, not even a head's presence is shown


@dataclass(frozen=True)
class Verdict:
    """What `Recovery` reports of a check."""

    error: float
    uncertainty: Array
    noise: float
    length: int  # of the longest sequence that was checked
    tol: float | None
    veto: str | None = None  # an objection that the figures above do not show
    final: bool = False  # whether it would hold against any other model too
    advice: tuple[Reason, ...] = ()
    input_limit: float | None = None  # on entries, past which the oracle clips or overflows
    unit_uncertainty: Array | None = None
    unknown: float = UNKNOWN  # the limit on a head's uncertainty, if the answers are fine

    @property
    def limit(self) -> float:
        """On the error."""
        return usual_tol(self.noise) if self.tol is None else self.tol

    @property
    def objection(self) -> str | None:
        """Why the model fails, if it does."""
        if self.veto:
            return self.veto
        if not self.error <= self.limit:
            return f"the model's outputs are off by {self.error:.1e}, and tol is {self.limit:.1e}"
        # Coarse answers cannot confirm a head as closely, so from a noise of 1e-4 the limit rises.
        limit = np.clip(5 * np.sqrt(self.noise), self.unknown, UNKNOWN_IF_COARSE)
        if np.all(self.uncertainty <= limit):
            return None
        h = int(np.argmax(self.uncertainty))
        return f"the answers do not confirm head {h}: its uncertainty is {self.uncertainty[h]:.1e}"

    def with_error(self, error: float) -> Self:
        """Once another group of queries has given this error."""
        return replace(self, error=float(np.max([self.error, error])))

    def refused(self, objection: str, final: bool = False) -> Self:
        return replace(self, veto=objection, final=final)


@dataclass(frozen=True)
class Check:
    access: Access  # its domain's `max_length` is the longest sequence to try
    findings: Findings
    tol: float | None
    rng: np.random.Generator

    @property
    def domain(self) -> Domain:
        return self.access.domain

    @property
    def lengths(self) -> list[int]:
        """Of the short sequences."""
        return [self.domain.length(n) for n in LENGTHS]

    def on(self, access: Access) -> Self:
        return replace(self, access=access)

    def within(self, domain: Domain) -> Self:
        """On the tokens of another domain."""
        return self.on(self.access.within(replace(domain, max_length=self.domain.max_length)))

    def verdict(self, error: float, uncertainty: Array) -> Verdict:
        """On short sequences."""
        return Verdict(error, uncertainty, self.findings.noise, self.lengths[-1], self.tol)

    def unconfirmed(self, heads: int, objection: str, error: float = np.inf) -> Verdict:
        return Verdict(error, np.full(heads, np.inf), self.findings.noise, 0, self.tol, objection)

    def mismatch(self, layer: Layer, objection: str) -> Verdict:
        """For a model of another kind than the oracle, with its error on ordinary tokens."""
        answers = self.access.ask(X := self.domain.sample(16, LENGTHS[0], 1, self.rng))
        error = relative(norm(answers - layer.rounded(X)), norm(answers))
        return self.unconfirmed(len(layer.heads), objection, error)


def usual_tol(noise: float) -> float:
    return float(min(noise ** (1 / 3), 0.1))


def widened(uncertainties: Array, misfit: float, slack: float = NOISE_SLACK) -> Array:
    """Widen a fit's standard errors, if fresh answers miss it by more than their noise."""
    return uncertainties * max(1, misfit / slack)
