"""Audits of deployed layers, narrower types, defences together, and what is recommended."""

import copy

import numpy as np
import pytest
import torch
from commands import quiet, run_json
from hosts import saved
from oracles import Counted, deployed, encoder_layer, multihead, oracle, weights

from headwise import Attention, from_torch
from headwise.arrays import rounded_to
from headwise.auditing.choices import chosen_settings
from headwise.auditing.cost import estimate
from headwise.auditing.settings import Setting

D = 32


@pytest.mark.parametrize("block", [True, None])
def test_a_block_leaks_through_its_norm_and_a_limit_that_bars_the_exact_method_is_no_defence(block):
    counted = Counted(from_torch(encoder_layer()))
    found = quiet(counted, D, block=block, max_norm=[6, 24])
    assert (found.verdict, found.block, found.heads) == ("leaks", True, 2)
    assert found.queries == counted.queries
    assert [row.outcome for row in found.rows] == ["recovered", *["not attempted"] * 2]
    assert found.recommended == ()
    notes = " ".join(found.notes())
    assert "LayerNorm before the attention is no defence" in notes


def test_a_limit_on_a_block_is_named_though_no_model_passes():
    found = quiet(from_torch(encoder_layer()), D, block=True, max_norm=[20], limit=800)
    assert (found.verdict, found.recommended) == ("no conclusion", ())
    assert (found.rows[1].outcome, found.rows[1].finding) == ("not attempted", "no conclusion")
    assert "huge tokens" in found.rows[1].detail


def test_what_a_norm_after_needs_is_named():
    X = np.random.default_rng(0).standard_normal((9, 4, 8))
    sweep = {"noise": [1e-3], "max_norm": [16], "combined": True, "inputs": X}
    found = quiet(deployed(norm=("layer", "after"), rotary=False), 8, **sweep)
    assert [row.finding for row in found.rows] == ["leaks", *["no conclusion"] * 3]
    assert "as precise as float32's" in found.rows[1].detail
    assert "huge tokens" in found.rows[3].detail


def test_a_block_that_is_said_to_be_none_gives_no_comfort():
    found = quiet(from_torch(encoder_layer()), D, block=False, decimals=[])
    assert found.verdict == "no conclusion"
    assert "--block" in found.summary()[0]


@pytest.mark.parametrize("where", ["before", "after"])
def test_sublayers_and_rotary_layers(where):
    rotary = where == "before"
    found = quiet(deployed(norm=("rms", where), rotary=rotary), 8, decimals=[8])
    assert [(row.finding, row.heads) for row in found.rows] == [("leaks", 2)] * 2
    assert (found.block, found.rotary) == (False, rotary)
    assert f"RMSNorm {where}" in found.notes()[0]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_rounding_is_the_types_own(dtype):
    x = np.random.default_rng(0).standard_normal(300) * np.logspace(-9, 9, 300)
    x = x.astype(np.float32).astype(float)  # torch goes through float32, and would round twice
    with np.errstate(over="ignore"):
        assert np.array_equal(
            rounded_to(x, dtype), torch.tensor(x).to(getattr(torch, dtype)).double()
        )


def test_a_module_really_computes_in_the_narrower_type():
    module = multihead(8, 2, batch_first=True).eval()
    X = np.random.default_rng(0).standard_normal((200, 5, 8))
    target = from_torch(module)
    normal = target(X)
    found = quiet(target, 8, sees="last", dtypes=[torch.float16], inputs=X)
    x = torch.tensor(X).half()
    with torch.no_grad():
        half = copy.deepcopy(module).half()(x[:, -1:], x, x)[0][:, 0].double().numpy()
    row = found.rows[1]
    assert (row.setting, row.finding, found.imitated) == ("Computing in float16", "leaks", False)
    change = np.linalg.norm(half - normal) / np.linalg.norm(normal)
    assert row.output_change == pytest.approx(change, rel=0.1)
    assert np.array_equal(target(X), normal)


def test_defences_together_on_a_function_whose_type_is_imitated():
    target, seen = oracle(weights(3, 1, 0)), []
    X = np.random.default_rng(0).standard_normal((50, 4, 3))
    together = {"dtype": "float16", "decimals": 3, "max_norm": 2}
    found = quiet(lambda X: seen.append(X.copy()) or target(X), 3, combined=[together], inputs=X)
    _, row = found.rows
    assert (row.kind, row.defences, row.finding) == ("combined", together, "leaks")
    assert row.setting.startswith("Inputs and outputs rounded to float16 + ")
    assert "only its inputs and outputs" in found.notes()[-1]
    assert row.largest_norm <= 2
    assert np.array_equal(seen[-2], seen[-2].astype(np.float16))
    short = X * np.minimum(1, 2 / np.linalg.norm(X, axis=2, keepdims=True))
    served = target(short.astype(np.float16)).half().double().numpy().round(3)
    normal = target(X).numpy()
    change = np.linalg.norm(served - normal) / np.linalg.norm(normal)
    assert row.output_change == pytest.approx(change, rel=1e-3)


def test_an_imitated_type_never_sends_the_function_infinity():
    _, row = quiet(Attention.random(3, 1, rng=0), 3, dtypes=["float16"]).rows
    assert (row.outcome, row.finding) == ("recovered", "leaks")


def test_the_estimate_has_no_empty_range():
    said = estimate({Setting(max_norm=5): 1}, limit=20_000, queries=1000, seconds=1e-5)
    assert said == "Expect about 1,000 more queries from the exact methods, and 1 second."
    assert estimate({}, limit=20_000, queries=1000, seconds=1).startswith("Expect few more")


def test_the_estimate_allows_for_budgets_and_slow_types():
    slowdowns = {Setting(max_queries=500): 1, Setting("float16"): 20}
    said = estimate(slowdowns, limit=20_000, queries=1000, seconds=10)
    assert said.startswith("Expect about 3,500 to 20,000 more queries")
    assert said.endswith("and 10 minutes to 67 minutes.")


def test_a_type_that_the_layer_refuses_costs_only_its_row():
    target = Counted(oracle(weights(3, 1, 0)))
    target.in_type = lambda dtype: lambda X: {}[dtype]
    _, row = quiet(target, 3, dtypes=["float16"]).rows
    assert (row.outcome, row.output_change) == ("not attempted", None)
    assert "KeyError('float16')" in row.detail


def test_the_default_limits_follow_the_inputs():
    X = np.full((2, 5, 4), 15.0)
    settings = chosen_settings(X, None, noise=None)
    assert [x.value for x in settings if x.kind == "max_norm"] == [120, 30]
    assert {x.kind for x in settings} - {x.kind for x in chosen_settings(X, False)} == {"combined"}
    lists = {"noise": [0.1, 0.01], "decimals": [2, 4], "dtypes": ["bfloat16", "float16"]}
    assert chosen_settings(X, True, **lists)[-1] == Setting("bfloat16", 0.1, 2)


@pytest.mark.parametrize("flag", ["--block", "--part block"])
def test_a_block_on_the_command_line(flag, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved("gpt2", "host", hidden_size=32, num_attention_heads=2)
    sweep = "--combined dtype=bfloat16,max-norm=6"
    found = run_json(f"audit host {flag} --dtype float64 {sweep} --steps 0 --seed 0")
    assert (found["verdict"], found["block"], found["heads"]) == ("leaks", True, 2)
    assert found["recommended"] == []
    assert found["rows"][1]["setting"] == "Computing in bfloat16 + token norms up to 6"


def test_a_read_out_keeps_the_real_type(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import torch\ntorch.manual_seed(0)\nlayer = torch.nn.MultiheadAttention(3, 1)"
    )
    sweep = "--dtypes float16 --max-queries 100 --combined harshest"
    found = run_json(f"audit mine.py:layer --scalar --steps 0 {sweep}")
    assert (found["outputs"], found["imitated"], found["seed"]) == (1, False, 0)
    assert found["rows"][-1]["setting"] == "Computing in float16 + at most 100 queries"
