"""One call's checked arguments and open resources."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from headwise.arguments import Claims, Seed, run_seed, tolerance
from headwise.checking.check import Verdict
from headwise.errors import RecoveryError
from headwise.learners.fit import Fit
from headwise.learners.fit.rounds import too_large
from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.models.transformer import Model
from headwise.oracle.calls import Oracle
from headwise.oracle.checkpoint import Checkpoint
from headwise.oracle.gateway import Gateway
from headwise.oracle.workers import Workers
from headwise.progress import Reporter, reporter
from headwise.recovery.result import Recovery

Method = Isolation | Interpolation | Fit


@dataclass(frozen=True)
class Run:
    gateway: Gateway
    claims: Claims
    tol: float | None
    method: Method | None
    rng: np.random.Generator
    polish: bool = True

    def result(self, model: Model, verdict: Verdict, noise: float, method: object) -> Recovery:
        return Recovery(
            model=model,
            queries=self.gateway.queries,
            tokens=self.gateway.tokens,
            largest_norm=self.gateway.largest_norm,
            queries_by_stage=dict(self.gateway.by_stage),
            verified=verdict.objection is None,
            error=verdict.error,
            noise=noise,
            uncertainty=verdict.uncertainty,
            method=method,
        )


@contextmanager
def started(
    problem: str,
    oracle: Oracle,
    dim: int | None,
    *,
    max_norm: float | None,
    max_length: int | None,
    tol: float | None,
    max_queries: int | None,
    batch_size: int | None,
    rng: Seed,
    progress: bool | Reporter | None,
    method: Method | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    **claimed: int | None,
) -> Iterator[Run]:
    """Every argument is checked before a file is made or a query is asked."""
    claims, seed = Claims(**claimed), run_seed(rng)
    tol = None if tol is None else tolerance(tol)
    with ExitStack() as stack:
        report = stack.enter_context(reporter(progress))
        labels = problem == "labels"
        gateway = Gateway(
            oracle, dim, max_length, max_queries, batch_size, report, max_norm, labels
        )
        if problem != "verify":
            _require_suitable(method, gateway, claims, labels)
        claims.require_room(gateway.dim)
        if executor is not None:
            gateway.workers = stack.enter_context(Workers(executor, gateway.caller))
        if checkpoint is not None:
            store = stack.enter_context(Checkpoint(checkpoint, problem, gateway.dim, seed))
            gateway.resume(store)
            seed = store.seed
        yield Run(gateway, claims, tol, method, np.random.default_rng(seed))


def _require_suitable(method: object, gateway: Gateway, claims: Claims, labels: bool) -> None:
    if method is not None and not isinstance(method, Method):
        raise TypeError(
            f"method must be None, Isolation(), Interpolation() or Fit(): not {method!r}"
        )
    limit = "from labels" if labels else "within max_norm" if gateway.domain.limited else None
    if limit and isinstance(method, Isolation | Interpolation):
        raise ValueError(f"{type(method).__name__} cannot work {limit}; use Fit")
    if (limit or isinstance(method, Fit)) and (reason := too_large(gateway.dim, 1, claims.heads)):
        raise RecoveryError(f"{reason}." + (f" No other method works {limit}." if limit else ""))
