"""From answers to each head's scores u_iᵀW q_j, and from those to its parameters."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from flint import arb

from headwise.arrays import Array
from headwise.learners.interpolation.poles import Poles
from headwise.learners.interpolation.schedule import Column, Schedule
from headwise.precision import entries, matrix, objects, working

Ask = Callable[[Array], Array]  # sequences to their answers, as balls (batch,)


class Decoder(Protocol):
    """The steps that a plain recovery does on midpoints, and an enclosure with proofs."""

    def decode(self, samples: Array) -> Poles: ...

    def match(self, known: Poles, new: Poles, bridge: Array, weight: int, same_u: bool) -> Poles:
        """Put `new` in the order of `known`, for pairs side by side.

        `bridge` holds the samples of pairs whose scores are (known + new) / weight.
        """


@dataclass(frozen=True)
class Reading:
    """Balls: the scores (H, d, columns), None where unread; v (H, d); and one-token answers."""

    scores: Array
    v: Array
    alone: Array


def read(schedule: Schedule, ask: Ask, decoder: Decoder, digits: int) -> Reading:
    """Ask the schedule's batches in order, a column at a time, so that few answers are held."""

    def samples(column: Column, alone: arb) -> Array:
        table = np.empty((len(column.u), 2 * schedule.heads), object)
        for m in range(table.shape[1] if len(table) else 0):
            table[:, m] = ask(column.queries(m + 1))
        with working(digits):
            return table - objects([alone])

    def one_token(q: Array) -> arb:
        if schedule.direct:
            return ask(q[None, None])[0]
        with working(digits):
            return (matrix(q[None]) * matrix(total[:, None]))[0, 0]

    alone = [ask(schedule.Q[:1, None])[0]]
    own, bridge = samples(schedule.column(0), alone[0]), samples(schedule.bridge(0), alone[0])
    with working(digits):
        found = decoder.decode(own)
        top = _rows(found, [0] * len(bridge))
        rest = decoder.match(top, _rows(found, slice(1, None)), bridge, 1, same_u=False)
        first = Poles(
            np.vstack([found.scores[:1], rest.scores]), np.vstack([found.values[:1], rest.values])
        )
        v = entries(matrix(schedule.U).solve(matrix(first.values))).T
        total = v.sum(axis=0, initial=arb(0))

    scores = np.full((len(v), schedule.dim, len(schedule.Q)), None)
    scores[:, :, 0] = first.scores.T
    for j in range(1, len(schedule.Q)):
        alone.append(one_token(schedule.Q[j]))
        own, across = samples(schedule.column(j), alone[j]), schedule.bridge(j)
        bridge = samples(across, one_token(across.q))
        with working(digits):
            known = _rows(first, slice(len(own)))
            column = decoder.match(known, decoder.decode(own), bridge, 1 + schedule.affine, True)
        scores[:, : len(own), j] = column.scores.T
    return Reading(scores, v, objects(alone))


def parameters(schedule: Schedule, reading: Reading) -> tuple[Array, Array]:
    """W with its bias (H, d, d+1), and the skip with the offset (d+1,). Use inside `working`."""
    d, Q = schedule.dim, schedule.Q
    # The rounded directions are not quite orthogonal, so they are inverted, not transposed.
    left = matrix(schedule.U).inv()
    right = matrix(np.column_stack([Q, np.ones(len(Q))]) if schedule.affine else Q).inv()
    scoring = np.full((len(reading.v), d, d + 1), arb(0))
    for h, scores in enumerate(reading.scores):
        scoring[h, :, : len(Q)] = entries(left * matrix(scores) * right.transpose())
    linear = np.full(d + 1, arb(0))
    if schedule.affine:
        linear = entries(right * matrix(reading.alone[:, None]))[:, 0]
        linear[:d] -= reading.v.sum(axis=0)
    return scoring, linear


def _rows(poles: Poles, which: slice | list[int]) -> Poles:
    return Poles(poles.scores[which], poles.values[which])
