"""A whole block in three stages: the values through spikes, the network, and then the scores."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import torch

from headwise.arrays import Array, orthonormal, svd
from headwise.errors import Setback
from headwise.learners.heads import read_heads
from headwise.learners.network import Learnt, learn_network
from headwise.learners.network.units import Hidden
from headwise.learners.protocol import Problem
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.reading import constant_key
from headwise.learners.separation import ADVICE, ATTEMPTS
from headwise.learners.separation.scales import soft_length
from headwise.learners.separation.sites import site, values_at
from headwise.models.attention import wrap
from headwise.models.block import Block
from headwise.models.feed_forward import FeedForward, with_activation
from headwise.models.folding import with_norm
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm
from headwise.oracle.access import Access
from headwise.parts.block.heads import read_values
from headwise.parts.block.whole.checks import allowed_residual
from headwise.parts.block.whole.reach import Reach
from headwise.parts.block.whole.undone import findings_of, network_undone
from headwise.parts.block.whole.wiring import find_reach, require_no_jump, settled

TRIED, QUIETER = 3, 4  # last tokens; and the gain in noise for which the values are read at one
CENTRE = 0.7  # of that token, from which the steps start


@dataclass(frozen=True)
class _BeforeScores:
    layer: Layer  # whose heads have values only
    reach: Reach
    hidden: Hidden
    learnt: Learnt


@dataclass(frozen=True)
class WholeBlock:
    rough: Norm
    spike: float
    max_units: int | None
    activation: str | None
    device: torch.device

    def learn(self, problem: Problem) -> Block:
        problem.attempts = ATTEMPTS
        try:
            return self._learn(problem, problem.once(self._before_scores))
        except torch.linalg.LinAlgError as error:  # type: ignore[attr-defined]
            raise np.linalg.LinAlgError(str(error)) from error

    def _before_scores(self, problem: Problem) -> _BeforeScores:
        access, d, problem.advice = problem.access, problem.dim, ADVICE
        access.ledger.expect(160 * d, firm=False)
        found = read_values(self.rough, self.spike, problem)
        problem.claims.require_heads(len(found.values))
        heads = tuple(constant_key(np.zeros(d), v) for v in found.values)
        layer, problem.advice = Layer(heads, np.eye(d), np.zeros(d), norm=found.before), ""
        with access.ledger.counting_as("units"):
            reach, sphere = find_reach(access, layer, problem.rng)
            allowed = allowed_residual(access, reach, sphere)
            require_no_jump(access, reach, sphere, allowed)
            hidden = Hidden(lambda Z: reach.answers(access, Z), sphere, allowed, self.device)
            asked = "silu" if self.activation == "quick_gelu" else self.activation
            return _BeforeScores(layer, reach, hidden, learn_network(hidden, self.max_units, asked))

    def _learn(self, problem: Problem, known: _BeforeScores) -> Block:
        reach, centred = known.reach, known.hidden.sphere.centred
        network = known.learnt.network(Norm("layer" if centred else "rms", eps=reach.before.eps))
        heads = self._heads(problem, known, network) if known.layer.heads else []
        layer = with_norm(Layer(tuple(heads), np.eye(problem.dim), reach.offset), reach.before)
        if known.learnt.fits(known.hidden):  # or else the offset would make up for what is missing
            with problem.access.ledger.counting_as("units"):
                layer, network = _finished(layer, network, known, problem.access)
        network = with_activation(network, self.activation or network.activation)
        return Block(wrap(layer, scalar=False), network, reach.parallel)

    def _heads(self, problem: Problem, known: _BeforeScores, network: FeedForward) -> list[Head]:
        rng = problem.rng
        view = network_undone(problem.access, known.reach, network, rng)
        values = _quieter([head.v for head in known.layer.heads], view, problem)
        # A head's scores nearly always have the rank of its values, and spare rank costs accuracy.
        rank = min(problem.dim, values[0].width * 2 ** (problem.attempt // 2))
        return read_heads(view, values, rank, problem, self.device)


def _finished(
    layer: Layer, network: FeedForward, known: _BeforeScores, access: Access
) -> tuple[Layer, FeedForward]:
    """With the offset and each eps refined, and the network fitted to what they leave."""
    reach = known.reach
    better = replace(Reach.of(layer, reach.parallel, 0), size=reach.size)
    better, network = settled(access, better, network, known.hidden.sphere)

    def corrected(Z: Array, answers: Array) -> tuple[Array, Array]:
        x = reach.tokens(Z)
        return network.norm.normalised(better.entering(x)), answers + reach.half(x) - better.half(x)

    refitted = known.learnt.refitted(corrected, known.hidden).network(network.norm)
    return replace(layer, offset=better.offset, norm=better.before), refitted


def _quieter(values: list[Matrix], view: Access, problem: Problem) -> list[Matrix]:
    """A spike can meet outlying weights and give noisy scores. Then the values are read again."""
    d, rng, noise = view.dim, problem.rng, problem.noise
    findings, q = min((findings_of(view, rng) for _ in range(TRIED)), key=lambda x: x[0].noise)
    if QUIETER * findings.noise < noise:
        g = Differences(view, findings, np.zeros((d, d)), q, orthonormal(d, d, rng), rng)
        with suppress(Setback):
            again = values_at(at := site(g, q, CENTRE * q), soft_length(at))
            values, noise = (
                (again, findings.noise) if len(again) == len(values) else (values, noise)
            )
    return _of_equal_rank(values, noise)


def _of_equal_rank(values: list[Matrix], noise: float) -> list[Matrix]:
    """The highest rank that any has clear of the noise."""
    parts, level = [svd(v.dense()) for v in values], min(100 * noise, np.sqrt(noise))
    rank = max(int(np.sum(sizes > level * sizes[0])) for _, sizes, _ in parts)
    return [Matrix(left[:, :rank] * sizes[:rank], right[:rank]) for left, sizes, right in parts]
