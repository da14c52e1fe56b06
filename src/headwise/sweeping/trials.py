"""One method on one hidden layer, and the row that it gives."""

import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, is_dataclass, replace
from functools import cached_property
from hashlib import sha256
from numbers import Number
from pathlib import Path
from traceback import TracebackException
from typing import Any

import numpy as np

from headwise.errors import RecoveryError
from headwise.learners.protocol import Learner
from headwise.models.agreement import PROMISE
from headwise.models.base import Model, attention_of
from headwise.models.block import Block
from headwise.models.comparison import compare, distance
from headwise.oracle.ledger import Ledger
from headwise.reasons import Cause
from headwise.recovery.call import started
from headwise.recovery.methods import name_of
from headwise.recovery.options import Options
from headwise.recovery.result import Recovery
from headwise.recovery.tasks import TASKS
from headwise.sweeping.layers import Given, Population
from headwise.sweeping.oracles import oracle_of
from headwise.sweeping.precisions import Precision
from headwise.sweeping.runs import VERSION, Run
from headwise.tables import printable

PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Rules:
    """What all the runs of a sweep share."""

    seed: int
    max_error: float
    tell_heads: bool
    tol: float | None
    max_norm: float | None
    max_seconds: float | None


@dataclass(frozen=True)
class Trial:
    """All that fixes one run, so that any worker can make it."""

    population: Population
    precision: Precision
    budget: int | None
    number: int
    method: str
    learner: Learner | None
    rules: Rules

    @cached_property
    def labels(self) -> dict[str, Any]:
        """The fields of its row that are known before the run."""
        layers = {name: getattr(self.population, name) for name in Population.__annotations__}
        labels = {"method": self.method, **layers, "precision": self.precision.name}
        labels |= {"max_queries": self.budget, "seed": self.rules.seed, "trial": self.number}
        fixed = labels, asdict(self.rules), self.population.stamp(), _settings(self.learner)
        return labels | {"key": VERSION + sha256(ascii(fixed).encode()).hexdigest()[:16]}

    @property
    def blank(self) -> Run:
        return Run(**self.labels)

    def __call__(self, report: Callable[[Run], object] | None = None) -> Run:
        """`report` gets the row so far after each batch of queries."""
        population, rules, ledger = self.population, self.rules, Ledger()
        # Separate streams, so that a learner's generator tells it nothing of the layer.
        entropy = [rules.seed, population.dim, population.heads, self.number]
        hiding, learning, noise = np.random.default_rng(entropy).spawn(3)
        truth = population.draw(hiding, self.precision.dtype)
        kind = "random" if isinstance(population, Given) else population.kind
        oracle, start = oracle_of(truth, kind, self.precision, noise), time.perf_counter()

        def so_far(failure: str = "") -> Run:
            return replace(
                self.blank,
                queries=ledger.queries,
                learning_queries=ledger.by_stage["learn"] + ledger.by_stage.get("units", 0),
                tokens=ledger.tokens,
                seconds=time.perf_counter() - start,
                failure=failure,
            )

        options = Options(tol=rules.tol, max_norm=rules.max_norm, max_queries=self.budget)
        options |= Options(method=self.learner, rng=learning, progress=False)
        if rules.tell_heads:
            options |= Options(heads=population.heads, rank=population.rank)
        if report:
            options["progress"] = lambda _: report(so_far())
        task = population.form if population.form in TASKS else "attention"
        result: Recovery | None
        try:
            with started(task, oracle, population.dim, options) as call:
                ledger = call.gateway.ledger
                # The check must not turn away a model that is as close as success needs.
                result, row = TASKS[task](replace(call, least_tol=rules.max_error)), so_far()
        except (Exception, SystemExit) as error:  # a fault in one method must not end the sweep
            result, row = _best_rejected(error, truth), so_far(failure=_described(error))
        return _judged(row, result, truth, rules.max_error) if result else row


def _settings(learner: object) -> object:
    """A frozen dataclass's name and plain fields. Other learners may change as they run."""
    if not (is_dataclass(learner) and "__setattr__" in vars(type(learner))):
        return learner is None
    own = {x.name: getattr(learner, x.name) for x in fields(learner)}
    return name_of(learner), {k: text for k, x in own.items() if (text := _text(x)) is not None}


def _text(x: Any) -> str | None:
    """The same in every process. Other objects have none, since they may hold a run's state."""
    if isinstance(x, Number | str):
        return str(x)
    if isinstance(x, tuple | frozenset):
        parts = [str(_text(y)) for y in x]
        return repr(parts if isinstance(x, tuple) else sorted(parts))
    return repr(_settings(x)) if is_dataclass(x) else getattr(x, "__qualname__", None)


def _best_rejected(error: BaseException, truth: Model) -> Recovery | None:
    """The error's model, unless it is of another problem, as from a learner's own `recover`."""
    best = error.partial if isinstance(error, RecoveryError) else None
    if not isinstance(best, Recovery) or not isinstance(best.model, type(_sought(truth))):
        return None
    shapes = {attention_of(model).skip.shape for model in (best.model, truth)}
    return best if len(shapes) == 1 else None


def _sought(truth: Model) -> Model:
    return truth.attention if isinstance(truth, Block) else truth


def _judged(row: Run, result: Recovery, truth: Model, max_error: float) -> Run:
    found = compare(result.model, _sought(truth))
    error = np.inf if found.unmatched else max((x.error for x in found.matched), default=0.0)
    broken = any(x.error > PROMISE * result.uncertainty[x.a] for x in found.matched)
    broken |= any(x.effect > PROMISE * result.error for x in found.unmatched)
    return replace(
        row,
        success=result.verified and bool(max(error, found.skip, found.offset) <= max_error),
        verified=result.verified,
        error=float(error),
        uncertainty=float(result.uncertainty.max(initial=0)),
        distance=float(distance(result.model, _sought(truth))),
        broken_promise=result.verified and bool(broken),
    )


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
    return printable(" ".join(text.split()))
