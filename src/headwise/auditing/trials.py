"""Running an audit."""

import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import Seed, optional_whole, run_seed, tokens
from headwise.arrays import Array, floats, lengths, norm, relative
from headwise.auditing.findings import Audit, Outcome, Row
from headwise.auditing.settings import Setting, sweep
from headwise.errors import BudgetExceeded, RecoveryError
from headwise.learners.fit.rounds import too_large
from headwise.learners.isolation import Isolation
from headwise.models.comparison import compare
from headwise.oracle.answers import read_answers
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway
from headwise.progress import Progress, Reporter, reporter
from headwise.recovery import recover
from headwise.result import Recovery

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
    gateway = Gateway(oracle, dim, None, None, None, lambda _: None)
    d, seed, started = gateway.dim, run_seed(rng), time.perf_counter()
    settings, limit = (
        sweep(d, decimals, noise, max_norm, max_queries),
        optional_whole("limit", limit, 1),
    )
    X = (
        np.random.default_rng(seed).standard_normal((*SAMPLES, d))
        if inputs is None
        else tokens(inputs, d)
    )
    if not len(X):
        raise ValueError("inputs must hold at least one sequence")
    most, tell = (
        limit or max(LEAST, 16 * d * d),
        tell or (lambda line: print(line, file=sys.stderr)),
    )
    total = sum(
        len(X) + (min(most, x.value) if x.kind == "max_queries" else most) for x in settings
    )
    tell(f"This audit makes {len(settings)} recoveries, and asks at most {total:,} queries in all.")

    auditor, rows = _Auditor(oracle, gateway, X, gateway.ask(X), seed, progress), []
    for setting in settings:
        rows.append(row := auditor.row(setting, most))
        tell(f"{row.setting}: {row.outcome}, {row.queries:,} queries.")
        if setting.kind == "none" and auditor.plain and limit is None:
            most = min(most, max(LEAST, FACTOR * row.queries))
            tell(f"Each further recovery asks at most {most:,} queries.")
    source = "standard normal" if inputs is None else "given"
    return Audit(
        name=str(name),
        dim=d,
        heads=auditor.plain.model.heads if auditor.plain else None,
        inputs=f"{len(X):,} {source} sequences of length {X.shape[1]}",
        queries=gateway.queries + sum(row.queries for row in rows),
        seconds=time.perf_counter() - started,
        rows=tuple(rows),
    )


@dataclass
class _Defended:
    """The oracle behind one setting, and what was sent to it."""

    oracle: Oracle
    setting: Setting
    rng: np.random.Generator
    queries: int = 0
    largest_norm: float = 0.0
    stages: set[str] = field(default_factory=set)

    def __call__(self, X: Array) -> object:
        self.queries += len(X)
        self.largest_norm = max(self.largest_norm, float(lengths(X).max()))
        if self.setting.kind not in ("decimals", "noise"):
            return self.oracle(X)
        return self.setting.outputs(floats(read_answers(self.oracle(X), X.shape, None)), self.rng)


@dataclass
class _Auditor:
    oracle: Oracle
    gateway: Gateway  # for the sample inputs
    X: Array
    normal: Array
    seed: int
    progress: bool | Reporter | None
    plain: Recovery | None = None

    def row(self, setting: Setting, most: int) -> Row:
        target = _Defended(self.oracle, setting, np.random.default_rng([self.seed, 1]))
        outcome, result, reason = self._attempt(target, most)
        if setting.kind == "none" and outcome == "recovered":
            self.plain = result
        return Row(
            setting=str(setting),
            kind=setting.kind,
            value=setting.value,
            outcome=outcome,
            error=result.error if result and np.isfinite(result.error) else None,
            head_error=self._head_error(result) if result else None,
            queries=target.queries,
            largest_norm=target.largest_norm,
            output_change=self._change(setting),
            reason=reason,
        )

    def _attempt(self, target: _Defended, most: int) -> tuple[Outcome, Recovery | None, str]:
        kind, value = target.setting.kind, target.setting.value
        heads = self.plain.model.heads if self.plain else None
        size = too_large(self.gateway.dim, self.normal.shape[1], heads)
        if kind == "max_norm" and size:
            return "not attempted", None, f"Only Fit works within a norm, and {size}."
        chosen = kind == "max_queries" and value <= most
        with reporter(self.progress) as report:

            def watch(now: Progress) -> None:
                target.stages.add(now.stage)
                report(now)

            try:
                result = recover(
                    target,
                    self.gateway.dim,
                    max_norm=value if kind == "max_norm" else None,
                    max_queries=int(value) if chosen else most,
                    method=Isolation() if size and kind in ("decimals", "noise") else None,
                    rng=self.seed,
                    progress=watch,
                )
            except BudgetExceeded as error:
                if chosen:
                    return "not recovered", error.partial, "The budget ran out."
                return (
                    "not attempted",
                    error.partial,
                    f"Cut short at the audit's limit of {most:,} queries.",
                )
            except Exception as error:  # one setting's failure must not cost the others
                if not isinstance(error, RecoveryError) or "learn" not in target.stages:
                    return "not attempted", None, f"No method was run to the end. {error}"
                lines = [
                    line for line in str(error).splitlines() if not line.startswith("`.partial`")
                ]
                unused = f" Fit might do better, but was not tried: {size}." if size else ""
                return "not recovered", error.partial, " ".join(lines) + unused
        return "recovered", result, f"By {type(result.method).__name__}."

    def _head_error(self, result: Recovery) -> float | None:
        if self.plain is None:
            return None
        if result is self.plain:
            return float(result.uncertainty.max(initial=0))
        found = compare(result.model, self.plain.model)
        errors = [x.error for x in found.matched] + [x.effect for x in found.unmatched]
        # The reference is itself known no better than this.
        return float(max([*errors, *self.plain.uncertainty], default=0))

    def _change(self, setting: Setting) -> float | None:
        answers = self.normal
        if setting.kind == "max_norm":
            answers = self.gateway.ask_unchecked(setting.inputs(self.X))
        changed = setting.outputs(answers, np.random.default_rng([self.seed, 2]))
        return (
            relative(norm(changed - self.normal), norm(self.normal))
            if np.isfinite(changed).all()
            else None
        )
