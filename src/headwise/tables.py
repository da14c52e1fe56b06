"""Tables for a terminal and for a notebook."""

from collections.abc import Sequence
from html import escape

Rows = Sequence[Sequence[object]]


def text_table(header: Sequence[str], rows: Rows) -> str:
    cells = [header, *_cells(rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in cells)


def html_table(header: Sequence[str], rows: Rows) -> str:
    def line(tag: str, cells: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    body = "".join(line("td", row) for row in _cells(rows))
    return f"<table><thead>{line('th', header)}</thead><tbody>{body}</tbody></table>"


def printable(text: str) -> str:
    """A user's text on one line, with whatever a terminal would obey spelt out."""
    return "".join(x if x.isprintable() else ascii(x)[1:-1] for x in text)


def _cells(rows: Rows) -> list[list[str]]:
    return [list(map(_cell, row)) for row in rows]


def _cell(x: object) -> str:
    return "-" if x is None else f"{x:.2e}" if isinstance(x, float) else str(x)
