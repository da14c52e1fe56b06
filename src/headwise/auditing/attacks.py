"""Imitation under one setting: rounds of asking and training, and what they reach."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from headwise.arrays import Array
from headwise.auditing.heads import head_errors, merit
from headwise.auditing.referee import Referee
from headwise.auditing.rows import WORKING
from headwise.auditing.serving import Sent
from headwise.auditing.settings import Setting
from headwise.auditing.tactics import Tactic
from headwise.auditing.target import Target, is_torch_oracle
from headwise.errors import without_frames
from headwise.oracle.access import Access
from headwise.oracle.gateway import Gateway
from headwise.progress import Progress, Reporter

if TYPE_CHECKING:
    from headwise.adapters.students import Blank
    from headwise.imitation.student import Student

FIRST, SETTLING = 250, 2000  # steps in the first round, and in the first that can end a failure
FALLING = 0.95  # an error that two more rounds take below this share of itself is still falling
HELD = 2**28  # numbers in the queries and answers that are kept: 1 GB
QUIETEST = 0.25  # on small inputs each block's output outweighs the residual, so their order shows


@dataclass
class Attack:
    """What one tactic reached."""

    tactic: Tactic
    sent: Sent
    unasked: float  # the copy error before any answer
    rounds: list[tuple[int, int, float]] = field(default_factory=list)  # queries, steps, copy error
    head_errors: list[float] = field(default_factory=list)
    varied: bool = False  # whether any answer differed from the first
    error: Exception | None = None

    @property
    def copy_error(self) -> float:
        return min((min(error, self.unasked) for *_, error in self.rounds), default=math.inf)

    @property
    def spent(self) -> bool:
        return self.sent.queries >= self.tactic.allowed

    @property
    def settled(self) -> bool:
        """Whether four times the steps, and any queries that came with them, did no good."""
        if not self.rounds or self.rounds[-1][1] < SETTLING:
            return False
        errors = [error for *_, error in self.rounds]
        return FALLING * min(errors[:-2]) <= min(errors) < math.inf


class Imitator:
    """Trains students on `device`. The referee's figure decides only when to stop."""

    def __init__(self, target: Target, referee: Referee, device: Any, seed: int) -> None:
        self._target, self._referee, self._device, self._seed = target, referee, device, seed

    @cached_property
    def blank(self) -> Blank | None:
        """The target's architecture, or None if it has to be guessed."""
        from headwise.adapters.students import blank_of

        if not is_torch_oracle(oracle := self._target.fullest):
            return None
        ordinary = self._referee.ordinary
        X = ordinary.draw(2, ordinary.length, np.random.default_rng(self._seed))
        return blank_of(oracle, self._device, X)

    @cached_property
    def unasked(self) -> float:
        """The copy error of the architecture alone, with zeros for its matrices."""
        from headwise.imitation.student import Student

        if not self.blank:
            return math.inf
        student = Student(self.blank.forward, self.blank.weights)
        student.draw(np.random.default_rng(self._seed), size=0)
        return self._referee.copy_error(student)

    def attack(
        self,
        setting: Setting,
        tactic: Tactic,
        counts: Iterable[float],
        steps: int,
        report: Reporter,
    ) -> Attack:
        """Each round trains a new student, twice as long as the last, on its count of queries."""
        served = self._target.served(setting, stream=3)
        attack = Attack(tactic, served.sent, self.unasked)
        rng = np.random.default_rng([self._seed, 4, tactic.length])
        access = Gateway(served, self._target.dim, **setting.limits).access
        seen = self._target.seen(tactic.length), self._target.outputs
        X, Y = (np.empty((0, *x), np.float32) for x in ((tactic.length, access.dim), seen))
        most = min(tactic.allowed, HELD // (tactic.length * access.dim + math.prod(seen)))
        try:
            for length, count in zip(rounds_up_to(steps), counts, strict=False):
                X, Y = self._more(access, tactic, X, Y, math.ceil(min(count, most)), rng)
                attack.varied = bool(np.ptp(Y, axis=(0, 1)).any() or len(Y) == 1)
                self._train(attack, X, Y, length, rng, report)
                if attack.copy_error <= WORKING or attack.settled:
                    break
        except Exception as error:  # one setting's failure must not cost the others
            attack.error = without_frames(error)
        return attack

    def _more(
        self,
        access: Access,
        tactic: Tactic,
        X: Array,
        Y: Array,
        count: int,
        rng: np.random.Generator,
    ) -> tuple[Array, Array]:
        queries, answers = [X], [Y]
        for chunk in self._referee.ordinary.chunks(count - len(X), tactic.length, rng):
            sizes = tactic.scale * QUIETEST ** rng.random((len(chunk), 1, 1))
            chunk = access.domain.project(sizes * chunk)
            queries.append(chunk.astype(np.float32))
            answers.append(access.ask(chunk).reshape(-1, *Y.shape[1:]).astype(np.float32))
        return (np.concatenate(queries), np.concatenate(answers)) if queries[1:] else (X, Y)

    def _train(
        self,
        attack: Attack,
        X: Array,
        Y: Array,
        steps: int,
        rng: np.random.Generator,
        report: Reporter,
    ) -> None:
        student, errors = self._student(X, Y), []

        def look(share: float) -> None:
            errors.append(self._referee.copy_error(student))
            report(Progress("imitate", len(X), None, share))

        report(Progress("imitate", len(X), None, 0.0))
        student.train(X, Y, steps, rng, look)
        attack.rounds.append((len(X), steps, min(errors)))
        if self.blank and (truth := self._target.truth):
            pairs = zip(self.blank.layers(), truth, strict=False)  # none, if it has diverged
            found = [error for pair in pairs for error in head_errors(*pair)]
            attack.head_errors = max(attack.head_errors, found, key=merit)

    def _student(self, X: Array, Y: Array) -> Student:
        from headwise.imitation.guess import guessed_student
        from headwise.imitation.student import Student

        if self.blank:
            return Student(self.blank.forward, self.blank.weights)
        return guessed_student(X, Y, self._referee.ordinary.length, self._device)


def rounds_up_to(steps: int) -> list[int]:
    return [FIRST << i for i in range((steps // FIRST).bit_length())] or [steps]
