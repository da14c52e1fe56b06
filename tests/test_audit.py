import os
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from commands import run, run_json
from reference import Counted, oracle, weights

from headwise import Attention, OracleError, audit, recover

HOSTILE = '</title><script>document.body.remove()</script><img src="x">{{ 7 * 7 }}'


def quiet(target, dim, **options):
    return audit(target, dim, rng=0, tell=lambda _: None, **options)


@pytest.fixture(scope="module")
def small():
    counted, told = Counted(oracle(weights(3, 2, 0))), []
    sweep = {"decimals": [4], "noise": [1e-4, 0.5], "max_norm": [3], "max_queries": [300]}
    found = audit(
        counted, 3, **sweep, name=HOSTILE, rng=0, tell=lambda x: told.append((x, counted.queries))
    )
    return found, counted, told


def test_outcomes_and_costs(small):
    found, counted, told = small
    assert [row.outcome for row in found.rows] == [
        *["recovered"] * 3,
        "not attempted",  # so much noise is taken for dropout, which is no defence
        "recovered",
        "not recovered",
    ]
    assert (found.queries, found.largest_norm) == (
        counted.queries,
        pytest.approx(counted.largest_norm),
    )
    assert "Dropout" not in found.rows[3].detail
    assert found.rows[4].largest_norm <= 3
    assert found.rows[5].queries <= 300
    cost, asked = told[0]
    assert asked == 0
    assert int(cost.split("at most ")[1].split()[0].replace(",", "")) >= found.queries


def test_the_change_in_normal_outputs_is_on_the_users_inputs():
    target, X = oracle(weights(3, 1, 0)), 3 * np.random.default_rng(0).standard_normal((50, 4, 3))
    found = quiet(target, 3, decimals=[2], max_norm=[4], inputs=X)
    normal, norms = target(X).numpy(), np.linalg.norm(X, axis=2, keepdims=True)
    changed = normal, normal.round(2), target(X * np.minimum(1, 4 / norms)).numpy()
    wanted = [np.linalg.norm(y - normal) / np.linalg.norm(normal) for y in changed]
    assert [row.output_change for row in found.rows] == pytest.approx(wanted)


def test_a_size_limit_is_never_a_defence():
    found = quiet(oracle(weights(24, 4, 0)), 24, max_norm=[8])
    assert (found.rows[1].outcome, found.rows[1].queries) == ("not attempted", 0)
    assert "stopped" not in " ".join(found.summary())
    cut = quiet(oracle(weights(3, 2, 0)), 3, decimals=[4], limit=200)
    assert {row.outcome for row in cut.rows} == {"not attempted"}


def test_isolation_failing_alone_is_no_defence():
    target = oracle(weights(4, 3, 0))
    wide = quiet(lambda X: target(X)[:, None].repeat(1, 100), 4, decimals=[1])
    assert wide.rows[1].outcome == "not attempted"
    assert "too large for our method" in wide.summary()[1]


def test_a_budget_that_only_cuts_the_check_gives_the_heads_away():
    target = oracle(weights(3, 2, 0))
    needed = quiet(target, 3, decimals=[]).rows[0].queries
    found = quiet(target, 3, max_queries=[needed - 1, 200])
    assert [(x.outcome, x.heads) for x in found.rows[1:]] == [
        ("not recovered", 2),
        ("not recovered", None),
    ]
    assert "given away" in found.summary()[1]
    assert "stopped" not in " ".join(found.summary())


def test_an_oracle_that_dies_costs_only_the_later_rows():
    counted = Counted(oracle(weights(3, 2, 0)))
    found = quiet(lambda X: counted(X) if counted.queries < 1200 else 1 / 0, 3)
    assert [row.outcome for row in found.rows] == ["recovered"] + ["not attempted"] * 10
    assert "the oracle failed" in found.summary()[1]
    assert "ZeroDivisionError" in found.rows[-1].detail


def test_a_recovery_counts_though_the_first_one_failed():
    target = oracle(weights(3, 2, 0))
    found = quiet(lambda X: target(X) if np.abs(X).max() < 20 else 1 / 0, 3, max_norm=[8])
    assert [(x.outcome, x.heads) for x in found.rows] == [("not attempted", None), ("recovered", 2)]
    assert "did not stop recovery: token norms up to 8" in found.summary()[1]


def test_a_head_that_rounding_hides_is_counted():
    parts = weights(4, 2, 0)
    parts["v"][1] *= 1e-5
    found = quiet(oracle(parts), 4, decimals=[2])
    assert (found.rows[1].outcome, found.rows[1].heads) == ("recovered", 1)
    assert "1 of 2 heads" in found.summary()[1]


def test_a_failure_is_a_row_but_a_broken_oracle_is_an_error():
    found = quiet(lambda X: np.tanh(X[:, -1, 0]), 3, decimals=[3])
    assert "even with no defence" in found.summary()[0]
    with pytest.raises(OracleError, match="expected"):
        quiet(lambda X: X, 3)


@pytest.mark.parametrize(
    "bad",
    [
        {"decimals": [1.5]},
        {"noise": 0.1},
        {"noise": [-1]},
        {"max_norm": [np.inf]},
        {"inputs": [[1]]},
    ],
)
def test_bad_sweeps_cost_nothing(bad):
    counted = Counted(oracle(weights(3, 1, 0)))
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        quiet(counted, 3, **bad)
    assert counted.queries == 0


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.sources, self.text = [], [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def in_chromium(path):
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--no-first-run"]
    flags += ["--disable-component-update", f"--user-data-dir={path.parent / 'profile'}"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [browser, *flags, "--dump-dom", path.as_uri()]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", check=True, timeout=120
    ).stdout


@pytest.mark.parametrize("browser", [False, True])
def test_the_report_stands_alone_and_names_stay_text(browser, small, tmp_path):
    small[0].save(path := tmp_path / "report.html")
    page = Page(in_chromium(path) if browser else path.read_text(encoding="utf-8"))
    assert page.text.count(HOSTILE) == 2
    assert "script" not in page.tags
    assert [source[:15] for source in page.sources] == ["data:image/png;"]
    assert page.tags.count("tr") == 1 + len(small[0].rows)
    for words in ("not proof of safety", "real-valued tokens", f"{small[0].largest_norm:.1e}"):
        assert words in page.text


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Attention.random(3, 2, rng=0).save("hidden.safetensors")
    np.save("inputs.npy", np.ones((2, 5, 3)))
    found = run_json(
        "audit hidden.safetensors -o a.html --max-queries 200,5000 --inputs inputs.npy"
    )
    assert [row["outcome"] for row in found["rows"]] == ["recovered", "not recovered", "recovered"]
    assert f"{found['rows'][0]['queries']:,}" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert "whole numbers" in run("audit hidden.safetensors --decimals 0.5", 2).stderr
    assert "not 10,000" in run("audit hidden.safetensors --max-queries 100,000", 2).stderr
    assert "numpy.save" in run("audit hidden.safetensors --inputs a.html", 2).stderr


def test_a_recovery_prints_and_plots():
    hidden = Attention.random(6, 2, rank=2, rng=0)
    result = recover(hidden, rng=0)
    assert [line.split()[:2] for line in str(result).splitlines()[2:]] == [
        ["head", "rank"],
        ["0", "2"],
        ["1", "2"],
    ]
    assert Page(result._repr_html_()).tags.count("tr") == 3
    images = [x.images[0].get_array() for x in result.plot(hidden).axes if x.images]
    assert np.array_equal(images[0], result.model.W[0])
    assert np.abs(images[2]).max() < 1e-12
    more = Attention([*hidden.W, np.eye(6)], [*hidden.v, np.ones(6)])
    assert "Reference head 2" in [axes.get_title() for axes in result.plot(more).axes]
    assert result.plot()._repr_png_().startswith(b"\x89PNG")
