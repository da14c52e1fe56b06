"""How many queries an audit may ask, and what it is likely to cost."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from headwise.auditing.auditor import TIMED
from headwise.auditing.referee import sequences_for
from headwise.auditing.rows import about, counted
from headwise.auditing.settings import Setting
from headwise.auditing.tactics import most_tactics

# Our methods give up by themselves before LEAST queries on most layers. A run that is cut short
# says nothing, so the limit is only a backstop.
LEAST, FACTOR = 2_000_000, 5
# Coarse answers are averaged, and a failure is retried.
COARSE = 3, 25  # their cost, as a multiple of the undefended recovery's


def first_limit(dim: int) -> int:
    return max(LEAST, 16 * dim * dim)


def later_limit(first: int, needed: int) -> int:
    """For the defences, once the layer has been recovered from `needed` queries."""
    return min(first, max(LEAST, FACTOR * needed))


def bound(settings: Sequence[Setting], limit: int, inputs: int, dim: int) -> str:
    def most(setting: Setting) -> int:
        imitation = most_tactics(setting) * (setting.within(limit) + sequences_for(dim, seen=1))
        exact = 2 * setting.within(limit)  # a block is recovered twice
        return inputs + 2 * TIMED + exact + imitation

    # One more run may go to finding out whether the layer is a whole block.
    total = sum(map(most, settings)) + limit
    return (
        f"This audit tries {counted(len(settings), 'setting')}, and asks at most "
        f"{total:,} queries in all. Most audits take far fewer, and an estimate "
        "follows the first setting."
    )


def estimate(slowdowns: Mapping[Setting, float], limit: int, queries: int, seconds: float) -> str:
    """For the exact methods under the other settings, from what they took with no defence."""
    if not slowdowns:
        return "Expect few more queries from the exact methods."
    counts = [
        [min(queries * (factor if x.coarsens else 1), x.within(limit)) for x in slowdowns]
        for factor in COARSE
    ]
    more = _range(map(about, np.sum(counts, axis=1)))
    time = _range(map(duration, np.dot(counts, list(slowdowns.values())) * seconds / queries))
    return f"Expect about {more} more queries from the exact methods, and {time}."


def duration(seconds: float) -> str:
    if seconds < 120:
        return counted(max(round(seconds), 1), "second")
    return f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"


def _range(ends: Iterable[str]) -> str:
    return " to ".join(dict.fromkeys(ends))
