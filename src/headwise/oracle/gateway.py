"""The one way to the oracle. It splits queries into batches, and has them counted and stored."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from headwise.arguments import dimension, largest_norm, optional_whole
from headwise.arrays import Array
from headwise.errors import OracleError, RecoveryError
from headwise.oracle import jobs, spot_checks
from headwise.oracle.access import Access, JobAnswers
from headwise.oracle.calls import Caller, Oracle, joined, random_readout
from headwise.oracle.checkpoint import Checkpoint
from headwise.oracle.domain import Domain
from headwise.oracle.ledger import Ledger, Observer
from headwise.oracle.packing import unpack
from headwise.oracle.replay import Replay
from headwise.oracle.workers import Workers, freeze, thaw
from headwise.progress import Reporter

BATCH_FLOATS = 2**18  # 2 MB a call: enough to hide a call's overhead, and it stays in cache
SHORTEST_LIMIT = 3  # shorter sequences do not determine the heads (Proposition 3.1)


class Gateway:
    """The arguments are `recover`'s, and are checked here. `Caller` explains the last two."""

    def __init__(
        self,
        oracle: Oracle,
        dim: int | None,
        *,
        max_norm: float | None = None,
        max_length: int | None = None,
        max_queries: int | None = None,
        max_tokens: int | None = None,
        batch_size: int | None = None,
        report: Reporter | None = None,
        observer: Observer | None = None,
        labels: bool = False,
        readout_seed: int | None = None,
    ) -> None:
        if not callable(oracle):
            raise TypeError(f"the oracle must be callable, not {type(oracle).__name__}")
        self.domain = Domain(
            dimension(dim, getattr(oracle, "dim", None)),
            largest_norm(max_norm),
            max_length=optional_whole("max_length", max_length, SHORTEST_LIMIT),
        )
        max_queries = optional_whole("max_queries", max_queries, 0)
        self.ledger = Ledger(max_queries, report, observer, max_tokens)
        self.caller = Caller(oracle, labels, readout_seed)
        self.workers: Workers | None = None
        self._batch_size = optional_whole("batch_size", batch_size, 1)
        self._replay = Replay(self.ledger, labels)
        self._width: int | None = None  # of the oracle's own output, before any read-out

    @property
    def access(self) -> Access:
        return Access(
            self.domain, self._answers, self.ledger, self._replay, self._chunk, self._map_jobs
        )

    @property
    def uncounted_access(self) -> Access:
        """Fresh answers that confirm a checkpoint. Only the budget counts them."""
        ledger = Ledger()
        replay = Replay(ledger, self.caller.labels)
        return replace(self.access, answers=self._uncounted, ledger=ledger, replay=replay)

    @property
    def readout(self) -> Array | None:
        """The vector that the output is read along, once the oracle has answered."""
        seed = self.caller.readout_seed
        return None if seed is None or self._width is None else random_readout(seed, self._width)

    def batch_size(self, length: int) -> int:
        return self._batch_size or max(1, BATCH_FLOATS // (length * self.domain.dim))

    def resume(self, store: Checkpoint) -> None:
        """Confirm that the checkpoint is this oracle's, and from now on replay it and add to it."""

        def ask(X: Array) -> Array:
            if not self.domain.contains(X):
                raise RecoveryError(
                    f"{store.path} was made with a larger `max_norm` or `max_length`, or none."
                )
            return self._uncounted(X)

        self._replay.exact = spot_checks.confirm(store, ask)
        self._replay.store = store

    def _uncounted(self, X: Array) -> Array:
        self.ledger.require_budget(len(X))
        self.ledger.uncounted += len(X)
        return joined(list(self._calls(self._split(X))))

    def _chunk(self, length: int) -> int:
        """A batch or more for every worker."""
        each = max(self.batch_size(length), BATCH_FLOATS // (length * self.domain.dim))
        return each * (self.workers.count if self.workers else 1)

    def _answers(self, X: Array) -> Array:
        self.domain.require(X)  # the user's limits hold whatever a view makes of its domain
        self.ledger.require_budget(len(X), X[..., 0].size)
        return self._replay.answers(X, self._fresh)

    def _fresh(self, X: Array) -> Iterator[Array]:
        waiting: deque[Array] = deque()  # copies for the observer, as the oracle may write to X

        def counted(part: Array) -> Array:
            if self.ledger.observed:
                waiting.append(part.copy())
            return self.ledger.count(part)

        try:
            for answers in self._calls(map(counted, self._split(X))):
                yield answers  # first, so that a checkpoint has them even if a callback raises
                if waiting:
                    self.ledger.observe(waiting.popleft(), answers)
                self.ledger.report()
        except OracleError:  # these were counted too, and the run may go on without them
            width = (self.readout is None and self._width) or 1
            for part in waiting:
                self.ledger.observe(part, np.full((len(part), width), np.nan))
            raise

    def _split(self, X: Array) -> list[Array]:
        size = self.batch_size(X.shape[1])
        # The probe's batches stay whole, since it looks for rows that affect each other.
        if self.workers and self.ledger.stage != "probe":
            size = min(size, max(-(-len(X) // self.workers.count), 1))
        return [X[i : i + size] for i in range(0, len(X), size)]

    def _calls(self, parts: Iterable[Array]) -> Iterator[Array]:
        if self.workers:
            sent = self.workers.map(jobs.answer, ((X, self._width) for X in parts))
            replies = ((unpack(*x) if isinstance(x, tuple) else x, width) for x, width in sent)
        else:
            replies = (self.caller(X, self._width) for X in parts)
        for answers, width in replies:
            if self._width not in (None, width):
                raise OracleError(f"The oracle gave {self._width} outputs, and then {width}.")
            self._width = width
            yield answers

    def _map_jobs(
        self, work: Iterable[jobs.Job], answers: JobAnswers, direct: bool
    ) -> Iterator[Any]:
        """Workers ask the oracle themselves if `direct`, unless answers are stored or observed."""

        def counted(job: jobs.Job) -> tuple[bytes, int | None, int | None]:
            self.ledger.require_budget(len(job))
            self.ledger.add(len(job))
            self.ledger.report()
            return freeze(job), self._batch_size, self._width

        def received(frozen: bytes) -> Any:
            result, tokens, longest = thaw(frozen)
            self.ledger.add(0, tokens, longest)
            return result

        if not self.workers:
            return (job.decode(answers(job)) for job in work)
        if direct and not self._replay.store and not self.ledger.observed:
            return map(received, self.workers.map(jobs.ask_and_decode, map(counted, work)))
        frozen = ((freeze((job, list(answers(job)))),) for job in work)
        return map(thaw, self.workers.map(jobs.decode, frozen))
