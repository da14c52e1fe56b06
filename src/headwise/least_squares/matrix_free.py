"""Gauss–Newton with no Jacobian in memory, for a good model that is too large for `dense`."""

from dataclasses import replace
from typing import Self

import numpy as np
from scipy.sparse.linalg import LinearOperator, lsqr

from headwise.arrays import Array, dots, norm
from headwise.least_squares.dense import Data, LayerGuess
from headwise.least_squares.driver import Step, descended
from headwise.least_squares.samples import Samples
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import last_with_one, linear_features, score_derivatives
from headwise.oracle.access import Access
from headwise.probing.findings import Findings

MAX_FEATURES = 700  # (H + 1)·d: each iteration multiplies this by the queries and the outputs
MAX_WORK = 6e8  # that product
QUERIES = 12_000  # if the answers are coarse
ROUNDS, ITERATIONS = 10, 30  # linearisations, and steps of LSQR in each
STALL = 0.97  # a round that leaves more of the residual than this is the last
PENALTY = 3  # a head must explain this many times what it would fit of pure noise


def refinable(layer: Layer) -> bool:
    features = (len(layer.heads) + 1) * layer.dim
    # Narrow outputs give too few numbers a query to fix every W.
    wide = layer.outputs >= 2 * len(layer.heads) > 0
    return wide and features <= MAX_FEATURES and QUERIES * features * layer.outputs <= MAX_WORK


def fine_queries(layer: Layer) -> int:
    """Fine answers need only fix the parameters."""
    return layer.dim * (layer.dim + 5 * len(layer.heads))


def improved(layer: Layer, data: Data, rounds: int) -> LayerGuess:
    return descended(_LargeGuess.with_best_values(layer, data), rounds, STALL)


def refined(
    layer: Layer, access: Access, findings: Findings, rng: np.random.Generator, prune: bool = False
) -> tuple[Layer, Data]:
    """The least-squares fit near `layer` on new answers, and those. Every head becomes dense.

    With `prune`, heads that fit only the noise of coarse answers are dropped.
    """
    # A large bias keeps the probe's scale small, but W shows best on tokens of ordinary size.
    samples, d = Samples(access, findings, rng, up_to=1), layer.dim
    coarse = findings.coarse
    count, rounds = (QUERIES, ROUNDS) if coarse else (fine_queries(layer), 1)
    data = samples.reweighted(layer, samples.at_least(count))
    best = improved(layer, data, rounds)
    by_chance = d * (d + 1 + layer.outputs) / data.answers.size  # the share that any head would fit
    while prune and coarse and len(heads := best.layer.heads) > 1:
        fewer = (replace(best.layer, heads=heads[:h] + heads[h + 1 :]) for h in range(len(heads)))
        start = min((_LargeGuess.with_best_values(x, data) for x in fewer), key=lambda x: x.misfit)
        trial = descended(start, rounds, STALL)
        if trial.misfit**2 > (1 + PENALTY * by_chance) * best.misfit**2:
            break
        best = trial
    return best.layer, data


class _LargeGuess(LayerGuess):
    def linearised(self, damping: float) -> Step[Self]:
        moved = stepped(self.layer, self.data, self.residual)
        return Step(lambda _: self.with_best_values(moved, self.data))


def stepped(layer: Layer, data: Data, residual: Array) -> Layer:
    """A step in the scores alone. What the values could explain as well is projected out."""
    X, (count, k), d = data.X, data.answers.shape, layer.dim
    u, q = (X[:, :-1] - X[:, -1:]).astype("f4"), last_with_one(X)
    design = data.weights * linear_features(layer, X)
    span, q = np.linalg.qr(design)[0].astype("f4"), q.astype("f4")
    by_score = np.stack([score_derivatives(head, X)[:, :-1] for head in layer.heads], axis=1)
    by_score *= data.weights[:, :, None, None]
    units = np.array(
        [bool(head.strength) / (norm(by_score[:, h]) or 1) for h, head in enumerate(layer.heads)]
    )
    flat = (by_score * units[:, None, None]).reshape(count, -1, k).astype("f4")

    def projected(change: Array) -> Array:
        return np.asarray(change - span @ (span.T @ change))

    def forward(step: Array) -> Array:
        keys = (q @ step.reshape(-1, d + 1).T.astype("f4")).reshape(count, -1, d)
        return projected(((keys @ u.mT).reshape(count, 1, -1) @ flat)[:, 0]).ravel()

    def backward(change: Array) -> Array:
        scores = dots(flat, projected(change.reshape(count, k).astype("f4"))[:, None])
        return np.ravel((scores.reshape(count, len(units), -1) @ u).reshape(count, -1).T @ q)

    jacobian = LinearOperator((count * k, len(units) * d * (d + 1)), forward, backward, dtype=float)
    size = norm(residual) or 1
    step = lsqr(jacobian, residual / size, atol=1e-4, btol=1e-4, iter_lim=ITERATIONS)[0]
    steps = size * units[:, None, None] * step.reshape(-1, d, d + 1)
    moved = (
        replace(head, W=Matrix(head.W.dense() + x[:, :-1]), bias=head.bias + x[:, -1])
        for head, x in zip(layer.heads, steps, strict=True)
    )
    return replace(layer, heads=tuple(moved))
