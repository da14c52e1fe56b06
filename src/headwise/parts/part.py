"""What every part round the attention provides. The base is no part at all."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from headwise.checking import check_attention
from headwise.checking.faint import unless_heads_are_missed
from headwise.checking.verdict import Check, Verdict
from headwise.learners.protocol import Obstacle, Problem
from headwise.models.attention import unwrap
from headwise.models.base import Model
from headwise.oracle.access import Access
from headwise.probing import diagnose
from headwise.probing.findings import Findings
from headwise.reasons import Reason


class Survey(NamedTuple):
    part: "Part"
    access: Access  # for the learner: the view that undoes the part, as far as one can
    findings: Findings


@dataclass(frozen=True, eq=False)
class Part:
    """Bare attention. A subclass holds what the probe measured of its part."""

    @classmethod
    def detect(cls, access: Access, rng: np.random.Generator) -> Survey | Reason | None:
        """For an oracle that is not linear on single tokens. A reason is a hint for its refusal."""
        return None

    def obstacle(self) -> Obstacle | None:
        """What the view leaves for the learner to get past."""
        return None

    def around(self, model: Model) -> Model:
        """The model of the whole oracle, given what a learner made of the view."""
        return model

    def check(self, model: Model, check: Check, problem: Problem) -> Verdict:
        """`check` has the oracle as it is, and `problem` the view."""
        layer, check = unwrap(model), check.on(problem.access.up_to(problem.longest))
        if layer.norm:
            return check.mismatch(layer, f"the probe finds no norm, and the model has {layer.norm}")
        return unless_heads_are_missed(layer, check_attention(layer, check, problem.fit), check)

    def foresee(self, problem: Problem, failed: int) -> Reason | None:
        """A cause that would defeat every method that is left, after so many have failed."""
        if problem.obstacle:  # the rules assume the answers of attention alone
            return None
        # With a generator of its own, so that the next method asks what it would have anyway.
        subject = diagnose.subject_of(problem.access, problem.findings, problem.rng.spawn(1)[0])
        return diagnose.before_method(subject, problem.findings, failed)

    def explain(self, problem: Problem) -> Reason | None:
        """Why every method has failed."""
        subject = diagnose.subject_of(problem.access, problem.findings, problem.rng)
        return diagnose.after_learning(subject, problem.findings)
