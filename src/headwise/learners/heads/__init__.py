"""The scores of heads whose values are known, from a whole block with its network undone.

It needs torch. See docs/methods.md.
"""

from dataclasses import dataclass

import numpy as np
import torch

from headwise.arrays import Array, lengths, unit
from headwise.errors import OracleError
from headwise.learners.heads.first_guess import first_guess
from headwise.learners.heads.polish import Scoring
from headwise.learners.heads.readings import Design, Scores, read_scores
from headwise.learners.protocol import Problem
from headwise.models.head import Head
from headwise.models.matrix import Matrix
from headwise.oracle.access import Access

STEPS = 16, 8  # the most in one query, without rotation and with it
SPREAD = 2.5  # of the sharpest head's scores in the table
SHORT, WHOLE = 0.3, 0.99  # the share of a token that a step takes: at most there, and elsewhere
SPARE, MORE = 1.3, 80  # the table's rows and columns for each dimension, and beside those
CORNER = 3  # rows and columns that are read whole, for each unit of rank
SHARED = 32  # last tokens for each context, outside the table
EACH = 3  # scores of one reading there, for each weight of a key
FAR = 6_000  # the most queries of one long reading, whose many tokens are costly
FURTHER = 4  # each length that is read is about so many times the last
WORSE = 10  # a length that leaves this many times the misfit meets a window, or other angles


def read_heads(
    view: Access, values: list[Matrix], rank: int, problem: Problem, device: torch.device
) -> list[Head]:
    """`view` gives what the heads add, on normalised tokens. No W has more than this rank."""
    rotary = problem.findings.rotary
    m = min(STEPS[rotary], view.dim // (2 * len(values)), min(v.width for v in values) // 2)
    reader = _Reader(view, values, rank, min(max(m, 1 + rotary), problem.longest - 1), problem.rng)
    left, top, moved = reader.table(size := reader.step_size(), rotary)
    guesses = [
        first_guess(left.of_head(h), top.of_head(h), rank, moved) for h in range(len(values))
    ]
    scoring = Scoring.in_planes(guesses, rotary, device)
    readings = [left, top, reader.sample(WHOLE)]  # faint heads need long steps
    if rotary:
        scoring = scoring.loosened().fitted(readings)
        for length in _lengths(reader.m + 1, problem.longest):
            heads = [x.head(v) for x, v in zip(scoring.heads(), values, strict=True)]
            try:
                far = reader.sample(2 * size, length, [x.key_bias_at(length - 1) for x in heads])
            except OracleError:  # the check will find how long a sequence may be
                break
            if (trial := scoring.fitted([*readings, far])).misfit > WORSE * scoring.misfit:
                break
            readings, scoring = [*readings, far], trial
        scoring = Scoring.in_planes(scoring.heads(), rotary, device)
    heads = [x.head(v) for x, v in zip(scoring.fitted(readings).heads(), values, strict=True)]
    return [head if rotary else head.at_distance(0) for head in heads]


def _lengths(shortest: int, longest: int) -> list[int]:
    count = int(np.ceil(np.log(longest / shortest) / np.log(FURTHER)))
    return [round(n) for n in np.geomspace(shortest, longest, count + 1)[1:]]


@dataclass(frozen=True)
class _Reader:
    view: Access
    values: list[Matrix]
    rank: int
    m: int
    rng: np.random.Generator

    def tokens(self, *shape: int) -> Array:
        return self.view.domain.as_last(self.rng.standard_normal((*shape, self.view.dim)))

    def step_size(self) -> float:
        """Starved weights hide how wide the scores are, so this takes a few tries."""
        size, chosen = SHORT, np.tile(np.arange(SHARED), (2, 1))
        for _ in range(8):
            design = Design(size * self.tokens(2, self.m), self.tokens(SHARED), chosen)
            nearest = read_scores(self.view, self.values, design).scores[:, :, 0]
            if (spread := np.diff(nearest, axis=1).std(axis=(1, 2)).max() / np.sqrt(2)) < SPREAD:
                break
            size *= 0.8 * SPREAD / spread
        return size

    def table(self, size: float, rotary: bool) -> tuple[Scores, Scores, int]:
        """As `first_guess` takes it."""
        corner = CORNER * self.rank + self.m
        few, side = -(-corner // self.m), max(corner + 1, int(SPARE * self.view.dim + MORE))
        steps, last = size * self.tokens(-(-side // self.m), self.m), self.tokens(side)
        steps = np.vstack([steps, np.roll(steps[: few * rotary], 1, axis=1)])
        centre = Design(steps, last, np.empty(0)).centre()

        def whole(steps: Array, last: Array) -> Scores:
            design = Design(steps, last, np.tile(np.arange(len(last)), (len(steps), 1)))
            return read_scores(self.view, self.values, design, centre)

        return whole(steps, last[:corner]), whole(steps[:few], last[corner:]), few * rotary

    def sample(self, size: float, length: int = 0, key_biases: list[Array] | None = None) -> Scores:
        """Where a head's key bias starves the steps, the last tokens are aimed against it."""
        d, count = self.view.dim, -(-EACH * self.view.dim * self.rank // (self.m * SHARED))
        count = min(count, FAR // SHARED) if length else count
        last = self.tokens(int(SPARE * d) + SHARED)
        if key_biases:
            rows = np.array(key_biases)
            lacking = (-rows[:, -1]).clip(min=1e-3)
            rows = rows[self.rng.choice(len(rows), len(last), p=lacking / lacking.sum())]
            reach = (-rows[:, -1] / lengths(rows[:, :-1]).clip(min=1e-100)).clip(0, np.sqrt(d))
            last = self.view.domain.as_last(last + reach[:, None] * unit(rows[:, :-1]))
        chosen = self.rng.permutation(np.arange(count * SHARED) % len(last)).reshape(count, -1)
        design = Design(
            size * self.tokens(count, self.m), last, chosen, max(length - self.m - 1, 0)
        )
        return read_scores(self.view, self.values, design)
