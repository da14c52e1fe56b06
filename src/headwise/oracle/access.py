"""The oracle as the probe, the learners and the check see it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from headwise.arrays import Array, floats, lengths
from headwise.errors import Overflow
from headwise.oracle.calls import not_finite, require_finite
from headwise.oracle.domain import Domain
from headwise.oracle.jobs import Job
from headwise.oracle.ledger import Ledger
from headwise.oracle.replay import Replay
from headwise.precision import as_balls

Ask = Callable[[Array], Array]
JobAnswers = Callable[[Job], Iterator[Array]]


@dataclass(frozen=True)
class Access:
    """A function from sequences (batch, n, dim) to answers (batch, outputs), and its domain.

    `Gateway.access` makes the first one. A view is a function from an access to another, so views
    compose. The real queries behind a view's answers are the ones that are counted.
    """

    domain: Domain
    answers: Ask  # floats or balls, perhaps not finite. It is free to write to its argument.
    ledger: Ledger
    replay: Replay
    chunk: Callable[[int], int]  # how many sequences of a length to make at once
    map_jobs: Callable[[Iterable[Job], JobAnswers, bool], Iterator[Any]]
    outputs: int | None = None  # the width of an answer, once it has been probed
    viewed: bool = False  # whether a view lies between this and the gateway

    @property
    def dim(self) -> int:
        return self.domain.dim

    def through(self, view: Callable[[Ask, Array], Array], domain: Domain | None = None) -> Self:
        """The access whose answers to X are `view(ask, X)`, where `ask` gives this one's."""
        answers, domain = partial(view, self.ask_raw), domain or self.domain
        return replace(self, answers=answers, domain=domain, outputs=None, viewed=True)

    def within(self, domain: Domain) -> Self:
        """The same answers, on a part of the domain."""
        return replace(self, domain=domain)

    def up_to(self, length: int) -> Self:
        """The same answers, on sequences no longer than this."""
        return self.within(replace(self.domain, max_length=self.domain.length(length)))

    def ask(self, X: Array, *, extreme: bool = False) -> Array:
        """The answers to X as floats, all finite.

        An overflow on `extreme` inputs is the caller's setback, and not the oracle's fault.
        """
        return floats(self.ask_exact(X, extreme=extreme))

    def ask_exact(self, X: Array, *, extreme: bool = False) -> Array:
        """Like `ask`, but as balls if the oracle's numbers may be longer than floats."""
        return _finite(X, self.ask_raw(X.copy()), extreme)

    def ask_scratch(self, X: Array) -> Array:
        """Like `ask` on extreme inputs, without a copy, for an array that is not read again."""
        return floats(_finite(X, self.ask_raw(X), extreme=True))

    def ask_balls(self, X: Array, *, extreme: bool = False) -> Array:
        """Like `ask`, but always as balls."""
        return as_balls(self.ask_exact(X, extreme=extreme))

    def ask_unchecked(self, X: Array) -> Array:
        """The answers to X as floats, which may hold NaN or infinity."""
        return floats(self.ask_raw(X.copy()))

    def ask_raw(self, X: Array) -> Array:
        """The answers as they come. X must be a float64 array that may be overwritten."""
        self.domain.require(X)
        return self.answers(X)

    def run_jobs(self, work: Iterable[Job]) -> Iterator[Any]:
        """Each job's result, in order."""

        def answers(job: Job) -> Iterator[Array]:
            return (self.ask_balls(X)[:, 0] for X in job.batches())

        return self.map_jobs(work, answers, self.domain.free and not self.viewed)


def _finite(X: Array, answers: Array, extreme: bool) -> Array:
    if (bad := not_finite(answers)).any() and extreme:
        size = lengths(X[bad]).max(axis=1).min()
        raise Overflow(f"the oracle gives NaN or infinity on tokens of norm {size:.0e}")
    require_finite(X, bad)
    return answers
