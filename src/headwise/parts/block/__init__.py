"""A pre-norm block. Spikes freeze its feed-forward network, which leaves the attention to read."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headwise.arrays import rms
from headwise.checking.verdict import Check, Verdict
from headwise.errors import BudgetExceeded, OracleError, RecoveryError, Setback
from headwise.learners.protocol import Obstacle, Problem
from headwise.models.attention import unwrap, wrap
from headwise.models.base import Model
from headwise.models.block import Block
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.oracle.access import Access
from headwise.parts.block.checks import check_block
from headwise.parts.block.detection import ROWS, find_block_norm, find_spike
from headwise.parts.block.heads import learn_block
from headwise.parts.block.spikes import inside_block
from headwise.parts.block.whole.checks import check_whole_block
from headwise.parts.normed import Normed
from headwise.parts.part import Survey
from headwise.probing import diagnose, inner_norms, measure, probe
from headwise.reasons import Cause, Reason

OTHER_BLOCKS = Cause.STACK, Cause.POSITION_TABLE, Cause.NORMED_OUTPUT_ALONE


@dataclass(frozen=True, eq=False)
class PreNormBlock(Normed):
    """The eps of its `norm` is only a rough guess."""

    spike: float  # the size of the entries that freeze the network

    @classmethod
    def survey(cls, access: Access, rng: np.random.Generator) -> Survey:
        """For an oracle that the user says is a block."""
        spike = find_spike(access, rng)
        try:
            probe(access, rng)  # which still finds dropout, and rows that affect each other
        except RecoveryError as error:
            if not error.because(Cause.NOT_LINEAR, Cause.ORDER_MATTERS):
                raise
        part = cls(find_block_norm(access, spike, rng), spike)
        view = inside_block(access, part.norm, spike)
        X = view.domain.sample(3 * ROWS, 3, 0.5, rng)
        findings = measure.findings_at_fixed_last(
            view, X, rms(view.ask(X) - view.ask(X[:, -1:])), rng
        )
        return Survey(part, replace(access, outputs=access.dim), findings)

    @classmethod
    def detect(cls, access: Access, rng: np.random.Generator) -> Reason | None:
        """A block is only named, since its model is not the whole oracle that was asked for."""
        try:
            find_block_norm(access, find_spike(access, rng), rng)
        except (OracleError, Setback):
            return None
        except RecoveryError as error:
            if error.because(*OTHER_BLOCKS) or isinstance(error, BudgetExceeded):
                raise
            if not error.because(Cause.NO_SPIKE):
                return None
            X = access.domain.sample(measure.SAMPLES, 1, 1, rng)
            residual = np.vdot(X, access.ask(X)) > np.vdot(X, X) / 2
            return Cause.LIMITED_IF_BLOCK() if residual else None
        raise RecoveryError(Cause.BLOCK())

    def obstacle(self) -> Obstacle:
        learn = partial(learn_block, self.norm, self.spike)
        return Obstacle("a block's feed-forward network", learn)

    def around(self, model: Model) -> Model:
        if not (layer := unwrap(model)).norm:
            return model
        return wrap(
            replace(layer, skip=np.eye(layer.dim), offset=np.zeros(layer.dim), of_block=True)
        )

    def check(self, model: Model, check: Check, problem: Problem) -> Verdict:
        if isinstance(model, Block):
            return check_whole_block(model, self.spike, check)
        return super().check(model, check, problem)

    def check_beneath(self, layer: Layer, own: Norm, check: Check) -> Verdict:
        return check_block(layer, own, self.spike, check)

    def explain(self, problem: Problem) -> Reason:
        view = inside_block(problem.access, self.norm, self.spike)
        subject = diagnose.subject_of(view, problem.findings, problem.rng)
        found = diagnose.first_cause(subject, inner_norms.on_keys, inner_norms.on_output)
        return found or Cause.NO_SIGN()
