"""The count of a run's queries, its budget, and the reports to those who watch it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from headwise.arrays import Array, lengths
from headwise.errors import BudgetExceeded, RecoveryError
from headwise.precision import mpfs
from headwise.progress import Progress, Reporter

Observer = Callable[[str, Array, Array], object]  # gets the stage, the queries and their answers

CHECK_QUERIES = 280  # for estimates: about 250 on short sequences, and 30 on long ones


class Ledger:
    def __init__(
        self,
        max_queries: int | None = None,
        report: Reporter | None = None,
        observer: Observer | None = None,
        max_tokens: int | None = None,
    ) -> None:
        if observer is not None and not callable(observer):
            raise TypeError(f"observer must be None or a callable, not {observer!r}")
        self._max_queries, self._report, self._observer = max_queries, report, observer
        self._max_tokens = max_tokens
        self.observed = observer is not None
        self._expected: int | None = None
        self._quoted_until = 0  # the count past which the estimate is no guide to a budget
        self.stage = "probe"
        self.by_stage = {"probe": 0, "learn": 0, "check": 0}
        self.tokens = 0
        self.largest_norm = 0.0
        self.uncounted = 0  # queries that confirmed a checkpoint, less those that it has saved

    @property
    def queries(self) -> int:
        return sum(self.by_stage.values())

    @property
    def left(self) -> int | None:
        """Of the budget, if there is one."""
        spent = self.queries + max(self.uncounted, 0)
        return None if self._max_queries is None else self._max_queries - spent

    @contextmanager
    def counting_as(self, stage: str) -> Iterator[None]:
        before, self.stage = self.stage, stage
        try:
            yield
        finally:
            self.stage = before

    @contextmanager
    def noting_queries(self) -> Iterator[None]:
        """Put the count on any `RecoveryError` that leaves this block."""
        try:
            yield
        except RecoveryError as error:
            error.queries = self.queries
            raise

    def expect(self, more: int, firm: bool = True) -> None:
        """Tell the progress display roughly how many queries this stage has still to ask.

        A `firm` estimate is also given when the budget runs out, unless the run has outgrown it.
        """
        self._quoted_until = self.queries + more * firm
        self._expected = self.queries + more + CHECK_QUERIES * (self.stage != "check")

    def require_budget(self, count: int, tokens: int = 0) -> None:
        if self._max_tokens is not None and self.tokens + tokens > self._max_tokens:
            raise BudgetExceeded(f"The budget of {self._max_tokens} tokens ran out.")
        spent = self.queries + max(self.uncounted, 0)
        if self._max_queries is not None and spent + count > self._max_queries:
            needs = f"at least {spent + count}, and perhaps many more"
            if self._expected and self.queries + count <= self._quoted_until:
                needs = f"roughly {self._expected}"
            raise BudgetExceeded(
                f"max_queries={self._max_queries} ran out in the {self.stage} stage, after "
                f"{self.queries} queries. The run needs {needs}. Raise `max_queries`."
            )

    def count(self, X: Array) -> Array:
        self.add(len(X), X[..., 0].size, float(lengths(X).max()))
        return X

    def add(self, queries: int = 0, tokens: int = 0, largest_norm: float = 0.0) -> None:
        self.by_stage[self.stage] = self.by_stage.get(self.stage, 0) + queries
        self.tokens += tokens
        self.largest_norm = max(self.largest_norm, largest_norm)

    def observe(self, X: Array, answers: Array) -> None:
        """Show a counted batch to the observer. X must be a copy, which it may keep or change."""
        if self._observer is not None:
            own = mpfs(answers) if answers.dtype == object else answers.copy()
            self._observer(self.stage, X, own[:, 0] if own.shape[1] == 1 else own)

    def report(self) -> None:
        if self._report:
            self._report(Progress(self.stage, self.queries, self._expected))
