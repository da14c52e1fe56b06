"""A sweep's rows, as a CSV file and as a summary."""

from __future__ import annotations

import csv
import io
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, fields
from html import escape
from pathlib import Path
from statistics import median, median_high, mode
from typing import TYPE_CHECKING

from headwise.extras import require
from headwise.models.writing import write_whole
from headwise.sweeping.trials import Run
from headwise.tables import Rows, html_table, printable, text_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

HEADER = ("kind", "size", "precision", "method", "success")
MEDIANS = ("error", "uncertainty", "queries", "tokens", "seconds")
FORMULA = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts so
LONGEST_FAILURE = 300  # characters in the summary


@dataclass(frozen=True, repr=False)
class Sweep:
    """One row a run. It prints as a table of successes and medians."""

    rows: tuple[Run, ...]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the rows as CSV, whole or not at all."""
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        writer.writerow(field.name for field in fields(Run))
        writer.writerows(map(_inert, astuple(row)) for row in self.rows)
        write_whole(Path(path), [text.getvalue().encode()])

    def plot(self) -> Figure:
        """A Matplotlib figure of each method's successes and queries, for each precision."""
        require("matplotlib")
        from headwise.sweeping.plot import sweep_figure

        return sweep_figure(self.rows)

    def __repr__(self) -> str:
        return "\n".join([text_table(HEADER + MEDIANS, self._table()), *self._notes()])

    def _repr_html_(self) -> str:
        notes = "<br>".join(map(escape, self._notes()))
        return f"{html_table(HEADER + MEDIANS, self._table())}<p>{notes}</p>"

    def _table(self) -> Rows:
        groups = defaultdict(list)
        for x in self.rows:
            groups[x.kind, f"{x.dim}x{x.heads}", x.precision, printable(x.method)].append(x)
        return [
            [
                *labels,
                f"{sum(x.success for x in rows)}/{len(rows)}",
                _median(x.error for x in rows),
                _median(x.uncertainty for x in rows),
                f"{median_high(x.queries for x in rows):,}",
                f"{median_high(x.tokens for x in rows):,}",
                f"{median(x.seconds for x in rows):.2f}",
            ]
            for labels, rows in groups.items()
        ]

    def _notes(self) -> list[str]:
        notes = ["The figures are medians over all trials, and the errors over those with a model."]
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


def _inert(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA) else text
