"""Fit: least squares on moderate tokens, for noisy answers, bounded inputs and parallel heads."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import rms
from headwise.learners.fit.rounds import IDLE, finish, search
from headwise.learners.protocol import Outline, Problem
from headwise.least_squares.samples import Samples
from headwise.least_squares.size import SEARCHING, queries_for, too_large
from headwise.models.attention import Attention
from headwise.models.layer import Layer
from headwise.precision import FLOAT_DIGITS
from headwise.probing.clipping import within_linear_range

NOISY = 1e-6  # answers this coarse are worth averaging
ADVICE = "It may have more heads than Fit can find from such answers, or not be attention."
LOW_LIMIT = " On tokens within a low limit, the heads may barely differ."


@dataclass(frozen=True)
class Fit:
    """Least squares, for noisy or rounded outputs and bounded inputs. Small layers only."""

    plain_only = True

    def rules_out(self, outline: Outline) -> str | None:
        return too_large(outline.dim, outline.outputs or 1, outline.heads)

    def priority(self, problem: Problem) -> float:
        return -2  # it is the slowest

    def learn(self, problem: Problem) -> Attention:
        samples, findings, rng = problem.once(_samples), problem.findings, problem.rng
        problem.advice = ADVICE + LOW_LIMIT * (problem.max_norm is not None)
        # Rounds of growth are retries enough, but for the narrow valleys of exact, tiny layers.
        problem.attempts = 3 if problem.dim <= 2 and problem.noise < 1e-12 else 1

        nothing = Layer((), np.zeros((problem.dim, problem.outputs)), findings.offset)
        # An offset can dwarf the noise, which still hides heads.
        varied = rms(samples.at_least(queries_for(nothing, 1, SEARCHING)).answers - nothing.offset)
        noisy = findings.noise >= NOISY or findings.floor > NOISY * varied
        layer = search(nothing, samples.at_least, findings.scale, noisy, rng, IDLE)
        return problem.model_of(finish(layer, samples, findings.scale, noisy, rng))


def _samples(problem: Problem) -> Samples:
    findings = problem.findings.limited_to(FLOAT_DIGITS)
    return Samples(
        within_linear_range(problem.access, findings, problem.rng), findings, problem.rng
    )
