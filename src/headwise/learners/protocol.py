"""What a learner is given, and what it must do. Users' learners and ours follow the same rules."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import Claims, tokens
from headwise.arrays import Array
from headwise.least_squares.covariance import Fitted
from headwise.models.attention import Attention, wrap
from headwise.models.base import Model
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.oracle.ledger import CHECK_QUERIES
from headwise.probing.findings import Findings

Kept = TypeVar("Kept")


class Obstacle(NamedTuple):
    """A part round the attention that no view undoes, and Separation's way past it."""

    name: str
    learn: Callable[["Problem"], Layer]


@dataclass(eq=False, repr=False)
class Problem:
    """What a learner's `learn` gets: a way to ask, the probe's findings, and the user's limits.

    Attributes:
        rng: the generator for every random choice, so that a run can be repeated and resumed.
        attempt: how many times `learn` has been called before on this problem.
        attempts: how many times it may be called. Raise it to be called again after a `Setback`
            or a rejected model. Three rejected models end the run.
        advice: a sentence for the error, should every attempt fail.

    Those four, `ask` and the properties are public. The other fields serve the built-in methods.
    """

    access: Access
    findings: Findings
    claims: Claims
    rng: np.random.Generator
    obstacle: Obstacle | None = None
    longest: int = 256  # the length of sequence up to which the model will be checked
    accuracy: float = 0.0  # a relative error so small that less is not worth more queries
    attempt: int = 0
    attempts: int = 1
    advice: str = ""
    method: object = None  # for `Recovery.method`, if that is not the learner itself
    fit: Fitted | None = None  # the least-squares fit behind the last model, if there was one
    _kept: dict[object, Any] = field(default_factory=dict, init=False)

    def ask(self, X: ArrayLike) -> Array:
        """The oracle's float64 answers to sequences (batch, n, dim).

        They are (batch,) for a scalar output, and (batch, outputs) for a vector. A query past
        `max_norm` or `max_length` raises `Setback`, and one past the budget `BudgetExceeded`.
        """
        X = tokens(X, self.dim)
        answers = self.access.ask(X, extreme=True) if len(X) else np.empty((0, self.outputs))
        return answers[:, 0] if self.outputs == 1 else answers

    @property
    def dim(self) -> int:
        """The width of a token."""
        return self.access.dim

    @property
    def outputs(self) -> int:
        """The width of an answer, which is 1 for a scalar."""
        return len(self.findings.offset)

    @property
    def noise(self) -> float:
        """The answers' measured noise, relative to their size."""
        return self.findings.noise

    @property
    def max_norm(self) -> float | None:
        """A token no longer than this is always allowed. None means any size."""
        domain = self.access.domain
        return None if domain.free else min(domain.norm, domain.entry)

    @property
    def max_length(self) -> int | None:
        """The longest sequence that is allowed, or None."""
        return self.access.domain.max_length

    @property
    def queries_left(self) -> int | None:
        """The rest of the budget, less 280 for the check, or None. Noisy answers need more."""
        left = self.access.ledger.left
        return None if left is None else max(left - CHECK_QUERIES, 0)

    @property
    def heads(self) -> int | None:
        """The head count, if the caller gave one."""
        return self.claims.heads

    @property
    def max_heads(self) -> int | None:
        """A bound on the head count, if the caller gave one."""
        return self.claims.max_heads

    @property
    def rank(self) -> int | None:
        """A bound on each W's rank, if the caller gave one."""
        return self.claims.rank

    def outline(self) -> "Outline":
        obstacle = (
            self.obstacle.name if self.obstacle else "rotary positions" * self.findings.rotary
        )
        return Outline(
            self.dim, self.outputs, self.access.domain.norm, self.heads, obstacle or None
        )

    def __repr__(self) -> str:
        return f"Problem(dim={self.dim}, outputs={self.outputs}, noise={self.noise:.1e})"

    def once(self, make: Callable[[Self], Kept]) -> Kept:
        """`make(self)`, worked out in the first attempt and kept for the later ones."""
        if make not in self._kept:
            self._kept[make] = make(self)
        kept: Kept = self._kept[make]
        return kept

    def model_of(self, fit: Fitted) -> Attention:
        """The fit's model. The fit is kept, which spares the check from making its own."""
        self.fit = fit
        return wrap(fit.layer)


class Learner(Protocol):
    """Any object with `learn(problem)`, which returns an `Attention` or raises `Setback`.

    It states no uncertainty, since the check estimates that. Its own exceptions pass through. It
    may subclass a built-in method, or call one's `learn`.

    An optional `rules_out(outline)` returns a reason to decline the problem, or None. It is called
    before any query, and again after the probe. The outline has `dim`, `outputs` (None at first),
    `max_norm`, `heads` and `obstacle`, which names any rotary positions, block or norm after.
    """

    def learn(self, problem: Problem) -> Model: ...


@dataclass(frozen=True)
class Outline:
    """What may be known of a problem before any query."""

    dim: int
    outputs: int | None = None
    max_norm: float = np.inf
    heads: int | None = None
    obstacle: str | None = None  # what makes the oracle more than plain attention, in words


def ruled_out(learner: Learner, outline: Outline) -> str | None:
    """Why the learner cannot take such a problem, if its `rules_out` gives a reason."""
    if outline.obstacle and getattr(learner, "plain_only", False):
        return f"it takes plain attention only, and this oracle has {outline.obstacle}"
    reason: str | None = getattr(learner, "rules_out", lambda _: None)(outline)
    return reason


def priority(learner: Learner, problem: Problem) -> float | None:
    """Among several learners the highest is tried first, and one that gives None is left out."""
    if problem.outline().obstacle and getattr(learner, "plain_only", False):
        return None
    rank: float | None = getattr(learner, "priority", lambda _: 0)(problem)
    return rank
