"""Separation: the heads of a layer with vector outputs, from short tokens."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, norm, orthonormal
from headwise.errors import LateSetback, Setback
from headwise.learners.protocol import Outline, Problem
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.effort import budget
from headwise.learners.scores.mixtures import OVERLAP, fewest_tokens, find_mixer
from headwise.learners.scores.opposed_reading import read_opposed_scores
from headwise.learners.scores.reading import constant_key, read_mixed_scores
from headwise.learners.separation.keys import FREE, find_keys
from headwise.learners.separation.scales import Q_SHARE, choose_last_token
from headwise.learners.separation.sites import site, values_at
from headwise.learners.separation.values import find_values
from headwise.least_squares.matrix_free import refinable, refined
from headwise.models.attention import Attention, wrap
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.oracle.views import averaged
from headwise.probing.findings import LARGE

ATTEMPTS = 3
NARROWEST = 8  # tokens and outputs. On narrower layers, the other methods go first.
WIDE = 128  # from this dimension on, Separation asks fewer queries than Isolation
LINEAR_REPEATS = 8  # of coarse answers to single tokens, since their error is in every reading
ADVICE = (
    f"It takes no more heads than there are outputs, and at least {FREE} fewer "
    "than the dimension. Heads that are nearly equal, or far fainter than the rest, may be "
    "beyond it."
)
ORDER = " The order of the tokens matters, and that was taken for rotary positions."


@dataclass(frozen=True)
class Separation:
    """The learner for vector outputs. It needs only short tokens, and bears half precision."""

    def rules_out(self, outline: Outline) -> str | None:
        heads = outline.heads or 1
        if heads > outline.dim - FREE:
            return f"it needs dim >= heads + {FREE}"
        if outline.outputs is not None and outline.outputs < max(heads, 2):
            return "it needs vector outputs, with at least one for each head"
        return None

    def priority(self, problem: Problem) -> float | None:
        findings, narrowest = problem.findings, min(problem.dim, problem.outputs)
        if narrowest < NARROWEST:
            return None if problem.outputs == 1 else -3
        if findings.coarse or not findings.allows_large(problem.access.domain):
            return 1
        # Isolation's large tokens leave absolute noise behind, and it polishes small layers.
        absolute = findings.ordinary_noise > 30 * findings.precision
        return 1 if narrowest >= WIDE and not absolute else -1

    def learn(self, problem: Problem) -> Attention:
        access, findings, rng, d = problem.access, problem.findings, problem.rng, problem.dim
        problem.attempts, problem.advice = ATTEMPTS, ADVICE + ORDER * findings.rotary
        # Coarse answers or an obstacle can cost many times this, and only the heads will tell.
        obstacle = problem.outline().obstacle
        firm = not obstacle and not findings.coarse
        access.ledger.expect((30 if obstacle else 20) * d + 1000, firm)
        if problem.obstacle:
            return wrap(problem.obstacle.learn(problem))
        linear = problem.once(_read_linear)
        g = Differences(access, findings, linear, np.zeros(d), orthonormal(d, d, rng), rng)
        g, soft = choose_last_token(g)
        if findings.rotary:
            return wrap(_layer(g, _rotary_heads(g, soft, problem)))
        if not len((keys := find_keys(g, soft)).vectors):
            return wrap(_layer(g, []))
        heads = list(map(constant_key, keys.vectors, find_values(g, keys, soft)))
        faint = soft > access.domain.radius
        finishing = (faint or findings.coarse) and refinable(_layer(g, heads))
        try:
            _read_scores(g, heads, problem)
        except Setback:
            if not finishing:  # which can start from the keys alone, if the heads are faint
                raise
        # Each stage passes its errors on to the next, and least squares on everything removes them.
        layer = _layer(g, heads)
        return wrap(refined(layer, access, findings, rng, prune=True)[0] if finishing else layer)


def _read_linear(problem: Problem) -> Array:
    """The answer to one token is token @ linear + offset."""
    findings, d, domain = problem.findings, problem.dim, problem.access.domain
    size = min(
        max(32 * findings.scale, findings.large_scale / LARGE) * np.sqrt(d), 0.999 * domain.radius
    )
    X = domain.shrink(size * orthonormal(d, d, problem.rng))
    repeats = LINEAR_REPEATS if findings.coarse else 1
    access = averaged(problem.access, repeats, findings.precision, problem.rng)
    return np.asarray(
        X.T @ (access.ask(X[:, None], extreme=True) - findings.offset) / (X[0] @ X[0])
    )


def _rotary_heads(g: Differences, soft: float, problem: Problem) -> list[Head]:
    if not (values := values_at(site(g, g.q, g.q), soft)):
        return []
    # Longer last tokens would show W better, but their copies score more unequally.
    length = min(np.sqrt(soft * norm(g.q)) / 2, Q_SHARE * g.access.domain.radius)
    return read_opposed_scores(g, values, length * g.basis.T, soft * norm(g.q) / length, problem)


def _read_scores(g: Differences, heads: list[Head], problem: Problem) -> None:
    values = [head.v for head in heads]
    least = fewest_tokens(values, budget(problem.dim))
    if not (mixer := find_mixer(g, values, g.basis, g.basis.T, least=least)):
        raise LateSetback(OVERLAP)
    read_mixed_scores(mixer, heads, problem.claims.require_rank_with_bias)


def _layer(g: Differences, heads: list[Head]) -> Layer:
    return Layer(tuple(heads), g.linear - sum(head.v.dense() for head in heads), g.findings.offset)
