"""An audit as one HTML page."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from headwise.auditing.cost import duration
from headwise.auditing.findings import Audit
from headwise.auditing.plot import picture
from headwise.auditing.prose import groups
from headwise.auditing.rows import relative_error


def page(audit: Audit) -> str:
    pages = Environment(
        loader=PackageLoader("headwise.auditing", "."), autoescape=True, undefined=StrictUndefined
    )
    pages.filters |= {"share": _share, "commas": "{:,}".format, "duration": duration}
    wide, narrow = (picture(audit.rows, narrow) for narrow in (False, True))
    fared = groups(audit.rows[1:], audit.heads)
    template = pages.get_template("report.html")
    return template.render(audit.to_dict(), fared=fared, wide=wide, narrow=narrow)


def _share(x: float | None) -> str:
    return "–" if x is None else relative_error(x)
