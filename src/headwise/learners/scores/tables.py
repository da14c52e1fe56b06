"""How much of a table of scores to read, and how often to ask for each entry."""

from collections.abc import Callable
from dataclasses import replace
from typing import Protocol, TypeVar

import numpy as np

from headwise.arrays import Array
from headwise.learners.scores.effort import goal
from headwise.learners.scores.low_rank import CLEAR, read_low_rank, truncated
from headwise.learners.scores.mixtures import Mixer
from headwise.models.matrix import Matrix

BLOCK = 16  # columns asked at once
SPARE = 1.4  # rows and columns read for each unit of rank: with few to spare, noise is amplified
FAINT_MARGIN = 1.3  # when answers are averaged, singular values this near the noise are kept

OnRank = Callable[[int], None]  # is told each lower bound on a rank, and may raise


class Table(Protocol):
    """Some heads' scores, with a row for each step and a column for each last token."""

    columns: int
    first: Array  # (heads, rows, a few columns)
    noise: Array  # in an entry, for each head
    scatter: Array  # the part of it that averaging removes
    signal: Array  # the size of an entry
    seen: Array  # false for a head that attends uniformly, for all we know

    def entries(self, rows: Array, columns: Array) -> Array: ...


T = TypeVar("T", bound=Table)


def read_enough(
    table_from: Callable[[Mixer], T], mixer: Mixer, heads: Array, queries: int, on_rank: OnRank
) -> tuple[T, list[Matrix]]:
    """Read enough to meet the goal, as far as about so many readings allow."""
    (count, m, d), ledger, table = mixer.rows.shape, mixer.g.access.ledger, table_from(mixer)
    # The readings that each parameter needs, by the noise and the size of the first few.
    ratios = table.scatter / np.maximum(table.signal, 1e-300)
    needed = float(np.max(ratios[table.seen], initial=0) / goal(mixer.g.findings)) ** 2
    likely_rank = min(max(mixer.values[h].width for h in heads), d / 2)
    repeats = max(1, min(round(needed * 2 * likely_rank / d), queries // (count * d)))
    if repeats > 1:
        table = table_from(replace(mixer, g=mixer.g.averaged(repeats)))
    affordable = d * (1 - np.sqrt(max(0, 1 - queries / (count * d * repeats))))
    affordable -= affordable % BLOCK

    def more_columns(have: int, rank: int) -> int:
        on_rank(rank)
        averaging = min(rank * (1 + 2 * needed / repeats), affordable)
        asked = have - 1
        if have == table.columns or max(SPARE * rank, rank + 8, averaging - BLOCK / 2) <= asked:
            return 0
        ledger.expect(count * repeats * (asked + 2 * BLOCK))
        blocks = max(1, asked // 32) if asked < rank + 8 else 1
        more = max(BLOCK * blocks, int(averaging) - asked)
        return more if 2 * asked < d else table.columns

    def choose_rows(_: list[Array], have: int) -> Array:
        ledger.expect((few := -(-(have - 1) // m)) * (table.columns - have) * repeats)
        return np.arange(min(few * m, table.first.shape[1]))

    margin = FAINT_MARGIN if needed > 1 else CLEAR
    found = read_low_rank(
        table.entries, table.first, table.columns, table.noise, more_columns, choose_rows, margin
    )
    if needed > 1:  # a matrix that was read whole still holds the noise past its rank
        found = [
            x if len(x.factors) == 2 else truncated(x.dense(), noise, margin)
            for x, noise in zip(found, table.noise, strict=True)
        ]
    return table, found
