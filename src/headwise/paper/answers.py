"""Reading a file of answers, as people and spreadsheets save it."""

import codecs
import csv
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

from headwise.errors import FormatError

ID = re.compile(r"(q[0-9a-f]{8})-(\d{1,12})", re.IGNORECASE)
# With a decimal point or comma, and an exponent as C, Fortran or Mathematica writes it.
NUMBER = re.compile(r"([+-]?(?:\d+[.,]?\d*|[.,]\d+))(?:(?:[ed]|\*\^)([+-]?\d{1,5}))?", re.I)
ID_THEN_SPACE = re.compile(r"^(q[0-9a-f]{8}-\d+) +(?=[-+.\d])", re.IGNORECASE)
NOT_FINITE = re.compile(r"[+-]?(nan|inf|infinity)", re.IGNORECASE)


def read_answer_file(path: Path, name: str, count: int) -> list[Decimal]:
    """The answers in the order of the plan called `name`, which has `count` queries."""
    found: dict[int, tuple[int, Decimal]] = {}
    header: list[str] = []
    labelled, skipped = None, ""
    for line, cells in _rows(path):
        where, filled = f"{path}, line {line}", [cell for cell in cells if cell]
        label = next(filter(None, map(ID.fullmatch, filled)), None)
        if not found and not label and not _numeric(filled[0]):  # a title or a header
            skipped = f"Lines up to {line} were read as a header; the last has {filled[0][:40]!r}."
            header = [cell.lower() for cell in cells]
            continue
        if labelled not in (None, bool(label)):
            raise FormatError(f"{where}: either every answer has its query's id, or none has")
        labelled, number = bool(label), int(label[2]) if label else len(found) + 1
        if label and label[1].lower() != name:
            raise FormatError(f"{where}: {label[0]} is from another plan; this one is {name}")
        if not 1 <= number <= count:
            raise FormatError(f"{where}: a surplus answer, as the plan has {count} queries")
        if number in found:
            raise FormatError(f"{where}: this query was answered on line {found[number][0]} too")
        values = [cell for cell in filled if not ID.fullmatch(cell)]
        if "answer" in header and len(header) == len(cells):
            values = [cells[header.index("answer")]]
        found[number] = line, _number(values, where)

    if len(found) < count:
        first = next(number for number in range(1, count + 1) if number not in found)
        detail = f"The first is {name}-{first}. " if labelled else ""
        detail += skipped if first == 1 or not labelled else ""
        missing = count - len(found)
        raise FormatError(f"{path} lacks {missing} of the {count} answers. {detail}".strip())
    return [found[number][1] for number in range(1, count + 1)]


def _rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line that is not blank or a comment, with its number, split at its own separator."""
    with path.open("rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    with path.open(encoding="utf-16" if wide else "utf-8-sig", errors="replace") as file:
        for number, line in enumerate(file, 1):
            text = line.replace("\N{MINUS SIGN}", "-").strip(" \r\n\x1a\ufeff\xa0")
            text = ID_THEN_SPACE.sub(r"\1;", text)
            # A lone number may hold a decimal comma. Ids are never numbers, so it parts nothing.
            separator = ";" if _numeric(text) else next((s for s in ";\t|," if s in text), ",")
            try:
                (row,) = csv.reader([text], delimiter=separator, skipinitialspace=True)
            except csv.Error as error:
                raise FormatError(f"{path}, line {number}: {error}") from error
            cells = [cell.strip().removeprefix("'") for cell in row]
            if any(cells) and not text.startswith("#"):
                yield number, cells


def _numeric(text: str) -> bool:
    return bool(NUMBER.fullmatch(text) or NOT_FINITE.fullmatch(text))


def _number(values: list[str], where: str) -> Decimal:
    if len(values) != 1:
        raise FormatError(
            f"{where}: expected one answer, and found {len(values)} values. Write one number a "
            "line, or `id,answer` with the plan's ids; with decimal commas, separate by semicolons."
        )
    if not (parts := NUMBER.fullmatch(values[0])):
        raise FormatError(f"{where}: {values[0][:40]!r} is not a finite number")
    number = Decimal(f"{parts[1].replace(',', '.')}e{parts[2] or 0}")
    if number and number.adjusted() > 300:
        raise FormatError(f"{where}: {number:.1e} is too large for an answer")
    return number
