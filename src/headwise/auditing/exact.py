"""The exact methods under each setting: `recover`, or the two for a block, on the last output."""

import math
import time
from dataclasses import dataclass, replace

from headwise.auditing.serving import Sent
from headwise.auditing.settings import Setting
from headwise.auditing.target import Target
from headwise.errors import BudgetExceeded, RecoveryError, without_frames
from headwise.extras import installed
from headwise.learners.protocol import Outline
from headwise.models.base import attention_of
from headwise.models.layer import Layer
from headwise.parts.block.detection import SPIKES
from headwise.progress import Progress, Reporter
from headwise.recovery.call import started
from headwise.recovery.methods import DEFAULTS, suitable
from headwise.recovery.options import Options
from headwise.recovery.result import Recovery
from headwise.recovery.tasks import TASKS


@dataclass
class ExactAttack:
    """What became of one recovery. `result` is the best model, even if it did not pass."""

    setting: Setting
    limit: int
    sent: Sent
    result: Recovery | None = None
    error: Exception | None = None
    past_probe: bool = False
    seconds: float = 0.0

    @property
    def refused(self) -> bool:
        """Whether the first answers were of a kind that no method takes."""
        stopped = isinstance(self.error, RecoveryError) and not self.past_probe
        return stopped and self.sent.queries > 0 and not isinstance(self.error, BudgetExceeded)


class Exact:
    """The trials so far, of which the first has no defence. If `block` is None, that settles it."""

    def __init__(self, target: Target, block: bool | None, seed: int) -> None:
        self.target, self.block, self._seed = target, block, seed
        self.trials: list[ExactAttack] = []
        self._whole: ExactAttack | None = None  # with no defence

    @property
    def applies(self) -> bool:
        """False for a target that no exact method takes, such as two blocks."""
        return not self.trials[0].refused or bool(self.reference)

    @property
    def reference(self) -> Recovery | None:
        """The first model that passed the check, and has heads if any has."""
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
        return Outline(self.target.dim, self.target.outputs, heads=self.heads)

    def too_short(self, setting: Setting) -> bool:
        """Whether its limit bars the huge tokens that a block, or a norm after, is read with."""
        return bool(self.block or self.norm_after) and (setting.max_norm or math.inf) < SPIKES[-1]

    def run(self, setting: Setting, limit: int, report: Reporter) -> ExactAttack:
        trial = self._trial(setting, limit, "block" if self.block else "attention", report)
        if self.block is None:
            again = self._trial(setting, limit, "block", report) if trial.refused else None
            self.block = bool(again and again.past_probe)
            trial = again if again and self.block else trial
        self.trials.append(trial)
        return trial

    def run_whole(self, trial: ExactAttack, exposed: bool, report: Reporter) -> ExactAttack | None:
        """A whole block's recovery, under the setting of a `trial` that may have `exposed` heads.

        It needs the heads' values, and no fewer queries than it takes with no defence.
        """
        setting, first = trial.setting, self._whole
        if not (self.block and trial.past_probe and installed("torch")):
            return None
        if setting.defences and not (first and first.result and (exposed or not setting.coarsens)):
            return None
        if first and setting.within(trial.limit) < first.sent.queries:
            return None
        found = self._trial(setting, trial.limit, "whole", report)
        self._whole = first or found
        return found

    def _trial(self, setting: Setting, limit: int, task: str, report: Reporter) -> ExactAttack:
        served = self.target.served(setting, stream=1, last=True)
        trial = ExactAttack(setting, limit, served.sent)

        def watch(now: Progress) -> None:
            trial.past_probe |= now.stage != "probe"
            report(now)

        began = time.perf_counter()
        try:
            # A method that cannot hold the number of heads that were found would only waste time.
            outline = replace(self.outline, max_norm=setting.max_norm or math.inf)
            methods = suitable(DEFAULTS, outline)
            options = Options(rng=self._seed, progress=watch, max_norm=setting.max_norm)
            options["max_queries"] = setting.within(limit)
            with started(task, served, self.target.dim, options, setting.max_tokens) as call:
                trial.result = TASKS[task](replace(call, methods=methods))
        except Exception as error:  # one setting's failure must not cost the others
            trial.result, trial.error = getattr(error, "partial", None), without_frames(error)
        return replace(trial, seconds=time.perf_counter() - began)
