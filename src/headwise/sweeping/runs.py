"""One run's row, and a file of such rows."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from pathlib import Path
from typing import Any, get_args

from headwise.errors import FormatError
from headwise.models.writing import write_whole
from headwise.tables import printable

FORMULA = ("=", "+", "-", "@")  # a spreadsheet runs a cell that starts so
VERSION = "v1-"  # of the file's format. Every key starts with it.


@dataclass(frozen=True, kw_only=True)
class Run:
    """One row of a sweep. After a failure the errors are the best rejected model's, or None.

    Attributes:
        method: its name. This and the fields up to `trial` say which run this is.
        kind: of layer, or the name of your own.
        max_queries: the run's budget.
        success: whether it is `verified`, with its heads, skip and offset within `max_error`.
        verified: whether a model passed the check.
        error: the true relative error of the worst head, or infinity if one is missing or extra.
        uncertainty: the largest error that the check estimated for a head, without the truth.
        distance: the largest absolute error in any parameter, which is the paper's measure.
        broken_promise: whether a verified model is further from the truth than a result promises.
        queries: the sequences asked by the probe, the method, the check, and any search for the
            cause of a failure. `tokens` counts their tokens.
        learning_queries: the method's own share of them, which is what the paper counts.
        seconds: the run's time, with the oracle's.
        failure: the exception's class and message, or empty text. A fault in your learner also
            gives its function and line.
        key: a digest of all that fixes the run, by which a resumed sweep knows it.
    """

    method: str
    kind: str
    dim: int
    heads: int
    outputs: int
    rank: int | None
    form: str
    precision: str
    max_queries: int | None
    seed: int
    trial: int
    success: bool = False
    verified: bool = False
    error: float | None = None
    uncertainty: float | None = None
    distance: float | None = None
    broken_promise: bool = False
    queries: int = 0
    learning_queries: int = 0
    tokens: int = 0
    seconds: float = 0.0
    failure: str = ""
    key: str


def successes(rows: Sequence[Run]) -> tuple[float, float, float]:
    """Their share, and the ends of Wilson's 95% interval for it."""
    from scipy.stats import binomtest  # slow to import

    test = binomtest(sum(row.success for row in rows), len(rows))
    return test.statistic, *test.proportion_ci(method="wilson")


def write_runs(path: Path, rows: Iterable[Run]) -> None:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(field.name for field in fields(Run))
    writer.writerows(map(as_cell, astuple(row)) for row in rows)
    write_whole(path, [text.getvalue().encode()])


def read_runs(path: Path) -> list[Run]:
    """The rows of a file that `write_runs` made, and a spreadsheet may have saved again."""
    types, rows = {field.name: field.type for field in fields(Run)}, []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            reader = csv.DictReader(file)
            if odd := types.keys() ^ set(reader.fieldnames or types):
                name = next(x for x in [*types, *odd] if x in odd)
                raise ValueError(f"it {'lacks' if name in types else 'has'} the column {name!r}")
            for cells in reader:
                if None in cells or None in cells.values():
                    raise ValueError(f"line {reader.line_num} does not have {len(types)} cells")
                if any(cells.values()):
                    rows.append(Run(**{name: _read(x, types[name]) for name, x in cells.items()}))
    except (csv.Error, ValueError) as error:
        raise FormatError(
            f"{path} cannot be resumed, as it is not a sweep's UTF-8 CSV file with commas between "
            f"the cells: {error}."
        ) from None
    return rows


def _read(cell: str, kind: Any) -> Any:
    if get_args(kind) and not cell:
        return None
    if kind is bool:
        if cell.lower() not in ("true", "false"):
            raise ValueError(f"{cell!r} is neither True nor False")
        return cell.lower() == "true"
    make: Callable[[str], Any] = (get_args(kind) or [kind])[0]
    return make(cell)


def as_cell(cell: object) -> object:
    if not isinstance(cell, str):
        return cell
    text = printable(cell)
    return f"'{text}" if text.lstrip().startswith(FORMULA) else text
