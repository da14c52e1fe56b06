"""A sweep's rows, and their summary."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import median, median_high, mode
from typing import TYPE_CHECKING

from headwise.extras import require
from headwise.sweeping.runs import Run, successes, write_runs
from headwise.tables import html_table, printable, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

OPTIONAL = {"form": "bare", "rank": None, "max_queries": None}  # shown if any row has another value
COUNTS = "queries", "learning_queries", "tokens"
LONGEST_FAILURE = 300  # characters in the summary


@dataclass(frozen=True, repr=False)
class Sweep:
    """The result of `sweep`. It prints as a table of successes and medians.

    Attributes:
        rows: one for each run, as dataclasses that `pandas.DataFrame` accepts.
    """

    rows: tuple[Run, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as UTF-8 CSV. Text that a spreadsheet would run gets a leading `'`."""
        write_runs(Path(path), self.rows)

    def plot(self) -> Figure:
        """A Matplotlib figure of successes and queries or, with several budgets, of error."""
        require("matplotlib")
        from headwise.sweeping.curves import budget_figure
        from headwise.sweeping.plot import sweep_figure

        if not self.rows:
            raise ValueError("the sweep has no rows to plot")
        several = len({row.max_queries for row in self.rows}) > 1
        return (budget_figure if several else sweep_figure)(self.rows)

    def __repr__(self) -> str:
        return "\n".join([text_table(*self._table()), *self._notes()])

    def _repr_html_(self) -> str:
        return f"{html_table(*self._table())}<p>{'<br>'.join(map(escape, self._notes()))}</p>"

    def _table(self) -> tuple[list[str], list[list[object]]]:
        shown = [x for x in OPTIONAL if any(getattr(row, x) != OPTIONAL[x] for row in self.rows)]
        groups = defaultdict(list)
        for x in self.rows:
            labels = printable(x.kind), f"{x.dim}x{x.heads}", *(getattr(x, name) for name in shown)
            groups[*labels, x.precision, printable(x.method)].append(x)
        header = ["kind", "size", *shown, "precision", "method", "success", "95% interval"]
        return [*header, "error", "uncertainty", *COUNTS, "seconds"], [
            [
                *labels,
                f"{sum(x.success for x in rows)}/{len(rows)}",
                "{1:.0%}–{2:.0%}".format(*successes(rows)),
                _median(x.error for x in rows),
                _median(x.uncertainty for x in rows),
                *(f"{median_high(getattr(x, name) for x in rows):,}" for name in COUNTS),
                f"{median(x.seconds for x in rows):.2f}",
            ]
            for labels, rows in groups.items()
        ]

    def _notes(self) -> list[str]:
        notes = [
            "The interval is Wilson's. The other figures are medians over all trials, and the "
            "errors over those with a model."
        ]
        for method in dict.fromkeys(x.method for x in self.rows):
            own = [x for x in self.rows if x.method == method]
            notes += [
                f"{method} failed in {count} of {len(own)} runs like this: {example}"
                for count, example in _examples(x.failure for x in own if x.failure)
            ]
            if wrong := sum(x.verified and not x.success for x in own):
                notes.append(f"{method} passed the check in {wrong} with too large a true error.")
            if broken := sum(x.broken_promise for x in own):
                notes.append(f"{method} was further off than its result promised in {broken}.")
        return list(map(printable, notes))


def _examples(failures: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A count and an example for each class of exception, so that rejections hide no fault."""
    by_class = defaultdict(list)
    for failure in failures:
        by_class[failure.partition(":")[0]].append(failure)
    for alike in by_class.values():
        example = mode(alike)
        yield len(alike), example[:LONGEST_FAILURE] + "…" * (len(example) > LONGEST_FAILURE)


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None
