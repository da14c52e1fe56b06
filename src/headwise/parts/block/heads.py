"""The attention in a pre-norm block, from sequences that end in a spike."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headwise.arrays import Array, orthonormal, svd, unit
from headwise.errors import Setback
from headwise.learners.protocol import Problem
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.opposed_reading import read_opposed_scores
from headwise.learners.separation.keys import TOGETHER
from headwise.learners.separation.scales import soft_length
from headwise.learners.separation.sites import site
from headwise.learners.separation.values import find_values
from headwise.least_squares.dense import Data
from headwise.least_squares.matrix_free import fine_queries, improved, refinable
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm
from headwise.parts.block.eps import eps_and_keys
from headwise.parts.block.spikes import inside_block, spanning_spikes, spike_signs

# The spike leaves steps no room, so they start from a share of it. A head may score the spike at
# seven times a random token, so the share is near one unless the heads are faint.
CENTRES, INWARD = (0.1, 0.9), 0.4
EACH_UNKNOWN = 1.3, 5  # queries that fill in the lost outputs, and for coarse answers or many heads
REFITS = 8
ANGLES = 0.2, 0.9  # between the tokens of those queries and the spike


class InBlock(Differences):
    def alone(self, q: Array) -> Array:
        return self.ask(q[..., None, :].copy())

    def hidden(self, last: Array, answers: Array) -> Array:
        lost = np.nonzero(spike_signs(last))[1].reshape(len(last), -1, 1)
        return np.asarray(lost == np.arange(last.shape[1]), float)


class BesideSpikes(NamedTuple):
    before: Norm
    values: list[Matrix]
    g: InBlock
    last: Array  # spikes that span the last tokens
    soft: float


def learn_block(rough: Norm, spike: float, problem: Problem) -> Layer:
    (before, values, g, last, soft), d = read_values(rough, spike, problem), problem.dim
    heads = read_opposed_scores(g, values, last, soft, problem) if values else []
    layer = Layer(tuple(heads), np.eye(d), np.zeros(d))
    if soft > g.access.domain.radius and not layer.rotary and refinable(layer):
        layer = replace(layer, heads=_refitted(layer, g).heads)
    return replace(layer, norm=before)


def _refitted(layer: Layer, g: InBlock) -> Layer:
    """Faint heads are hard to tell apart at one last token, and a fit at many removes that error.

    Each round fills in the lost outputs from the round before.
    """
    X = g.access.domain.sample(fine_queries(layer), 3, 1, g.rng)
    added, lost = g.ask(X.copy()) - g.alone(X[:, -1]), spike_signs(X[:, -1]) != 0
    for _ in range(REFITS):
        answers = np.where(lost, layer(X), layer(X[:, -1:]) + added)
        layer = improved(layer, Data(X, answers, np.ones((len(X), 1))), 1).layer
    return layer


def read_values(rough: Norm, spike: float, problem: Problem) -> BesideSpikes:
    d, basis = problem.dim, orthonormal(problem.dim, problem.dim, problem.rng)
    # Under rotation, an outlying score of q on itself would differ by position, and saturate.
    spikes = spanning_spikes(d, problem.findings.rotary, problem.rng)
    last = np.sqrt(d) * unit(rough.centred(spikes))

    def inside(before: Norm) -> InBlock:
        access = inside_block(problem.access, before, spike)
        return InBlock(access, problem.findings, np.zeros((d, d)), last[0], basis, problem.rng)

    soft = soft_length(site(inside(rough), last[0], CENTRES[1] * last[0]))
    centre = np.clip(1 - INWARD * soft / np.sqrt(d), *CENTRES) * last[0]
    soft = soft_length(guessed := site(inside(rough), last[0], centre))
    before, at, keys = eps_and_keys(
        lambda x: site(inside(x), last[0], centre), guessed, soft, rough
    )
    g, values = inside(before), []
    if len(keys.vectors):
        values = _with_hidden_outputs(g, find_values(at, keys, soft), last)
    return BesideSpikes(before, values, g, last, soft)


def _with_hidden_outputs(g: InBlock, values: list[Matrix], last: Array) -> list[Matrix]:
    """The values with the outputs that the first spike hid, which another spike shows.

    The outputs that neither hides give each head's weight, and then the rest is linear.
    """
    d, lost = last.shape[1], spike_signs(last) != 0
    q = last[other := np.argmin(np.sum(lost & lost[0], axis=1))]
    seen, rank = ~(lost[0] | lost[other]), 2 * d // len(values)
    spans = [v.factors[0] if len(v.factors) == 2 else svd(v.dense())[0][:, :rank] for v in values]
    cuts = np.cumsum([span.shape[1] for span in spans])
    count = int(EACH_UNKNOWN[g.findings.coarse or len(values) > TOGETHER] * cuts[-1]) + 200
    # A head that attends to itself gives weight only to tokens near q.
    angles = g.rng.uniform(*ANGLES, (count, 1))
    x = np.cos(angles) * q + np.sin(angles) * g.rng.standard_normal((count, d))
    x = g.access.domain.project(x)
    added = g.ask(np.stack(np.broadcast_arrays(x, q), axis=1)) - g.alone(q)
    weights = np.empty((count, len(values), 1))
    for rows in np.array_split(np.arange(count), -(-count // 256)):
        carried = np.stack([v.after(x[rows] - q)[:, seen] for v in values], axis=1)
        gram, along = carried @ carried.mT, carried @ added[rows][:, seen, None]
        try:
            weights[rows] = np.linalg.solve(gram, along)
        except np.linalg.LinAlgError:
            raise Setback("the spikes leave too few outputs to tell the heads apart") from None
    design = np.hstack([weights[:, h] * ((x - q) @ span) for h, span in enumerate(spans)])
    # The last column takes up the rounding in the answer to [q].
    solved = np.linalg.lstsq(np.column_stack([design, np.ones(count)]), added[:, lost[0]], 1e-10)[0]
    completed = []
    for v, span, part in zip(values, spans, np.split(solved, cuts), strict=False):
        *left, right = (factor.copy() for factor in v.factors)
        right[:, lost[0]] = part if left else span @ part
        completed.append(Matrix(*left, right))
    return completed
