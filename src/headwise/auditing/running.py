"""Running an audit."""

import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

import headwise
from headwise.arguments import Seed, optional_whole, run_seed, tokens
from headwise.arrays import Array
from headwise.auditing import cost
from headwise.auditing.auditor import Auditor
from headwise.auditing.choices import Combined, chosen_settings
from headwise.auditing.findings import RANDOM, Audit
from headwise.auditing.judging import row_of, without_luck
from headwise.auditing.rows import UNCONFIRMED
from headwise.auditing.serving import converts
from headwise.auditing.settings import Setting
from headwise.models.norms import KINDS, PLACES
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway
from headwise.progress import Reporter

Tell = Callable[[str], object]

SAMPLES = 64, 8  # sequences, and their length, if the user gives none


def audit(
    oracle: Oracle,
    dim: int | None = None,
    *,
    block: bool | None = None,
    decimals: Iterable[int] | None = None,
    noise: Iterable[float] | None = None,
    max_norm: Iterable[float] | None = None,
    max_queries: Iterable[int] | None = None,
    dtypes: Iterable[object] | None = None,
    combined: Combined = None,
    inputs: ArrayLike | None = None,
    limit: int | None = None,
    name: str = "an attention layer",
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    tell: Tell | None = None,
) -> Audit:
    """Recover your own layer with no defence and then under each defence, and give a verdict.

    Args:
        block: whether the oracle is one whole pre-norm block. None finds out.
        decimals, noise, max_norm, max_queries, dtypes: the roundings, standard deviations of added
            noise, limits on a token's norm, budgets and types to try, each by itself. If all are
            None, and `combined` is no list, a few of each and a few together.
        combined: defences to try together, such as `[{"dtype": "float16", "max_norm": 20}]`.
            True puts the harshest of each kind together, and False tries none together.
        inputs: sequences (batch, n, dim) from normal use. None: standard normal ones.
        limit: the most queries for any one setting. None: see docs/audit.md.
        name: what the report calls the layer.
        rng: a seed or a generator. Passing the result's `seed` repeats the audit.
        tell: gets the cost before any query, and then each outcome. None prints to stderr.
    """
    dim, started = Gateway(oracle, dim).domain.dim, time.perf_counter()
    if not isinstance(block, bool | None):
        raise TypeError(f"block must be True, False or None, not {block!r}")
    seed = int(rng) if isinstance(rng, Integral) else run_seed(rng) % 2**32  # JSON keeps it exact
    X = _normal_inputs(inputs, dim, seed)
    settings = chosen_settings(
        X,
        combined,
        decimals=decimals,
        noise=noise,
        max_norm=max_norm,
        max_queries=max_queries,
        dtypes=dtypes,
    )
    most = optional_whole("limit", limit, 1) or cost.first_limit(dim)
    tell = tell or partial(print, file=sys.stderr)
    tell(cost.bound(settings, most, len(X)))

    auditor = Auditor(oracle, X, block, run_seed(seed), progress)
    _try_each(auditor, settings, most, limit is None, tell)
    layer = auditor.layer
    source = RANDOM if inputs is None else "given"
    return Audit(
        name=str(name),
        dim=dim,
        outputs=auditor.outputs,
        heads=auditor.heads,
        inputs=f"{len(X):,} {source} sequences of length {X.shape[1]}",
        limit=auditor.trials[-1].limit,
        queries=auditor.queries,
        seconds=time.perf_counter() - started,
        rows=without_luck([row_of(trial, auditor) for trial in auditor.trials]),
        block=bool(auditor.block),
        norm=f"{KINDS[x.kind]} {PLACES[x.where]}" if layer and (x := layer.norm) else None,
        rotary=bool(layer and layer.rotary),
        imitated=any(setting.dtype for setting in settings) and not converts(oracle),
        seed=seed,
        version=headwise.__version__,
    )


def _normal_inputs(inputs: ArrayLike | None, dim: int, seed: int) -> Array:
    if inputs is None:
        return np.random.default_rng(run_seed(seed)).standard_normal((*SAMPLES, dim))
    if not len(X := tokens(inputs, dim, name="inputs")):
        raise ValueError("inputs must hold at least one sequence")
    return X


def _try_each(
    auditor: Auditor, settings: list[Setting], limit: int, adjusting: bool, tell: Tell
) -> None:
    started = time.perf_counter()
    for setting in settings:
        row = row_of(auditor.run(setting, limit), auditor)
        leak = ", but it leaks heads" if row.heads and row.outcome != "recovered" else ""
        doubt = ", but it may leak" * (row.reason == UNCONFIRMED)
        tell(f"{row.setting}: {row.outcome}{leak}{doubt}, {row.queries:,} queries.")
        if setting.kind == "none" and row.queries and settings[1:]:
            if adjusting and auditor.reference:
                limit = cost.later_limit(limit, row.queries)
            seconds = time.perf_counter() - started
            slowdowns = {
                x: auditor.slowdown(x.dtype) for x in settings[1:] if not auditor.too_short(x)
            }
            tell(cost.estimate(slowdowns, limit, row.queries, seconds))
