"""From answers to each head's scores u_iᵀW q_j, and from those to its parameters."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from flint import arb

from headwise.arrays import Array
from headwise.learners.interpolation.poles import Poles
from headwise.learners.interpolation.schedule import Column, Schedule
from headwise.precision import entries, matrix, middle, objects, working

Ask = Callable[[Array], Array]  # sequences to their answers, as balls (batch,)
RunJobs = Callable[[Iterable["ColumnJob"]], Iterator[Any]]  # jobs to their results, in order


class Decoder(Protocol):
    """The steps that a plain recovery does on midpoints, and an enclosure with proofs."""

    def decode(self, samples: Array) -> Poles: ...

    def match(self, known: Poles, new: Poles, bridge: Array, weight: int, same_u: bool) -> Poles:
        """Put `new` in the order of `known`, for pairs side by side.

        `bridge` holds the samples of pairs whose scores are (known + new) / weight.
        """


@dataclass(frozen=True)
class Reading:
    """Balls: the scores (H, d, columns), None where unread; v (H, d); and one-token answers.

    `scatter` is how far each head's values differed between columns, which each read them anew.
    """

    scores: Array
    v: Array
    alone: Array
    scatter: list[Array]


@dataclass(frozen=True)
class ColumnJob:
    """A column after the first, and its bridge. It needs nothing from the other columns."""

    own: Column
    across: Column
    heads: int
    alone: list[arb]  # the answers to the two last tokens alone; empty if they are to be asked
    known: Poles
    decoder: Decoder
    weight: int
    digits: int

    def __len__(self) -> int:
        return 2 * self.heads * (len(self.own.u) + len(self.across.u)) + 2 * (not self.alone)

    def batches(self) -> Iterator[Array]:
        for column in (self.own, self.across):
            if not self.alone:
                yield column.q[None, None]
            yield from _lengths(column, self.heads)

    def decode(self, answers: Iterator[Array]) -> tuple[arb, Array, Array]:
        """The last token's own answer, the scores, and how far the values are from the known."""
        alone, tables = [], []
        for i, column in enumerate((self.own, self.across)):
            alone.append(self.alone[i] if self.alone else next(answers)[0])
            tables.append(_samples(answers, column, self.heads, alone[i], self.digits))
        with working(self.digits):
            new = self.decoder.decode(tables[0])
            found = self.decoder.match(self.known, new, tables[1], self.weight, same_u=True)
            gaps = np.abs(middle(found.values - self.known.values)).max(axis=0)
            scatter = middle(gaps / np.abs(middle(self.known.values)).max(axis=0))
        return alone[0], found.scores, scatter


def read(
    schedule: Schedule, ask: Ask, decoder: Decoder, digits: int, run_jobs: RunJobs | None = None
) -> Reading:
    """Ask the schedule's batches in order, a column at a time, so that few answers are held."""
    alone = [ask(schedule.Q[:1, None])[0]]
    own, bridge = (
        _samples(
            map(ask, _lengths(column, schedule.heads)), column, schedule.heads, alone[0], digits
        )
        for column in (schedule.column(0), schedule.bridge(0))
    )
    with working(digits):
        found = decoder.decode(own)
        top = _rows(found, [0] * len(bridge))
        rest = decoder.match(top, _rows(found, slice(1, None)), bridge, 1, same_u=False)
        first = Poles(
            np.vstack([found.scores[:1], rest.scores]), np.vstack([found.values[:1], rest.values])
        )
        v = entries(matrix(schedule.U).solve(matrix(first.values))).T
        total = matrix(v.sum(axis=0, initial=arb(0))[:, None])

    def job(j: int) -> ColumnJob:
        own, across = schedule.column(j), schedule.bridge(j)
        with working(digits):
            derived = (
                [] if schedule.direct else (matrix(np.array([own.q, across.q])) * total).entries()
            )
        known = first if len(own.u) == schedule.dim else _rows(first, slice(len(own.u)))
        return ColumnJob(
            own, across, schedule.heads, derived, known, decoder, 1 + schedule.affine, digits
        )

    scores, scatter = np.full((len(v), schedule.dim, len(schedule.Q)), None), []
    scores[:, :, 0] = first.scores.T
    jobs = map(job, range(1, len(schedule.Q)))
    results = run_jobs(jobs) if run_jobs else (x.decode(map(ask, x.batches())) for x in jobs)
    for j, (single, column, apart) in enumerate(results, 1):
        scores[:, : len(column), j] = column.T
        alone.append(single)
        scatter.append(apart)
    return Reading(scores, v, objects(alone), scatter)


def _lengths(column: Column, heads: int) -> Iterator[Array]:
    return (column.queries(m + 1) for m in range(2 * heads if len(column.u) else 0))


def _samples(
    answers: Iterator[Array], column: Column, heads: int, alone: arb, digits: int
) -> Array:
    table = np.empty((len(column.u), 2 * heads), object)
    for m in range(table.shape[1] if len(table) else 0):
        table[:, m] = next(answers)
    with working(digits):
        return table - objects([alone])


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
