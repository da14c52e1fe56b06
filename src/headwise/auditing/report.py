"""An audit as one HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from headwise.auditing.cost import duration
from headwise.auditing.findings import Audit
from headwise.auditing.plot import picture
from headwise.auditing.rows import percent


def page(audit: Audit) -> str:
    pages = Environment(
        loader=PackageLoader("headwise.auditing", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters |= {"share": _share, "commas": "{:,}".format, "duration": duration}
    wide, narrow = (picture(audit.rows, narrow) for narrow in (False, True))
    return pages.get_template("report.html").render(audit.to_dict(), wide=wide, narrow=narrow)


def _share(x: float | None) -> str:
    if x is None:
        return "–"
    return "<0.0001%" if 0 < x < 1e-6 else ">100%" if x > 1 else percent(x)
