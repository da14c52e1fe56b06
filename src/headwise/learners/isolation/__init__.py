"""Isolation: arrange that only one head is undecided, and read its score off the answer."""

from dataclasses import dataclass

import numpy as np

from headwise.arguments import Claims
from headwise.arrays import Array, orthonormal
from headwise.errors import Setback
from headwise.learners.attempt import Attempt
from headwise.learners.isolation.jumps import find_jumps
from headwise.learners.isolation.keys import rough_keys
from headwise.learners.isolation.mixtures import find_mixer
from headwise.learners.isolation.pairs import Pairs
from headwise.learners.isolation.polish import MAX_PARAMETERS, polish, polish_queries
from headwise.learners.isolation.scores import measure_heads
from headwise.learners.isolation.sketch import sketch_heads
from headwise.learners.isolation.values import find_values
from headwise.models.layer import Head, Layer, Matrix
from headwise.oracle.gateway import Gateway
from headwise.precision import FLOAT_DIGITS
from headwise.probing import LARGE, Findings

COARSEST = 3e-5  # relative noise past which no radius both separates heads and leaves them readable
# Attempts vary the circle's radius, so that a head with a tiny W is either saturated or uniform,
REACHES = (1, 1, 1e6, 1, 1, 1e12, 1, 1e-6, 1, 1e18, 1, 1, 1e40)
# and the last token's size, so that W parts the keys of heads whose biases are alike. A long one
# costs accuracy in the bias, so it waits until bad luck is no longer the likely cause.
LASTS = (1,) * 6 + (8, 64, 1, 8) * 5


@dataclass(frozen=True)
class Isolation:
    """The adaptive learner for float32 and float64 answers: about one query per parameter."""


class Isolator:
    """Attempts on one oracle, each from a new last token."""

    attempts = len(LASTS)  # most setbacks come early, and cost few queries
    advice = (
        "The oracle may not be softmax attention, may limit its inputs, or may have heads whose "
        "keys are parallel or too alike for its precision. More digits help with the last two."
    )
    method = Isolation()

    def __init__(
        self,
        gateway: Gateway,
        findings: Findings,
        claims: Claims,
        rng: np.random.Generator,
        polish: bool,
    ) -> None:
        if gateway.domain.limited:
            raise Setback(f"the oracle clips entries at about {gateway.domain.entry:.1e}")
        if gateway.dim < 2:
            raise Setback("it needs tokens of dimension 2 or more")
        if findings.precision > COARSEST:
            raise Setback(
                f"the oracle's noise is {findings.precision:.1e} of its output, and it needs "
                f"{COARSEST:.0e} or less: compute in float32 or float64, with dropout off"
            )
        self.gateway, self.claims, self.rng = gateway, claims, rng
        self.findings = findings.limited_to(FLOAT_DIGITS)
        self._mixed, self._polish = False, polish
        gateway.stage = "learn"
        size = max(findings.large_scale, LARGE)
        answers = gateway.ask_unchecked(size * np.eye(gateway.dim)[:, None])
        if not np.isfinite(answers).all():
            raise Setback(f"the oracle gives NaN or infinity on a token of norm {size:.0e}")
        self.linear = (answers - findings.offset) / size

    def attempt(self, number: int) -> Attempt:
        """A model to be checked, or a `Setback`."""
        d, rng = self.gateway.dim, self.rng
        q = min(1, 4 * self.findings.scale) * LASTS[number] * rng.standard_normal(d)
        g = Pairs(self.gateway, self.findings, self.linear, q, orthonormal(d, d, rng))
        jumps = find_jumps(g, g.far * REACHES[number % len(REACHES)], rng)
        dense = len(jumps.angles) * d * (d + 1)
        polishing = int(1.3 * dense) + 150 if dense < MAX_PARAMETERS * self._polish else 0
        self.gateway.expect(dense + len(jumps.angles) * (7 * d + 60) + polishing)
        keys = rough_keys(g, jumps)
        values = find_values(g, jumps, keys, rng)
        heads = [_constant_key(*pair) for pair in zip([*keys, np.zeros(d)], values, strict=False)]
        self.claims.require_heads(len(heads))

        # Mixing is far cheaper. Anchors bear a large bias better, so they follow if it fails.
        if heads and not self._mixed and (mixer := find_mixer(g, values, g.basis, g.basis.T)):
            self._mixed = True
            sketch_heads(mixer, heads, self._on_rank)
        else:
            measure_heads(g, heads, self._on_rank, polishing, rng)
        skip = self.linear - sum(head.v.dense() for head in heads)
        layer = Layer(tuple(heads), skip, self.findings.offset)
        if not self._polish:
            return Attempt(layer)
        self.gateway.expect(polish_queries(layer))
        return polish(layer, self.gateway, self.findings, rng)

    def _on_rank(self, rank: int) -> None:
        self.claims.require_rank(rank - 1)  # the query bias may account for one


def _constant_key(key: Array, value: Matrix) -> Head:
    d = len(key)
    return Head(Matrix(np.zeros((d, 0)), np.zeros((0, d))), key, value)
