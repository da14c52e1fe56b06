import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest
from commands import Page, quiet, run, run_json
from oracles import Counted, encoder_layer, oracle, weights

from headwise import Attention, Audit, OracleError, Row, __version__, audit, from_torch, recover
from headwise.auditing.exact import Exact
from headwise.recovery import driver

HOSTILE = '</title><script>document.body.remove()</script><img src="x">{{ 7 * 7 }}'
JARGON = r"\b(Fit|Isolation|Separation|soft|promises?|tol|partial)\b"


@pytest.fixture(scope="module")
def small():
    counted, told = Counted(oracle(weights(3, 2, 0))), []
    sweep = {"decimals": [4], "noise": [1e-4, 0.5], "max_norm": [3], "max_queries": [300]}
    found = audit(
        counted,
        3,
        **sweep,
        steps=0,
        name=HOSTILE,
        rng=0,
        tell=lambda x: told.append((x, counted.queries)),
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
    assert "too coarse" in found.rows[3].detail
    assert "Dropout" not in found.rows[3].detail
    assert f"they took {found.rows[0].queries:,}." in found.rows[5].detail
    assert found.rows[4].largest_norm <= 3
    assert found.rows[5].queries <= 300
    cost, asked = told[0]
    assert asked == 0
    assert int(cost.split("at most ")[1].split()[0].replace(",", "")) >= found.queries


def test_the_verdict(small):
    found, _, told = small
    assert isinstance(found, Audit)
    assert isinstance(found.rows[0], Row)
    assert [x.finding == "leaks" for x in found.rows] == [True, True, True, False, True, False]
    assert found.rows[0].method == "isolation"
    assert found.rows[0].copy_error < 1e-9
    data = json.loads(json.dumps(found.to_dict()))
    assert (data["verdict"], data["seed"], data["version"]) == ("leaks", 0, __version__)
    assert data["recommended"] == []
    assert "narrower type; defences together" in data["untried"]
    assert "none is recommended" in data["advice"][0]
    assert told[2][0].startswith("Expect about")


def test_the_recorded_seed_repeats_an_audit():
    target, options = (
        oracle(weights(3, 1, 0)),
        {"noise": [1e-5], "max_queries": [30], "steps": 20, "tell": lambda _: None},
    )
    first = audit(target, 3, rng=np.random.default_rng(1), **options)
    assert audit(target, 3, rng=first.seed, **options).rows == first.rows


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
    assert found.rows[1].finding == "no conclusion"
    cut = quiet(oracle(weights(3, 2, 0)), 3, decimals=[4], limit=200)
    assert {row.outcome for row in cut.rows} == {"not attempted"}
    assert (cut.verdict, cut.recommended) == ("no conclusion", ())
    assert all("limit of 200" in row.detail for row in cut.rows)


def test_isolation_failing_alone_is_no_defence():
    target = oracle(weights(4, 3, 0))
    wide = quiet(lambda X: target(X)[:, None].repeat(1, 100), 4, decimals=[0], noise=[0.01])
    assert wide.rows[1].outcome == "not attempted"
    assert "too large for the exact methods" in wide.rows[1].detail
    exposed = wide.rows[2]
    assert (exposed.outcome, exposed.finding, exposed.heads) == ("not recovered", "leaks", 3)


def test_a_budget_that_only_cuts_the_check_gives_the_heads_away():
    target = oracle(weights(3, 2, 0))
    needed = quiet(target, 3, decimals=[]).rows[0].queries
    found = quiet(target, 3, max_queries=[needed - 1, 200])
    assert [(x.outcome, x.heads) for x in found.rows[1:]] == [
        ("not recovered", 2),
        ("not recovered", None),
    ]
    assert [x.finding for x in found.rows[1:]] == ["leaks", "no conclusion"]
    assert "They exposed 2 heads" in found.rows[1].detail


def test_heads_leak_even_if_the_audits_limit_cuts_the_run():
    target = oracle(weights(3, 2, 0))
    needed = [row.queries for row in quiet(target, 3, max_norm=[8]).rows]
    assert needed[0] < needed[1]
    row = quiet(target, 3, max_norm=[8], limit=needed[1] - 1).rows[1]
    assert (row.outcome, row.finding, row.heads) == ("not recovered", "leaks", 2)


def test_an_oracle_that_dies_costs_only_the_later_rows():
    target, told = oracle(weights(3, 2, 0)), []
    dying = {"rng": 0, "steps": 5, "tell": told.append}
    found = audit(lambda X: 1 / 0 if told[1:] else target(X), 3, **dying)
    assert [row.outcome for row in found.rows] == ["recovered"] + ["not attempted"] * 15
    assert all("the oracle failed" in line for line in found.summary()[1:])
    assert "ZeroDivisionError" in found.rows[-1].detail


def test_a_recovery_counts_though_the_first_one_failed():
    target = oracle(weights(3, 2, 0))
    found = quiet(lambda X: target(X) if np.abs(X).max() < 20 else 1 / 0, 3, max_norm=[8])
    assert [(x.outcome, x.heads) for x in found.rows] == [("not attempted", None), ("recovered", 2)]
    assert found.verdict == "leaks"
    assert "leaks with no defence too" in found.summary()[0]


def test_a_head_that_rounding_hides_is_counted():
    parts = weights(4, 2, 0)
    parts["v"][1] *= 1e-5
    found = quiet(oracle(parts), 4, decimals=[2])
    assert (found.rows[1].outcome, found.rows[1].heads) == ("recovered", 1)
    assert found.heads == 2


def test_a_failure_is_a_row_but_a_broken_oracle_is_an_error():
    found = quiet(lambda X: np.tanh(X[:, -1, 0]), 3, decimals=[3])
    assert "Even with no defence" in found.summary()[0]
    assert (found.verdict, found.recommended) == ("no conclusion", ())
    with pytest.raises(OracleError, match="expected"):
        quiet(lambda X: X[..., None], 3)


@pytest.mark.parametrize(
    "bad",
    [
        {"decimals": [1.5]},
        {"noise": 0.1},
        {"noise": [-1]},
        {"max_norm": [np.inf]},
        {"inputs": [[1]]},
        {"block": "yes"},
        {"sees": "first"},
        {"max_tokens": [0]},
        {"device": "nowhere"},
        {"dtypes": ["int8"]},
        {"dtypes": "float16"},
        {"combined": {"noise": 0.1}},
        {"combined": [("noise", 0.1)]},
        {"combined": [{"noise": 0.1, "dropout": 0.1}]},
        {"combined": True, "noise": [0.1, 0.2]},
    ],
)
def test_bad_sweeps_cost_nothing(bad):
    counted = Counted(oracle(weights(3, 1, 0)))
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        quiet(counted, 3, **bad)
    assert counted.queries == 0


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
    assert [source[:15] for source in page.sources] == ["data:image/png;"] * 2
    assert page.tags.count("tr") == 1 + len(small[0].rows)
    for words in ("not proof of safety", "real-valued tokens", f"{small[0].largest_norm:.1e}"):
        assert words in page.text
    assert page.text.index("This layer leaks") < page.text.index("What to do")
    assert not re.search(JARGON, page.text)


def test_a_layer_that_defeats_every_method_is_not_called_safe():
    W, v = (weights(3, 1, 0)[name][0] for name in "Wv")

    def capped(X):
        scores = np.exp(np.tanh(np.einsum("bni,ij,bj->bn", X, W, X[:, -1])))
        return (scores * (X @ v)).sum(axis=1) / scores.sum(axis=1)

    found = quiet(capped, 3, max_queries=[200])
    assert (found.verdict, found.recommended) == ("no conclusion", ())
    assert [row.finding for row in found.rows] == ["no conclusion"] * 2
    assert "A cap on the scores" in found.summary()[0]
    assert "does not show that the layer is safe" in found.summary()[0]
    assert not re.search(JARGON, json.dumps(found.to_dict()))


@pytest.fixture
def unconfirming(monkeypatch):
    """The check doubts every head, as it does when they are faint."""
    checked = driver._checked

    def doubting(model, problem, goal):
        def doubt(*arguments):
            found = goal.check(*arguments)
            return replace(found, uncertainty=np.full(model.heads, 0.34), veto="unconfirmed")

        return checked(model, problem, replace(goal, check=doubt))

    monkeypatch.setattr(driver, "_checked", doubting)
    monkeypatch.setattr(Exact, "run_whole", lambda *_: None)  # as without torch


def test_a_model_that_fits_but_is_not_confirmed_gives_no_comfort(unconfirming, tmp_path):
    block = from_torch(encoder_layer())
    found = quiet(Counted(block), block.dim, block=True, decimals=[])
    assert (found.verdict, found.recommended) == ("no conclusion", ())
    for row in found.rows:
        assert (row.outcome, row.finding) == ("not recovered", "no conclusion")
        assert (row.heads, row.closest_error, row.head_error) == (None, None, None)
        assert "fits the outputs" in row.reason
    assert "may well leak" in found.to_dict()["headline"]
    assert "as one that leaks" in found.advice()[0]
    found.save(path := tmp_path / "report.html")
    assert "34%" not in Page(path.read_text(encoding="utf-8")).text + str(found)


def test_the_true_weights_score_heads_that_the_check_cannot_confirm(unconfirming):
    row = quiet(encoder_layer(), None, block=True, decimals=[]).rows[0]
    assert (row.outcome, row.finding, row.heads) == ("not recovered", "leaks", 2)
    assert row.head_error < 1e-3


def test_heads_that_leak_with_no_model_passing_open_the_verdict():
    target = oracle(weights(3, 2, 0))
    found = quiet(lambda X: target(X[:, -16:]), 3, decimals=[])
    assert (found.verdict, found.heads, found.rows[0].heads) == ("leaks", None, 2)
    assert found.summary()[0].startswith("With no defence, an exact method made a working copy")
    assert "sliding window" in found.rows[0].detail
    assert found.rows[0].closest_error < 1e-6
    assert "max_length" not in found.rows[0].detail


def test_a_limit_that_only_misleads_the_first_queries_is_not_recommended():
    target = oracle(weights(8, 2, 0))
    found = quiet(lambda X: target(np.clip(X, -4, 4)), 8, max_norm=[12])
    assert (found.verdict, found.recommended) == ("leaks", ())
    assert (found.rows[1].outcome, found.rows[1].finding) == ("not attempted", "no conclusion")
    assert "misled" in found.rows[1].detail


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Attention.random(3, 2, rng=0).save("hidden.safetensors")
    np.save("inputs.npy", np.ones((2, 5, 3)))
    found = run_json(
        "audit hidden.safetensors -o a.html --max-queries 200,5000 --inputs inputs.npy --steps 0"
    )
    assert [row["outcome"] for row in found["rows"]] == ["recovered", "not recovered", "recovered"]
    assert f"{found['rows'][0]['queries']:,}" in (tmp_path / "a.html").read_text(encoding="utf-8")
    assert found["verdict"] == "leaks"
    assert "pairs such as" in run("audit hidden.safetensors --combined float16", 2).stderr
    assert "twice" in run("audit hidden.safetensors --combined noise=1,noise=2", 2).stderr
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
