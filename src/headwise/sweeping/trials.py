"""One method on one hidden layer, and the row that it gives."""

import time
from dataclasses import dataclass
from pathlib import Path
from traceback import TracebackException
from typing import Any

import numpy as np

from headwise.errors import RecoveryError
from headwise.learners.protocol import Learner
from headwise.models.agreement import PROMISE
from headwise.models.attention import Attention, unwrap
from headwise.models.comparison import compare, distance
from headwise.oracle.calls import Oracle
from headwise.oracle.ledger import Ledger
from headwise.reasons import Cause
from headwise.recovery.call import started
from headwise.recovery.options import Options
from headwise.recovery.result import Recovery
from headwise.recovery.tasks import TASKS
from headwise.sweeping.layers import Population, oracle_of
from headwise.sweeping.precisions import Precision

PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True, kw_only=True)
class Run:
    """One run. docs/sweep.md defines the fields. The errors are None if it gave no model."""

    method: str
    kind: str
    dim: int
    heads: int
    outputs: int
    precision: str
    seed: int
    trial: int
    success: bool = False
    verified: bool = False
    error: float | None = None
    uncertainty: float | None = None
    distance: float | None = None
    broken_promise: bool = False
    queries: int
    learning_queries: int
    tokens: int
    seconds: float
    failure: str


@dataclass(frozen=True)
class Trial:
    """All that fixes one run, so that any worker can make it."""

    method: str
    learner: Learner | None
    population: Population
    precision: Precision
    seed: int
    number: int
    max_error: float
    tell_heads: bool
    options: Options

    def __call__(self) -> Run:
        population = self.population
        # Separate streams, so that a learner's generator tells it nothing of the layer.
        entropy = [self.seed, population.dim, population.heads, self.number]
        hiding, learning, noise = np.random.default_rng(entropy).spawn(3)
        truth = population.draw(hiding, self.precision.dtype)
        oracle = oracle_of(truth, population.kind, self.precision, noise)
        start = time.perf_counter()
        result, ledger, failure = self._recovered(oracle, learning)
        return Run(
            method=self.method,
            **vars(population),
            precision=self.precision.name,
            seed=self.seed,
            trial=self.number,
            seconds=time.perf_counter() - start,
            queries=ledger.queries,
            learning_queries=ledger.by_stage["learn"],
            tokens=ledger.tokens,
            failure=failure,
            **(self._judged(result, truth) if result else {}),
        )

    def _recovered(
        self, oracle: Oracle, rng: np.random.Generator
    ) -> tuple[Recovery | None, Ledger, str]:
        """The result or the best rejected model, the counts, and the reason for a failure."""
        heads, ledger = self.population.heads if self.tell_heads else None, Ledger()
        options = self.options | Options(heads=heads, method=self.learner, rng=rng, progress=False)
        try:
            with started("attention", oracle, self.population.dim, options) as call:
                ledger = call.gateway.ledger
                return TASKS["attention"](call), ledger, ""
        except (Exception, SystemExit) as error:  # a fault in one method must not end the sweep
            return self._best_rejected(error), ledger, _described(error)

    def _best_rejected(self, error: BaseException) -> Recovery | None:
        """The error's model, unless it is of another problem, as from a learner's own `recover`."""
        best = error.partial if isinstance(error, RecoveryError) else None
        if isinstance(best, Recovery) and isinstance(best.model, Attention):
            layer = unwrap(best.model)
            if (layer.dim, layer.outputs) == (self.population.dim, self.population.outputs):
                return best
        return None

    def _judged(self, result: Recovery, truth: Attention) -> dict[str, Any]:
        found = compare(result.model, truth)
        error = np.inf if found.unmatched else max((x.error for x in found.matched), default=0.0)
        broken = any(x.error > PROMISE * result.uncertainty[x.a] for x in found.matched)
        broken |= any(x.effect > PROMISE * result.error for x in found.unmatched)
        close = max(error, found.skip, found.offset) <= self.max_error
        return {
            "success": result.verified and bool(close),
            "verified": result.verified,
            "error": float(error),
            "uncertainty": float(result.uncertainty.max(initial=0)),
            "distance": distance(result.model, truth),
            "broken_promise": result.verified and broken,
        }


def _described(error: BaseException) -> str:
    """The failure on one line. A row has no traceback, so it says where a learner's code broke."""
    caught = TracebackException.from_exception(error)
    said = [str(caught)]
    if isinstance(error, RecoveryError) and error.because(Cause.PARTIAL):  # a row has no `.partial`
        said = [str(reason) for reason in error.reasons if reason.cause is not Cause.PARTIAL]
    text = f"{type(error).__name__}: {' '.join(said)}"
    outside = [x for x in caught.stack if not Path(x.filename).is_relative_to(PACKAGE)]
    if outside and not isinstance(error, RecoveryError):
        *_, last = (x for x in outside if x.filename == outside[0].filename)
        text += f" (in {last.name}, line {last.lineno})"  # a worker's copy has no file name
    return " ".join(text.split())
