"""Running an audit."""

import sys
import time
from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import Seed, optional_whole, run_seed, tokens
from headwise.auditing.auditor import Auditor
from headwise.auditing.findings import Audit
from headwise.auditing.settings import sweep
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway
from headwise.progress import Reporter

SAMPLES = 64, 8  # sequences, and their length, if the user gives none
LEAST, FACTOR = 110_000, 5  # a setting may take this many queries, or so many times the first run's


def audit(
    oracle: Oracle,
    dim: int | None = None,
    *,
    decimals: Iterable[int] | None = None,
    noise: Iterable[float] | None = None,
    max_norm: Iterable[float] | None = None,
    max_queries: Iterable[int] | None = None,
    inputs: ArrayLike | None = None,
    limit: int | None = None,
    name: str = "an attention layer",
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    tell: Callable[[str], object] | None = None,
) -> Audit:
    """Recover your own layer with no defence, and then under each defence by itself.

    Args:
        decimals, noise, max_norm, max_queries: the roundings, standard deviations of added noise,
            limits on a token's norm, and budgets to try. If all are None, a few of each.
        inputs: sequences (batch, n, dim) from normal use. None: standard normal ones.
        limit: the most queries for any one setting. None: see docs/audit.md.
        name: what the report calls the layer.
        tell: gets the cost before any query, and then each outcome. None prints to stderr.
    """
    access = Gateway(oracle, dim).access
    d, seed, started = access.dim, run_seed(rng), time.perf_counter()
    settings = sweep(d, decimals, noise, max_norm, max_queries)
    most = optional_whole("limit", limit, 1) or max(LEAST, 16 * d * d)
    if inputs is None:
        X = np.random.default_rng(seed).standard_normal((*SAMPLES, d))
    elif not len(X := tokens(inputs, d, name="inputs")):
        raise ValueError("inputs must hold at least one sequence")
    tell = tell or partial(print, file=sys.stderr)
    total = sum(len(X) + min(most, x.budget) for x in settings)
    tell(f"This audit makes {len(settings)} recoveries, and asks at most {total:,} queries in all.")

    auditor, rows = Auditor(oracle, access, X, seed, progress), []
    for setting in settings:
        rows.append(row := auditor.row(setting, most))
        tell(f"{row.setting}: {row.outcome}, {row.queries:,} queries.")
        if setting.kind == "none" and auditor.reference and limit is None:
            most = min(most, max(LEAST, FACTOR * row.queries))
            tell(f"Each further recovery asks at most {most:,} queries.")
    source = "standard normal" if inputs is None else "given"
    return Audit(
        name=str(name),
        dim=d,
        outputs=auditor.outputs,
        heads=auditor.reference.model.heads if auditor.reference else None,
        inputs=f"{len(X):,} {source} sequences of length {X.shape[1]}",
        limit=most,
        queries=access.ledger.queries + sum(row.queries for row in rows),
        seconds=time.perf_counter() - started,
        rows=tuple(rows),
    )
