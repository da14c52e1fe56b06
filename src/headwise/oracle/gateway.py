"""The one way to the oracle: it counts, budgets, batches, validates, replays and spreads."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from headwise.arguments import dimension, largest_norm, optional_whole
from headwise.arrays import Array, floats, lengths
from headwise.errors import BudgetExceeded, OracleError, RecoveryError, Setback
from headwise.oracle import jobs, spot_checks
from headwise.oracle.calls import Caller, Oracle, not_finite, require_finite
from headwise.oracle.checkpoint import Checkpoint, keys_of
from headwise.oracle.domain import Domain
from headwise.oracle.packing import unpack
from headwise.oracle.workers import Workers, freeze, thaw
from headwise.precision import balls, digits_held
from headwise.progress import Progress, Reporter

View = Callable[[Callable[[Array], Array], Array], Array]  # answers to X, made from real ones

BATCH_FLOATS = 2**18  # 2 MB a call: enough to hide a call's overhead, and it stays in cache
CHECK_QUERIES = 250  # about what a check takes, for estimates
SHORTEST_LIMIT = 3  # shorter sequences do not determine the heads (Proposition 3.1)


class Gateway:
    def __init__(
        self,
        oracle: Oracle,
        dim: int | None,
        max_length: int | None,
        max_queries: int | None,
        batch_size: int | None,
        report: Reporter,
        max_norm: float | None = None,
        labels: bool = False,
    ) -> None:
        if not callable(oracle):
            raise TypeError(f"the oracle must be callable, not {type(oracle).__name__}")
        self.dim = dimension(dim, getattr(oracle, "dim", None))
        self.max_length = optional_whole("max_length", max_length, SHORTEST_LIMIT)
        self.domain = Domain(largest_norm(max_norm))
        self._max_queries = optional_whole("max_queries", max_queries, 0)
        self._batch_size = optional_whole("batch_size", batch_size, 1)
        self.caller, self._report = Caller(oracle, labels), report
        self.workers: Workers | None = None
        self._store: Checkpoint | None = None
        self._witness: str | None = "first"
        self._view: View | None = None
        self._expected: int | None = None
        self._extra = 0  # queries that confirmed a checkpoint, less those that it has saved
        self.outputs: int | None = None
        self.digits_seen = 0  # in the longest answer, which bounds how many are right
        self.stage = "probe"
        self.by_stage = {"probe": 0, "learn": 0, "check": 0}
        self.tokens = 0
        self.largest_norm = 0.0

    @property
    def queries(self) -> int:
        return sum(self.by_stage.values())

    def expect(self, more: int) -> None:
        """Tell the progress display roughly how many queries this stage has still to ask."""
        self._expected = self.queries + more + CHECK_QUERIES * (self.stage != "check")

    def batch_size(self, length: int) -> int:
        return self._batch_size or max(1, BATCH_FLOATS // (length * self.dim))

    def chunk(self, length: int) -> int:
        """How many sequences a learner should make at once: a batch or more for every worker."""
        each = max(self.batch_size(length), BATCH_FLOATS // (length * self.dim))
        return each * (self.workers.count if self.workers else 1)

    def ask(self, X: Array, *, extreme: bool = False) -> Array:
        """The (batch, k) answers to X, all finite.

        Overflow on `extreme` inputs is the learner's setback, not the oracle's fault.
        """
        return floats(self._finite(X, extreme))

    def spend(self, X: Array) -> Array:
        """Like `ask` on extreme inputs, for a fresh array that the caller will not read again."""
        return floats(self._finite(X, extreme=True, copy=False))

    def ask_balls(self, X: Array, *, extreme: bool = False) -> Array:
        """Like `ask`, with every digit that the oracle gave."""
        answers = self._finite(X, extreme)
        return answers if answers.dtype == object else balls(answers)

    def ask_unchecked(self, X: Array) -> Array:
        """The answers to X, which may hold NaN or infinity."""
        return floats(self._answers(X.copy()))

    def run_jobs(self, work: Iterable[jobs.Job]) -> Iterator[Any]:
        """Each job's result, in order."""

        def answers(job: jobs.Job) -> Iterator[Array]:
            return (self.ask_balls(X)[:, 0] for X in job.batches())

        def paid_for(job: jobs.Job) -> tuple[bytes, int | None]:
            self._afford(len(job))
            self.by_stage[self.stage] += len(job)
            self._report(Progress(self.stage, self.queries, self._expected))
            return freeze(job), self._batch_size

        def landed(frozen: bytes) -> Any:
            result, tokens, longest = thaw(frozen)
            self.tokens, self.largest_norm = self.tokens + tokens, max(self.largest_norm, longest)
            return result

        if not self.workers:
            return (job.decode(answers(job)) for job in work)
        if self._store or self._view:  # then the answers must pass through here
            frozen = ((freeze((job, list(answers(job)))),) for job in work)
            return map(thaw, self.workers.map(jobs.decode, frozen))
        return map(landed, self.workers.map(jobs.ask_and_decode, map(paid_for, work)))

    @contextmanager
    def seen_through(self, view: View) -> Iterator[None]:
        """Learners get the view's answers, and the real queries behind them are what count."""
        self._view = view
        try:
            yield
        finally:
            self._view = None

    def resume(self, store: Checkpoint) -> None:
        """Confirm that the checkpoint is this oracle's, and from now on replay it and add to it."""

        def ask(X: Array) -> Array:
            self._afford(len(X))
            self._extra += len(X)
            if self.domain.excess(X).max() > 1:
                raise RecoveryError(f"{store.path} was made with a larger `max_norm`, or none.")
            return np.concatenate(list(self._calls(self._split(X))))

        spot_checks.confirm(store, ask)
        self._store = store

    def spot_check_next(self, name: str) -> None:
        """Have a checkpoint know the oracle by some of the next answers too."""
        self._witness = name

    def record_noise(self, floor: float, relative: float) -> None:
        """Tell a checkpoint how far the same oracle's answers may differ."""
        if self._store:
            self._store.note("noise", {"floor": floor, "relative": relative})

    def _finite(self, X: Array, extreme: bool, copy: bool = True) -> Array:
        answers = self._answers(X.copy() if copy else X)
        if (bad := not_finite(answers)).any() and extreme:
            size = lengths(X[bad]).max(axis=1).min()
            raise Setback(f"the oracle gives NaN or infinity on tokens of norm {size:.0e}")
        require_finite(X, bad)
        return answers

    def _answers(self, X: Array) -> Array:
        """X must be a C-contiguous float64 array that the oracle is free to write to."""
        answers = self._view(self._real, X) if self._view else self._real(X)
        if answers.dtype == object and self.stage == "probe":
            self.digits_seen = max(self.digits_seen, digits_held(answers))
        return answers

    def _real(self, X: Array) -> Array:
        self._afford(len(X))
        if not self._store:
            return _joined(list(self._fresh(X)))
        if not (name := self._witness):
            return self._through(self._store, X)
        count = min(spot_checks.LABEL_ROWS if self.caller.labels else spot_checks.ROWS, len(X))
        kept, self._witness = X[some := np.arange(count) * len(X) // count], None
        answers = self._through(self._store, X)
        spot_checks.pin(self._store, name, kept, answers[some])
        return answers

    def _through(self, store: Checkpoint, X: Array) -> Array:
        """Replay what the store has, and add the rest to it batch by batch."""
        keys, missing = keys_of(X), np.arange(len(X))
        if found := list(store.recall(keys)):
            replayed = np.concatenate([rows for rows, _ in found])
            missing, self.outputs = np.setdiff1d(missing, replayed), found[0][1].shape[1]
            self._extra -= len(self._count(X[replayed]))
            self._report(Progress(self.stage, self.queries, self._expected))
        for answers in self._fresh(X[missing] if found else X):
            rows, missing = np.split(missing, [len(answers)])
            # NaN may be a passing fault, which must not be replayed for ever.
            if (good := ~not_finite(answers)).any():
                store.add(keys[rows[good]], answers if good.all() else answers[good])
            found.append((rows, answers))
        order, parts = zip(*found, strict=True)
        joined, rows = _joined(list(parts)), np.concatenate(order)
        return joined if (np.diff(rows) > 0).all() else np.asarray(joined[np.argsort(rows)])

    def _fresh(self, X: Array) -> Iterator[Array]:
        for answers in self._calls(map(self._count, self._split(X))):
            yield answers
            self._report(Progress(self.stage, self.queries, self._expected))

    def _split(self, X: Array) -> list[Array]:
        size = self.batch_size(X.shape[1])
        # The probe's batches stay whole, since it looks for rows that affect each other.
        if self.workers and self.stage != "probe":
            size = min(size, max(-(-len(X) // self.workers.count), 1))
        return [X[i : i + size] for i in range(0, len(X), size)]

    def _calls(self, parts: Iterable[Array]) -> Iterator[Array]:
        if self.workers:
            sent = self.workers.map(jobs.answer, ((X, self.outputs) for X in parts))
            results = (unpack(*x) if isinstance(x, tuple) else x for x in sent)
        else:
            results = (self.caller(X, self.outputs) for X in parts)
        for answers in results:
            if self.outputs not in (None, answers.shape[1]):
                raise OracleError(
                    f"The oracle gave {self.outputs} outputs, and then {answers.shape[1]}."
                )
            self.outputs = answers.shape[1]
            yield answers

    def _afford(self, count: int) -> None:
        spent = self.queries + max(self._extra, 0)
        if self._max_queries is not None and spent + count > self._max_queries:
            total = max(self._expected or 0, self.queries + count)
            raise BudgetExceeded(
                f"max_queries={self._max_queries} ran out in the {self.stage} stage, after "
                f"{self.queries} queries. The run needs {'roughly' if self._expected else 'over'} "
                f"{total}. Raise `max_queries`."
            )

    def _count(self, X: Array) -> Array:
        if (longest := float(lengths(X).max())) > self.domain.norm:
            raise RecoveryError(f"This needs a token of norm {longest:.1e}, past `max_norm`.")
        self.by_stage[self.stage] = self.by_stage.get(self.stage, 0) + len(X)
        self.tokens += X.shape[0] * X.shape[1]
        self.largest_norm = max(self.largest_norm, longest)
        return X


def _joined(parts: list[Array]) -> Array:
    if any(part.dtype == object for part in parts):
        parts = [part if part.dtype == object else balls(part) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
