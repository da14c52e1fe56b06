"""Isolation: arrange that only one head is undecided, and read its score off the answer."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import orthonormal
from headwise.errors import Setback
from headwise.learners.isolation.anchored_scores import SMALL, read_anchored_scores
from headwise.learners.isolation.jumps import find_jumps
from headwise.learners.isolation.keys import rough_keys
from headwise.learners.isolation.pairs import Pairs
from headwise.learners.isolation.polish import MAX_PARAMETERS, polish, polish_queries
from headwise.learners.isolation.values import find_values
from headwise.learners.protocol import Outline, Problem
from headwise.learners.scores.mixtures import find_mixer
from headwise.learners.scores.reading import constant_key, read_mixed_scores
from headwise.models.attention import Attention, wrap
from headwise.models.layer import Layer
from headwise.precision import FLOAT_DIGITS
from headwise.probing.findings import COARSEST, LARGE

# An attempt fails by bad luck; or on heads with like biases, which a longer last token parts; or on
# a head with a tiny W, which a wider circle saturates. Attempts suspect each in turn, ever more.
ATTEMPTS = 27  # most setbacks come early, and cost few queries
LONGER, LONGEST, WIDER = 4.0, 64, 1e6
ADVICE = (
    "It needs softmax attention that takes very large tokens, and heads that its precision "
    "can tell apart."
)


@dataclass(frozen=True)
class Isolation:
    """The adaptive learner for float32 and float64 answers: about one query per parameter."""

    plain_only = True

    def rules_out(self, outline: Outline) -> str | None:
        return "it needs tokens far longer than max_norm" if outline.max_norm < LARGE else None

    def learn(self, problem: Problem) -> Attention:
        isolator = problem.once(_Isolator)
        problem.attempts, problem.advice = ATTEMPTS, ADVICE
        polishing = problem.noise > problem.accuracy or problem.dim <= SMALL
        layer = isolator.attempt(problem.attempt, polishing)
        problem.access.ledger.expect(count := polishing * polish_queries(layer))
        if not count:
            return wrap(layer)
        return problem.model_of(polish(layer, problem.access, isolator.findings, problem.rng))


class _Isolator:
    """What the attempts on one oracle share. Each starts from a new last token."""

    def __init__(self, problem: Problem) -> None:
        self.access, self.claims, self.rng = problem.access, problem.claims, problem.rng
        self.findings = findings = problem.findings.limited_to(FLOAT_DIGITS)
        if problem.dim < 2:
            raise Setback("it needs tokens of dimension 2 or more")
        if findings.coarse:
            raise Setback(
                f"the oracle's noise, or what passes for it, is {findings.precision:.1e} of its "
                f"output, and it needs {COARSEST:.0e} or less, as float32 and float64 give"
            )
        size, self._mixed = max(findings.large_scale, LARGE), False
        answers = self.access.ask(size * np.eye(problem.dim)[:, None], extreme=True)
        self.linear = (answers - findings.offset) / size

    def attempt(self, number: int, will_polish: bool) -> Layer:
        d, rng = self.access.dim, self.rng
        turn, suspect = divmod(number, 3)
        longer = min(LONGER**turn, LONGEST) if suspect == 1 else 1
        q = min(1, 4 * self.findings.scale) * longer * rng.standard_normal(d)
        g = Pairs(self.access, self.findings, self.linear, q, orthonormal(d, d, rng), rng)
        jumps = find_jumps(g, g.far * (WIDER ** (turn + 1) if suspect == 2 else 1), rng)
        dense = len(jumps.angles) * d * (d + 1)
        polishing = int(1.3 * dense) + 150 if dense < MAX_PARAMETERS * will_polish else 0
        self.access.ledger.expect(dense + len(jumps.angles) * (7 * d + 60) + polishing)
        keys = rough_keys(g, jumps)
        values = find_values(g, jumps, keys, rng)
        heads = [constant_key(*pair) for pair in zip([*keys, np.zeros(d)], values, strict=False)]
        self.claims.require_heads(len(heads), or_more=True)  # parallel keys show as one

        # Mixing is far cheaper. Anchors bear a large bias better, so they follow if it fails.
        if heads and not self._mixed and (mixer := find_mixer(g, values, g.basis, g.basis.T)):
            self._mixed = True
            read_mixed_scores(mixer, heads, self.claims.require_rank_with_bias)
        else:
            read_anchored_scores(g, heads, self.claims.require_rank_with_bias, polishing, rng)
        skip = self.linear - sum(head.v.dense() for head in heads)
        return Layer(tuple(heads), skip, self.findings.offset)
