"""A norm after the residual. It hides each answer's scale, so no view can undo it."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headwise.arrays import Array, dots, norm, relative
from headwise.checking import check_by_steps
from headwise.checking.faint import unless_heads_are_missed
from headwise.checking.verdict import Check, Verdict
from headwise.learners.protocol import Obstacle, Problem
from headwise.models.agreement import PROMISE
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.parts.norm_after.detection import find_norm_after
from headwise.parts.norm_after.heads import learn_under_norm, without_gain
from headwise.parts.normed import Normed, error_on_raw_tokens
from headwise.parts.part import Survey
from headwise.probing import measure


@dataclass(frozen=True, eq=False)
class NormAfter(Normed):
    linear: Array  # beneath the norm, one token q gives q @ linear + offset

    @classmethod
    def detect(cls, access: Access, rng: np.random.Generator) -> Survey | None:
        X = access.domain.sample(measure.SAMPLES, 3, 1, rng)
        access = replace(access, outputs=access.ask(X[:1]).shape[1])
        if not (found := find_norm_after(access, rng)):
            return None
        after, linear, offset = found
        view = without_gain(access, after)
        findings = measure.findings_at_fixed_last(view, X, np.sqrt(access.dim), rng)
        return Survey(cls(after, linear), access, replace(findings, offset=offset, floor=0))

    def obstacle(self) -> Obstacle:
        learn = partial(learn_under_norm, self.norm, self.linear)
        return Obstacle("a norm after the residual", learn)

    def explain(self, problem: Problem) -> None:
        """The rules that name a cause assume the answers of attention alone."""

    def check_beneath(self, layer: Layer, own: Norm, check: Check) -> Verdict:
        inner = replace(layer, norm=None)

        def rescaled(ask: Ask, X: Array) -> Array:
            """The norm's input, in the oracle's direction and at the scale nearest the model's."""
            predicted, found = inner(X), ask(X)
            scale = np.abs(dots(predicted, found)) / dots(found, found).clip(min=1e-300)
            return np.asarray(scale[:, None] * found)

        found = check_by_steps(inner, check.on(without_gain(check.access, own).through(rescaled)))
        if found.objection:
            return found
        if (gap := self._eps_gap(layer, own)) > PROMISE * found.uncertainty.max(
            initial=found.error
        ):
            return found.refused(f"its eps is off by {gap:.1e}, as compare measures it")
        found = found.with_error(error_on_raw_tokens(layer, check))
        return unless_heads_are_missed(layer, found, check)

    def _eps_gap(self, layer: Layer, own: Norm) -> float:
        """Random tokens do not show this eps. Only those that the probe searched for do."""
        linear = layer.skip + sum(head.v.dense() for head in layer.heads)
        measured = self.norm.eps * (norm(linear) / norm(self.linear)) ** 2
        doubt = abs(own.eps - measured) - measured / 100
        return relative(doubt, measured + float(np.mean(layer.offset**2)))
