"""Reading a file of answers, as people and spreadsheets save it."""

import csv
import io
import json
import re
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path

from headwise.errors import FormatError

ID = re.compile(r"(q[0-9a-f]{8})-(\d{1,12})", re.IGNORECASE)
# With a decimal point or comma, and an exponent as C, Fortran or Mathematica writes it.
NUMBER = re.compile(r"([+-]?(?:\d+(?:[.,]\d*)?|[.,]\d+))(?:(?:[ed]|\*\^)([+-]?\d{1,5}))?", re.I)
NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)|#N/A|#[A-Z/0]+[!?]", re.IGNORECASE)
# A thousands separator is certain only where a different decimal mark follows it.
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?!\1)[.,]\d+")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# In order of preference: a comma may be a decimal mark, and a space may be padding.
SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars", ",": "commas", " ": "spaces"}
SAMPLE = 1000  # the lines that choose the separator


def read_answer_file(path: Path, name: str, count: int) -> list[Decimal]:
    """The answers in the order of the plan called `name`, which has `count` queries."""
    lines = _lines(path)
    sample = list(islice(filter(None, lines), SAMPLE))
    separator = max(SEPARATORS, key=lambda s: sum(_fit(line, s) for line in sample))
    rows = list(_rows(path, lines, separator))
    labelled = any(_label(cells) for _, cells in rows)
    found: dict[int, tuple[int, str]] = {}
    header: list[str] = []
    skipped = ""
    for line, cells in rows:
        where, label, first = f"{path}, line {line}", _label(cells), next(filter(None, cells))
        if not label and ID.match(first) and (found or not labelled):
            raise FormatError(
                f"{where}: {first[:40]!r} is not an id. Follow each id with the same separator; "
                f"the file was split at {SEPARATORS[separator]}."
            )
        if labelled and not label and found and _numeric(first):
            raise FormatError(f"{where}: either every answer has its query's id, or none has")
        if not (label if labelled else any(map(_numeric, [first, *_column(cells, header)]))):
            # A header that was typed by hand may have another separator than the rows.
            titles = cells if len(cells) > 1 else re.split(r"[;\t|,]", first)
            lowered = [_bare(title).lower() for title in titles]
            if not found:
                skipped = f"Lines up to {line} were read as a header; the last has {first[:40]!r}."
                header = lowered if "answer" in lowered else header
            # Without ids, a word among the answers stands in the place of one.
            if labelled or len(found) in (0, count) or lowered == header:
                continue
        number = int(label[2]) if label else len(found) + 1
        if label and label[1].lower() != name:
            raise FormatError(f"{where}: {label[0]} is from another plan; this one is {name}")
        if not 1 <= number <= count:
            raise FormatError(f"{where}: a surplus answer, as the plan has {count} queries")
        if number in found:
            raise FormatError(f"{where}: this query was answered on line {found[number][0]} too")
        if not found and all(len(row) != len(header) for n, row in rows if n >= line):
            header = []  # it does not describe these rows
        found[number] = line, _answer(cells, header, where)

    _require_one_decimal_mark(path, list(found.values()))
    if len(found) < count:
        absent = next(number for number in range(1, count + 1) if number not in found)
        detail = f"The first is {name}-{absent}. " if labelled else ""
        detail += skipped if absent == 1 or not labelled else ""
        missing = count - len(found)
        raise FormatError(f"{path} lacks {missing} of the {count} answers. {detail}".strip())
    return [_decimal(found[number][1]) for number in range(1, count + 1)]


def _lines(path: Path) -> list[str]:
    """The file's lines, with comments left blank so that a quote in one opens no cell."""
    data = path.read_bytes()
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise FormatError(f"{path} is not a text file; save the answers as CSV")
    file = io.StringIO(text.replace("\N{MINUS SIGN}", "-"), newline=None)
    lines = (line.strip(" \n\x1a\ufeff\xa0") for line in file)
    return ["" if line[:1] == "#" and not NOT_FINITE.match(line) else line for line in lines]


def _fit(line: str, separator: str) -> int:
    """How much a line looks like a row of answers, or like their header, when it is split so."""
    cells = [cell for part in line.split(separator) if (cell := _bare(part))]
    if _label(cells):
        return 1 + any(map(_numeric, cells))
    if not cells or separator == " " or (separator in line[1:] and _numeric(_bare(line))):
        return 0
    return _numeric(cells[0]) or "answer" in map(str.lower, cells)


def _rows(path: Path, lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line on which it starts."""
    reader = csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True)
    start = 1
    try:
        for row in reader:
            # A note may span lines, but not lines that are answers.
            if any(_fit(line, separator) for line in lines[start : reader.line_num]):
                raise csv.Error("the row takes in the answers below it")
            if any(cells := [_bare(cell) for cell in row]):
                yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise FormatError(f"{path}, line {start}: {error}. Is a quote left open?") from error


def _bare(cell: str) -> str:
    """The cell without padding, quotes, a spreadsheet's apostrophe or thousands separators."""
    cell = cell.strip().strip("'\"").strip()
    return cell.replace(grouped[1], "") if (grouped := GROUPED.fullmatch(cell)) else cell


def _label(cells: list[str]) -> re.Match[str] | None:
    return next(filter(None, map(ID.fullmatch, cells)), None)


def _numeric(text: str) -> bool:
    return bool(NUMBER.fullmatch(text) or NOT_FINITE.fullmatch(text))


def _column(cells: list[str], header: list[str]) -> list[str]:
    """The cell that is headed `answer`, if there is one."""
    return [cell for cell, title in zip(cells, header, strict=False) if title == "answer"][:1]


def _answer(cells: list[str], header: list[str], where: str) -> str:
    values = [cell for cell in cells if cell and not ID.fullmatch(cell)]
    if header:
        # In a row that is not as wide as the header, a comma may have split the answer in two.
        split = re.match(r"[+-]?\d+,\d", ",".join(cells[header.index("answer") :]))
        if len(cells) == len(header) or not (split or any(cells[len(header) :])):
            values = [cell for cell in _column(cells, header) if cell]
    if not values:
        raise FormatError(f"{where}: the answer is blank")
    if len(values) > 1:
        raise FormatError(
            f"{where}: expected one answer, and found {len(values)} values. Write one number a "
            "line, or `id,answer` with the plan's ids; with more columns, head one `answer`. "
            "Quote any number or note that holds the separator."
        )
    (text,) = values
    if not NUMBER.fullmatch(text):
        raise FormatError(
            f"{where}: {text[:40]!r} is not a finite number. Write it like -1234.5 or -1.2345e3."
        )
    if (number := _decimal(text)) and number.adjusted() > 300:
        raise FormatError(f"{where}: {number:.1e} is too large for an answer")
    return text


def _require_one_decimal_mark(path: Path, answers: list[tuple[int, str]]) -> None:
    points, commas = ([a for a in answers if re.search(rf"[{mark}]\d", a[1])] for mark in ".,")
    if points and commas:
        (line, text), (other_line, other) = (g[0] for g in sorted([commas, points], key=len))
        doubt = f"line {other_line} has {other[:40]!r}, with another decimal mark"
    elif commas and all(THOUSANDS.fullmatch(text) for _, text in commas):
        (line, text), doubt = commas[0], "no answer shows whether commas mark decimals or thousands"
    else:
        return
    raise FormatError(
        f"{path}, line {line}: {text[:40]!r} is ambiguous, as {doubt}. Write every answer with a "
        "decimal point and no thousands separator."
    )


def _decimal(text: str) -> Decimal:
    return Decimal(NUMBER.sub(lambda parts: f"{parts[1]}e{parts[2] or 0}", text).replace(",", "."))
