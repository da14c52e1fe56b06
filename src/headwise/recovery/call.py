"""One call's checked arguments and open resources."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from headwise.arguments import Claims, run_seed, tolerance, whole
from headwise.checking.verdict import CHECK_LENGTH, LONGEST_CHECK, Check, usual_tol
from headwise.errors import BudgetExceeded, RecoveryError
from headwise.learners.protocol import Learner, Outline
from headwise.oracle.access import Access
from headwise.oracle.calls import Oracle
from headwise.oracle.checkpoint import Checkpoint
from headwise.oracle.gateway import SHORTEST_LIMIT, Gateway
from headwise.oracle.workers import Workers
from headwise.probing.findings import Findings
from headwise.progress import reporter
from headwise.reasons import Cause
from headwise.recovery.methods import methods_for, suitable
from headwise.recovery.options import CheckOptions, Options, WholeBlockOptions


@dataclass(frozen=True)
class Call:
    gateway: Gateway
    claims: Claims
    tol: float | None
    methods: Sequence[Learner]
    rng: np.random.Generator
    check_length: int
    least_tol: float = 0.0  # below which the default for `tol` does not go

    def check(self, access: Access, findings: Findings) -> Check:
        lenient = self.tol is None and self.least_tol > usual_tol(findings.noise)
        tol = self.least_tol if lenient else self.tol
        return Check(access.up_to(self.check_length), findings, tol, self.rng)


@contextmanager
def started(
    task: str,
    oracle: Oracle,
    dim: int | None,
    options: Options,
    max_tokens: int | None = None,
    readout_seed: int | None = None,
) -> Iterator[Call]:
    """Check every argument before a file is made or a query is asked, and open the run.

    `task` is "verify", or a key of `TASKS`. A checkpoint stores it.
    """
    known = {"verify": CheckOptions, "whole": WholeBlockOptions}.get(task, Options).__annotations__
    if unknown := options.keys() - known:
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; use {', '.join(known)}")
    claims = Claims(options.get("heads"), options.get("max_heads"), options.get("rank"))
    seed, tol = run_seed(options.get("rng")), options.get("tol")
    tol = None if tol is None else tolerance(tol)
    methods = methods_for(options.get("method"), labels := task == "labels")
    length = options.get("check_length", CHECK_LENGTH)
    length = whole("check_length", length, SHORTEST_LIMIT, LONGEST_CHECK)
    with ExitStack() as stack:
        gateway = Gateway(
            oracle,
            dim,
            max_norm=options.get("max_norm"),
            max_length=options.get("max_length"),
            max_queries=options.get("max_queries"),
            max_tokens=max_tokens,
            batch_size=options.get("batch_size"),
            report=stack.enter_context(reporter(options.get("progress"))),
            observer=options.get("observer"),
            labels=labels,
            readout_seed=readout_seed,
        )
        stack.enter_context(gateway.ledger.noting_queries())
        dim = gateway.domain.dim
        if task != "verify":
            suitable(methods, Outline(dim, max_norm=gateway.domain.norm, heads=claims.heads))
        claims.require_room(dim)
        if (executor := options.get("executor")) is not None:
            gateway.workers = stack.enter_context(Workers(executor, gateway.caller))
        if (path := options.get("checkpoint")) is not None:
            gateway.resume(store := stack.enter_context(Checkpoint(path, task, dim, seed)))
            seed = store.seed
        try:
            yield Call(gateway, claims, tol, methods, np.random.default_rng(seed), length)
        except np.linalg.LinAlgError as error:
            if gateway.ledger.stage == "learn":  # the driver lets only a user's own through
                raise
            raise RecoveryError(
                f"The linear algebra failed on these answers ({error}). The cause is unknown."
            ) from error
        except RecoveryError as error:
            if gateway.access.replay.stages and not isinstance(error, BudgetExceeded):
                error.add(Cause.STORED_ANSWERS(path=str(path)))
            raise
