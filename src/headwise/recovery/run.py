"""One call's checked arguments and open resources."""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from headwise.arguments import Claims, Seed, run_seed, tolerance, whole
from headwise.checking.verdict import CHECK_LENGTH, LONGEST_CHECK
from headwise.errors import BudgetExceeded, RecoveryError
from headwise.learners.protocol import Learner, Outline
from headwise.oracle.calls import Oracle
from headwise.oracle.checkpoint import Checkpoint
from headwise.oracle.gateway import SHORTEST_LIMIT, Gateway
from headwise.oracle.ledger import Observer
from headwise.oracle.workers import Workers
from headwise.progress import Reporter, reporter
from headwise.recovery.methods import methods_for, suitable


@dataclass(frozen=True)
class Run:
    gateway: Gateway
    claims: Claims
    tol: float | None
    methods: Sequence[Learner]
    rng: np.random.Generator
    check_length: int


@contextmanager
def started(
    task: str,
    oracle: Oracle,
    dim: int | None,
    *,
    max_norm: float | None = None,
    max_length: int | None = None,
    check_length: int = CHECK_LENGTH,
    tol: float | None = None,
    max_queries: int | None = None,
    max_tokens: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
    method: Learner | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
    readout_seed: int | None = None,
    **claimed: int | None,
) -> Iterator[Run]:
    """Check every argument before a file is made or a query is asked, and open the run.

    `task` is "attention", "block", "transformer", "labels" or "verify". A checkpoint stores it.
    """
    claims, seed, labels = Claims(**claimed), run_seed(rng), task == "labels"
    tol, methods = None if tol is None else tolerance(tol), methods_for(method, labels)
    check_length = whole("check_length", check_length, SHORTEST_LIMIT, LONGEST_CHECK)
    with ExitStack() as stack:
        gateway = Gateway(
            oracle,
            dim,
            max_norm=max_norm,
            max_length=max_length,
            max_queries=max_queries,
            max_tokens=max_tokens,
            batch_size=batch_size,
            report=stack.enter_context(reporter(progress)),
            observer=observer,
            labels=labels,
            readout_seed=readout_seed,
        )
        stack.enter_context(gateway.ledger.noting_queries())
        dim = gateway.domain.dim
        if task != "verify":
            suitable(methods, Outline(dim, max_norm=gateway.domain.norm, heads=claims.heads))
        claims.require_room(dim)
        if executor is not None:
            gateway.workers = stack.enter_context(Workers(executor, gateway.caller))
        if checkpoint is not None:
            store = stack.enter_context(Checkpoint(checkpoint, task, dim, seed))
            gateway.resume(store)
            seed = store.seed
        try:
            yield Run(gateway, claims, tol, methods, np.random.default_rng(seed), check_length)
        except np.linalg.LinAlgError as error:
            if gateway.ledger.stage == "learn":  # the driver lets only a user's own through
                raise
            raise RecoveryError(
                f"The linear algebra failed on these answers ({error}). The cause is unknown."
            ) from error
        except RecoveryError as error:
            if gateway.access.replay.stages and not isinstance(error, BudgetExceeded):
                error.args = (
                    f"{error}\nThis run used stored answers from the checkpoint {checkpoint}. "
                    "If the oracle has changed since, even in its precision, name another file.",
                )
            raise
