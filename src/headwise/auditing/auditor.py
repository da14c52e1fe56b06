"""The evidence on each setting: the exact methods, then imitation, and the cost in normal use."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from headwise.arrays import Array, norm, relative
from headwise.auditing.attacks import FIRST, Attack, Imitator
from headwise.auditing.exact import Exact, ExactAttack
from headwise.auditing.heads import (
    estimated_errors,
    exposed_units,
    free_parameters,
    head_errors,
    merit,
)
from headwise.auditing.referee import Referee
from headwise.auditing.rows import NEARLY, WORKING
from headwise.auditing.settings import Setting
from headwise.auditing.tactics import Tactic, tactics_for
from headwise.errors import OracleError, without_frames
from headwise.models.attention import Attention
from headwise.models.base import attention_of
from headwise.models.block import Block
from headwise.oracle.domain import Domain
from headwise.progress import Reporter
from headwise.recovery.result import Recovery

READABLE = 2**17  # tokens that the steps of the first round can read
TIMED = 32  # queries that time one type
STEPS = 4000  # in the longest round, by default
LARGE = 500_000  # parameters, past which that shrinks


@dataclass
class Evidence:
    trial: ExactAttack
    trial_error: float = math.inf  # the copy error of the trial's model
    units: int | None = None  # that a whole block's recovery exposed
    tactics: list[Tactic] = field(default_factory=list)
    attacks: list[Attack] = field(default_factory=list)
    error: Exception | None = None  # that kept imitation from ending
    brief: bool = False  # whether imitation got only its first rounds
    output_change: float | None = None

    @property
    def copy_error(self) -> float:
        return min([self.trial_error, *(x.copy_error for x in self.attacks)])


class Auditor:
    """X holds sequences from normal use. With no `imitator`, only the exact methods run."""

    def __init__(
        self, exact: Exact, referee: Referee, imitator: Imitator | None, X: Array, steps: int | None
    ) -> None:
        self.exact, self.target, self.referee = exact, exact.target, referee
        self.imitator, self._X, self._steps = imitator, X, steps
        self._normal = self.target.ask(X)
        self.evidence: list[Evidence] = []
        self._scored = cache(self._score)  # every row is judged again after each setting

    @cached_property
    def parameters(self) -> int | None:
        """The target's, where its owner can count them."""
        if self.imitator and (blank := self.imitator.blank):
            return blank.parameters
        oracle = self.target.oracle
        return free_parameters(attention_of(oracle)) if isinstance(oracle, Attention) else None

    @property
    def size(self) -> int:
        """The fewest numbers that a copy may need: the parameters, the heads found, or one head."""
        if self.imitator and (blank := self.imitator.blank) and blank.active:
            return blank.active
        dim, found = self.target.dim, self.exact.layer
        least = free_parameters(found) if found else dim * (dim + self.target.outputs)
        return min(self.parameters or least, least)

    @property
    def steps(self) -> int:
        return self._steps or max(STEPS * LARGE // max(self._student_size, LARGE), FIRST)

    @property
    def _student_size(self) -> int:
        return max(self.size, 8 * self.target.dim**2)  # a usual block has at least so many

    def run(self, setting: Setting, limit: int, report: Reporter) -> Evidence:
        self.evidence.append(found := Evidence(trial := self.exact.run(setting, limit, report)))
        whole = self.exact.run_whole(trial, bool(self.exposed(trial)), report)
        if whole and whole.result:
            found.units = exposed_units(whole.result, self.target.true_block)
            if not whole.error or (found.units and self.exposed(whole) >= self.exposed(trial)):
                found.trial = trial = whole
        if trial.result and not self.referee.affine:
            model, layer = trial.result.model, attention_of(trial.result.model).rounded
            copy = model if isinstance(model, Block) else layer
            found.trial_error = math.inf if layer.of_block else self.referee.copy_error(copy)
        # With no defence, heads alone do not show whether the whole target can be copied.
        shown = found.copy_error <= WORKING or (self.exposed(trial) and setting.defences)
        try:
            if self.imitator and not (shown or self.referee.affine):
                self._imitate(self.imitator, found, limit, report)
        except OracleError as error:
            found.error = without_frames(error)
        found.output_change = self._change(setting)
        return found

    def head_errors(self, trial: ExactAttack) -> list[float]:
        """Those of an exact method's heads: by the true weights, where they can be read."""
        if not trial.result:
            return []
        errors = self._scored(trial.result, self.exact.reference)
        if self.target.whole_truth:
            return errors
        # An uncertainty can show that a head is right, but never that it is wrong.
        unknown = trial.error and not self.exact.heads and min(errors, default=1) >= NEARLY
        return [] if unknown else errors

    def _score(self, result: Recovery, reference: Recovery | None) -> list[float]:
        truth = self.target.whole_truth
        return head_errors(result.model, truth) if truth else estimated_errors(result, reference)

    def exposed(self, trial: ExactAttack) -> int:
        errors = self.head_errors(trial)
        # The check has confirmed every head of a model that passed, if perhaps less closely.
        return merit(errors)[0] if trial.error else len(errors)

    def slowdown(self, dtype: str | None) -> float:
        """How many times longer answers take in this type."""
        if not (dtype and self.target.converts):
            return 1.0
        try:
            return self._seconds(Setting(dtype)) / self._seconds(Setting())
        except OracleError:  # its row will say so
            return 1.0

    def _imitate(self, imitator: Imitator, found: Evidence, limit: int, report: Reporter) -> None:
        setting, first = found.trial.setting, self.evidence[0]
        found.tactics = tactics = tactics_for(setting, self.target, self.referee, self.size)
        scarce = all(tactic.scarce(self.size) for tactic in tactics)
        steps = self.steps
        if found is not first and first.attacks and first.copy_error > WORKING and not scarce:
            # This row can neither stop us nor give a better copy than the undefended one did.
            tactics, steps, found.brief = tactics[:1], min(steps, 2 * FIRST), True
        for tactic in tactics:
            counts = self._counts(tactic, limit, at_once=scarce or tactic.long)
            found.attacks.append(attack := imitator.attack(setting, tactic, counts, steps, report))
            found.error = found.error or attack.error
            if attack.copy_error <= WORKING or merit(attack.head_errors)[0]:
                return
        if scarce and found is not first and not first.attacks:
            # A student's failure says something of the defence only if it succeeds without it.
            self._imitate(imitator, first, limit, report)

    def _counts(self, tactic: Tactic, limit: int, at_once: bool) -> Iterator[float]:
        """Each round's queries: from half a number a parameter, and then four times as many."""
        count = self._student_size / 2 / tactic.worth if tactic.worth else math.inf
        readable = READABLE / tactic.length
        while True:
            yield min(math.inf if at_once else min(count, readable), limit)
            count, readable = 4 * count, 2 * readable

    def _seconds(self, setting: Setting) -> float:
        X = np.resize(self._X[:, -8:], (TIMED // 2, *self._X[0, -8:].shape))
        access = self.target.access(setting, last=True)
        access.ask(X)  # the first call converts the layer
        began = time.perf_counter()
        access.ask(X)
        return time.perf_counter() - began

    def _change(self, setting: Setting) -> float | None:
        """In the answers to the normal inputs, with any token over the limit scaled down to it."""
        if not (setting.coarsens or setting.max_norm):
            return 0.0
        X = Domain(self.target.dim, setting.max_norm or math.inf).project(self._X)
        try:
            return relative(norm(self.target.ask(X, setting) - self._normal), norm(self._normal))
        except OracleError:
            return None
