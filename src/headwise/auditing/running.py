"""Running an audit."""

import sys
import time
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from headwise.adapters.entries import from_torch, is_module
from headwise.arguments import Seed, optional_whole, run_seed, tokens
from headwise.arrays import Array
from headwise.auditing import cost
from headwise.auditing.attacks import Imitator
from headwise.auditing.auditor import Auditor
from headwise.auditing.choices import Combined, chosen_settings
from headwise.auditing.exact import Exact
from headwise.auditing.findings import RANDOM, Audit
from headwise.auditing.judging import rows_of, verdict_of
from headwise.auditing.referee import Ordinary, Referee
from headwise.auditing.settings import Setting
from headwise.auditing.target import SEES, Target, is_torch_oracle
from headwise.extras import installed, require
from headwise.models.norms import KINDS, PLACES
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway
from headwise.progress import Reporter, reporter
from headwise.version import __version__

Tell = Callable[[str], object]

SAMPLES = 64, 8  # sequences, and their length, if the user gives none
MAX_STEPS = 10**7


def audit(
    oracle: Oracle,
    dim: int | None = None,
    *,
    block: bool | None = None,
    sees: str | None = None,
    decimals: Iterable[int] | None = None,
    noise: Iterable[float] | None = None,
    max_norm: Iterable[float] | None = None,
    max_queries: Iterable[int] | None = None,
    max_tokens: Iterable[int] | None = None,
    dtypes: Iterable[object] | None = None,
    combined: Combined = None,
    inputs: ArrayLike | None = None,
    limit: int | None = None,
    steps: int | None = None,
    device: object = None,
    name: str = "an attention layer",
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    tell: Tell | None = None,
) -> Audit:
    """Try to copy your own layer, with no defence and then under each defence, and give a verdict.

    Args:
        oracle: a torch module, or a function from (batch, n, dim) to every position's output or
            the last one's.
        block: whether the oracle is one whole pre-norm block. None finds out.
        sees: "all" or "last": which positions' outputs the attacker reads. None is all there are.
        decimals, noise, max_norm, max_queries, max_tokens, dtypes: the roundings, standard
            deviations of added noise, limits on a token's norm, budgets and types to try, each by
            itself. If all are None, and `combined` is no list, the defaults of docs/audit.md.
        combined: defences to try together, such as `[{"dtype": "float16", "max_norm": 20}]`.
            True puts the harshest of each kind together, and False tries none together.
        inputs: sequences (batch, n, dim) from normal use. None: 64 standard normal ones, n = 8.
        limit: the most queries for any one attack. None is a backstop: 2,000,000, or 16d² or five
            times the first recovery's if that is more. Imitation also keeps at most 1 GB of them.
        steps: the most steps in one training of a copy, up to 10 million. 0 leaves imitation out.
            None is 4,000, and fewer in proportion past 500,000 parameters, down to 250.
        device: where copies are trained. None is the module's own device, or else the CPU.
        name: what the report calls the layer.
        rng: a seed or a generator. Passing the result's `seed` repeats the audit.
        tell: gets the cost before any query, and then each finding. None prints to stderr.
    """
    started = time.perf_counter()
    oracle = from_torch(oracle, dim=dim) if is_module(oracle) else oracle
    dim = Gateway(oracle, dim).domain.dim
    if not isinstance(block, bool | None):
        raise TypeError(f"block must be True, False or None, not {block!r}")
    if sees not in (None, *SEES):
        raise ValueError(f'sees must be "all" or "last", not {sees!r}')
    steps = optional_whole("steps", steps, 0, MAX_STEPS)
    device = _device(device, oracle)
    seed = int(rng) if isinstance(rng, Integral) else run_seed(rng) % 2**32  # JSON keeps it exact
    generator = np.random.default_rng(run_seed(seed))
    X, ordinary = _normal_inputs(inputs, dim, generator)
    settings = chosen_settings(
        X,
        combined,
        decimals=decimals,
        noise=noise,
        max_norm=max_norm,
        max_queries=max_queries,
        max_tokens=max_tokens,
        dtypes=dtypes,
    )
    most = optional_whole("limit", limit, 1) or cost.first_limit(dim)
    tell = tell or partial(print, file=sys.stderr)
    tell(cost.bound(settings, most, len(X), dim))

    target = Target(oracle, ordinary.draw(2, ordinary.length, generator), sees, run_seed(seed))
    exact, referee = Exact(target, block, run_seed(seed)), Referee(target, ordinary, generator)
    imitator = Imitator(target, referee, device, run_seed(seed)) if device and steps != 0 else None
    auditor = Auditor(exact, referee, imitator, X, steps)
    _try_each(auditor, settings, most, limit is None, tell, progress)
    rows, layer = rows_of(auditor), exact.layer
    source = RANDOM if inputs is None else "given"
    return Audit(
        name=str(name),
        verdict=verdict_of(rows, auditor),
        rows=rows,
        dim=dim,
        outputs=target.outputs,
        sees=target.sees,
        parameters=auditor.parameters,
        heads=sum(x.heads for x in target.truth) if target.truth else exact.heads,
        block=bool(exact.block and exact.applies),
        norm=f"{KINDS[x.kind]} {PLACES[x.where]}" if layer and (x := layer.norm) else None,
        rotary=bool(layer and layer.rotary),
        architecture=None if not imitator else "known" if imitator.blank else "guessed",
        imitated=any(setting.dtype for setting in settings) and not target.converts,
        inputs=f"{len(X):,} {source} sequences of length {X.shape[1]}",
        limit=exact.trials[-1].limit,
        steps=auditor.steps if imitator else 0,
        queries=target.queries,
        seconds=time.perf_counter() - started,
        seed=seed,
        version=__version__,
    )


def _device(device: object, oracle: Oracle) -> object:
    """Where to train, or None without torch."""
    if device is None and not installed("torch"):
        return None
    require("torch", extra="audit")
    from headwise.imitation.student import usable_device

    own = oracle.device if is_torch_oracle(oracle) else "cpu"
    return usable_device(own if device is None else device)


def _normal_inputs(
    inputs: ArrayLike | None, dim: int, rng: np.random.Generator
) -> tuple[Array, Ordinary]:
    if inputs is None:
        ordinary = Ordinary(np.zeros((1, SAMPLES[1], dim)), spread=1.0)
        return ordinary.draw(*SAMPLES, rng), ordinary
    if not len(X := tokens(inputs, dim, name="inputs")):
        raise ValueError("inputs must hold at least one sequence")
    return X, Ordinary.around(X)


def _try_each(
    auditor: Auditor,
    settings: list[Setting],
    limit: int,
    adjusting: bool,
    tell: Tell,
    progress: bool | Reporter | None,
) -> None:
    exact, rest, began = auditor.exact, settings[1:], time.perf_counter()
    for setting in settings:
        with reporter(progress) as report:
            found = auditor.run(setting, limit, report)
        tell(rows_of(auditor)[-1].sentence)
        if not setting.defences and (queries := found.trial.sent.queries) and rest:
            if adjusting and exact.reference:
                limit = cost.later_limit(limit, queries)
            running = [x for x in rest if exact.applies and not exact.too_short(x)]
            slowdowns = {x: auditor.slowdown(x.dtype) for x in running}
            said = cost.estimate(slowdowns, limit, queries, found.trial.seconds)
            if found.attacks:
                took = cost.duration(time.perf_counter() - began - found.trial.seconds)
                said += f" Imitation took {took}, and may take as long under each defence."
            tell(said)
