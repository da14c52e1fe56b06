"""An audit as one HTML page."""

from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from headwise.auditing.cost import duration
from headwise.auditing.plot import picture
from headwise.auditing.rows import Row, figure, relative_error


def page(fields: dict[str, Any], rows: Sequence[Row]) -> str:
    """`fields` is the audit's `to_dict()`."""
    pages = Environment(
        loader=PackageLoader("headwise.auditing", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters |= {
        "share": lambda x: "–" if x is None else relative_error(x),
        "figure": lambda x: "–" if x is None else figure(x),
        "commas": "{:,}".format,
        "duration": duration,
    }
    wide, narrow = (picture(rows, narrow) for narrow in (False, True))
    return pages.get_template("report.html").render(fields, wide=wide, narrow=narrow)
