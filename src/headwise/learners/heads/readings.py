"""Scores from the attention weights, which the known values give for each token of a query.

A query is [a·q + u_m, ..., a·q + u_1, 0, ..., 0, q] in normalised tokens. The zeros add nothing,
and move the steps u further back. The log of a step's weight over q's is its score less q's own.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from headwise.arrays import Array
from headwise.models.matrix import Matrix
from headwise.oracle.access import Access

ENOUGH = 0.03  # an attention weight that is read as well as any larger one
LEAST = 1e-9
CHUNKS = 8  # asked at once, since undoing the network on few rows is slow


class Design(NamedTuple):
    """Context c, with its m steps, is followed by each of the tokens `last[chosen[c]]`."""

    steps: Array  # (contexts, m, d), the nearest first, all of one length
    last: Array  # on the surface of the ball
    chosen: Array  # (contexts, count)
    zeros: int = 0

    @property
    def distances(self) -> Array:
        return self.zeros + np.arange(1, self.steps.shape[1] + 1)

    def centre(self) -> float:
        """The largest a for which every token fits in the ball."""
        along = np.abs(self.steps @ self.last.T).max() / self.last.shape[1]
        return float(np.sqrt(1 - 1e-6 - np.mean(self.steps[0, 0] ** 2) + along**2) - along)


@dataclass(frozen=True)
class Scores:
    design: Design
    centre: float  # a
    scores: Array  # (heads, contexts, m, count)
    own: Array  # (heads, contexts, 1, count): the weight of q

    def of_head(self, h: int) -> Self:
        return replace(self, scores=self.scores[h], own=self.own[h])

    def trust(self, expected: Array | float = -np.inf) -> Array:
        """One over each score's error. A starved weight still refutes a higher `expected` score."""
        weights = self.own * np.exp(np.maximum(self.scores, expected).clip(max=50))
        return np.asarray(((ENOUGH / weights) ** 2 + (ENOUGH / self.own) ** 2 + 1) ** -0.5)


def read_scores(access: Access, values: list[Matrix], design: Design, centre: float = 0) -> Scores:
    """`access` gives what the heads add. A `centre` of zero stands for the design's own."""
    (steps, last, chosen, zeros), a = design, centre or design.centre()
    (count, m, d), alone = steps.shape, access.ask(last[:, None])
    access.ledger.expect(chosen.size, firm=False)

    def answers(context: Array, q: Array) -> Array:
        return access.ask(np.hstack([a * q + context[::-1], np.zeros((len(q), zeros, d)), q]))

    carried = np.stack([v.after(last) for v in values], axis=1)
    found = np.empty((len(values), count, m + 1, chosen.shape[1]))
    for c, some in enumerate(chosen):
        parts = np.array_split(
            last[some, None], -(-len(some) // (CHUNKS * access.chunk(m + zeros + 1)))
        )
        added = np.vstack([answers(steps[c], q) for q in parts]) - alone[some]
        found[:, c] = _unmixed(added, np.vstack([v.after(steps[c]) for v in values]), carried[some])
    weights = found[:, :, :-1]
    own = np.abs(1 + found[:, :, -1:] - a * weights.sum(axis=2, keepdims=True)) + LEAST
    return Scores(design, a, np.log((np.abs(weights) + LEAST) / own), own)


def _unmixed(added: Array, by_step: Array, by_last: Array) -> Array:
    """How much the answers hold of each step's values, and then q's: (heads, m + 1, answers)."""
    span, core = np.linalg.qr(by_step.T)
    rows = by_last.reshape(-1, len(span))
    apart = (rows - rows @ span @ span.T).reshape(by_last.shape)
    last = np.linalg.solve(apart @ apart.mT, apart @ added[..., None])
    steps = np.linalg.solve(core, span.T @ (added - (last.mT @ by_last)[:, 0]).T)
    return np.hstack([steps.reshape(last.shape[1], -1, len(added)), last.transpose(1, 2, 0)])
