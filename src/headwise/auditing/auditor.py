"""The queries of an audit: one recovery under each setting, and its effect on normal inputs."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import Array, norm, relative
from headwise.auditing.serving import Served, converts
from headwise.auditing.settings import Setting
from headwise.errors import BudgetExceeded, OracleError, RecoveryError
from headwise.learners.protocol import Outline
from headwise.models.base import attention_of
from headwise.models.layer import Layer
from headwise.oracle.calls import Oracle
from headwise.oracle.domain import Domain
from headwise.oracle.gateway import Gateway
from headwise.probing.blocks import SPIKES
from headwise.progress import Progress, Reporter, reporter
from headwise.recovery.methods import DEFAULTS, suitable
from headwise.recovery.result import Recovery
from headwise.recovery.run import started
from headwise.recovery.tasks import TASKS

TIMED = 32  # queries that time one type


@dataclass
class Trial:
    """What became of one recovery. `result` is the best model, even if it did not pass."""

    setting: Setting
    name: str
    limit: int
    result: Recovery | None = None
    error: Exception | None = None
    past_probe: bool = False
    queries: int = 0
    largest_norm: float = 0.0
    output_change: float | None = None

    @property
    def refused(self) -> bool:
        """Whether the first answers were of a kind that no method takes."""
        stopped = isinstance(self.error, RecoveryError) and not self.past_probe
        return stopped and self.queries > 0 and not isinstance(self.error, BudgetExceeded)


class Auditor:
    """X holds sequences from normal use. If `block` is None, the first trial settles it."""

    def __init__(
        self,
        oracle: Oracle,
        X: Array,
        block: bool | None,
        seed: int,
        progress: bool | Reporter | None,
    ) -> None:
        self._oracle, self._X, self._seed, self._progress = oracle, X, seed, progress
        self.queries = 0
        self._normal = self._answers(Setting())
        self.dim: int = X.shape[-1]
        self.outputs: int = self._normal.shape[1]
        self.block = block
        self.trials: list[Trial] = []

    @property
    def reference(self) -> Recovery | None:
        """The first model that passed the check, and has heads if any has. It judges the rest."""
        passed = (x.result for x in self.trials if x.result and not x.error)
        return max(passed, key=lambda result: result.model.heads > 0, default=None)

    @property
    def heads(self) -> int | None:
        return self.reference.model.heads if self.reference else None

    @property
    def layer(self) -> Layer | None:
        """The reference's, if it has heads."""
        return attention_of(self.reference.model) if self.reference and self.heads else None

    @property
    def norm_after(self) -> bool:
        return bool(self.layer and self.layer.norm and self.layer.norm.where == "after")

    @property
    def outline(self) -> Outline:
        return Outline(self.dim, self.outputs, heads=self.heads)

    def run(self, setting: Setting, limit: int) -> Trial:
        trial = self._trial(setting, limit, bool(self.block))
        if self.block is None:
            again = self._trial(setting, limit, block=True) if trial.refused else None
            self.block = bool(again and again.past_probe)
            trial = again if again and self.block else trial
        trial.output_change = self._change(setting)
        self.trials.append(trial)
        return trial

    def too_short(self, setting: Setting) -> bool:
        """Whether its limit bars the huge tokens that a block, or a norm after, is read with."""
        return bool(self.block or self.norm_after) and (setting.max_norm or math.inf) < SPIKES[-1]

    def slowdown(self, dtype: str | None) -> float:
        """How many times longer answers take in this type."""
        if not (dtype and converts(self._oracle)):
            return 1.0
        try:
            return self._seconds(Setting(dtype)) / self._seconds(Setting())
        except OracleError:  # its row will say so
            return 1.0

    def _seconds(self, setting: Setting) -> float:
        X = np.resize(self._X[:, -8:], (TIMED // 2, *self._X[0, -8:].shape))
        with self._serving(setting, stream=2) as served:
            ask = Gateway(served, self.dim).access.ask
            ask(X)  # the first call converts the layer
            began = time.perf_counter()
            ask(X)
            return time.perf_counter() - began

    def _trial(self, setting: Setting, limit: int, block: bool) -> Trial:
        trial = Trial(setting, setting.name(imitated=not converts(self._oracle)), limit)
        task = "block" if block else "attention"
        with self._serving(setting, stream=1) as served, reporter(self._progress) as report:

            def watch(now: Progress) -> None:
                trial.past_probe |= now.stage != "probe"
                report(now)

            try:
                # A method that cannot hold the true number of heads would only waste time.
                methods = suitable(
                    DEFAULTS, replace(self.outline, max_norm=setting.max_norm or math.inf)
                )
                with started(
                    task,
                    served,
                    self.dim,
                    max_norm=setting.max_norm,
                    max_queries=setting.within(limit),
                    rng=self._seed,
                    progress=watch,
                ) as run:
                    trial.result = TASKS[task](replace(run, methods=methods))
            except Exception as error:  # one setting's failure must not cost the others
                trial.result, trial.error = getattr(error, "partial", None), _without_frames(error)
        return replace(trial, queries=served.queries, largest_norm=served.largest_norm)

    @contextmanager
    def _serving(self, setting: Setting, stream: int) -> Iterator[Served]:
        served = Served(self._oracle, setting, np.random.default_rng([self._seed, stream]))
        try:
            yield served
        finally:
            self.queries += served.queries

    def _answers(self, setting: Setting) -> Array:
        """To the normal inputs, with any token that is over the limit scaled down to it."""
        domain = Domain(self._X.shape[-1], setting.max_norm or math.inf)
        with self._serving(setting, stream=2) as served:
            return Gateway(served, domain.dim).access.ask(domain.project(self._X))

    def _change(self, setting: Setting) -> float | None:
        if setting.kind in ("none", "max_queries"):
            return 0.0
        try:
            return relative(norm(self._answers(setting) - self._normal), norm(self._normal))
        except OracleError:
            return None


def _without_frames(error: Exception) -> Exception:
    """The error without its traceback, which would keep a failed run's arrays in memory."""
    link: BaseException | None = error
    while link:
        link = link.with_traceback(None).__context__
    return error
