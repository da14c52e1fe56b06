"""Running the command line and the audit, and reading what they write."""

import csv
import json
from html.parser import HTMLParser

from typer.testing import CliRunner

from headwise import audit
from headwise.cli import app


def run(command, status=0):
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_json(command, status=0):
    return json.loads(run(f"{command} --json", status).stdout)


def quiet(target, dim, **options):
    """By the exact methods alone."""
    return audit(target, dim, rng=0, steps=0, tell=lambda _: None, **options)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "srcset", "href")]

    def handle_data(self, data):
        self.text += data


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))
