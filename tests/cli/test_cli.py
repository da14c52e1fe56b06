import json
import subprocess
import sys
from pathlib import Path

import pytest
from commands import run, run_json
from oracles import MINILM, weights

from headwise import Attention, equivalent, load


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Attention(**weights(4, 2, 0, outputs=3, extras=True)).save("hidden.safetensors")
    Path("mine.py").write_text(
        "import headwise\n"
        "print('loading')\n"
        "model = headwise.load('hidden.safetensors')\n"
        "def oracle(X): return model(X)\n"
        "def short(X): return model(X).astype('float32')\n"
        "def square(X): return model(X) ** 2\n"
        "def broken(X): return 1 / 0\n"
    )


def test_demo_needs_no_optional_library():
    code = (
        "import sys; sys.modules.update(torch=None, transformers=None);"
        "from headwise.cli import main; main()"
    )
    done = subprocess.run([sys.executable, "-c", code, "demo"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.endswith("The models agree.\n")


def test_json_has_the_recovery_fields():
    data = run_json("demo --seed 1")
    assert data["queries"] == sum(data["queries_by_stage"].values())
    assert (data["verified"], data["equivalent"], data["method"]) == (True, True, "Isolation")
    assert len(data["uncertainty"]) == data["model"]["heads"] == 4
    assert {"tokens", "largest_norm", "error", "noise"} <= data.keys()


@pytest.mark.parametrize("target", ["hidden.safetensors", "mine.py:oracle --dim 4"])
def test_recover_then_compare(target):
    assert run_json(f"recover {target} -o '[b]out.safetensors' --seed 0")["verified"]
    assert equivalent(load("[b]out.safetensors"), load("hidden.safetensors"))
    assert run_json("compare '[b]out.safetensors' hidden.safetensors")["equivalent"]
    assert not run_json("compare '[b]out.safetensors' hidden.safetensors --tol 0", 1)["equivalent"]


def test_compare_allows_twins_that_the_recovery_merged():
    parts = weights(6, 2, 0)
    parts["W"][1] = parts["W"][0] + 1e-9 * parts["W"][1]
    Attention(**parts).save("hidden.safetensors")
    assert run_json("recover mine.py:short --dim 6 --seed 0 -o out")["model"]["heads"] == 1
    run("compare out hidden.safetensors")


def test_the_readout_is_saved_and_used():
    for seed in (0, 1):
        run(f"recover hidden.safetensors --scalar --seed {seed} -o {seed}.safetensors")
    assert load("0.safetensors").v.shape == (2, 4)
    run("compare 0.safetensors hidden.safetensors")
    run("compare hidden.safetensors 1.safetensors")
    assert "different read-outs" in run("compare 0.safetensors 1.safetensors", 2).stderr


@pytest.mark.parametrize("name", ["W", "v", "query_bias", "skip", "offset"])
def test_compare_sees_each_parameter(name):
    parts = weights(4, 2, 0, outputs=3, extras=True)
    Attention(**parts | {name: parts[name] + 1e-6}).save("other.safetensors")
    assert "differ" in run("compare other.safetensors hidden.safetensors", 1).stdout
    run("compare other.safetensors hidden.safetensors --tol 1e-4")


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("recover mine.py:square --dim 4", 1, "not an attention layer"),
        ("recover hidden.safetensors --max-queries 50", 1, "max_queries=50"),
        ("recover hidden.safetensors --heads 4", 1, "heads=4"),
        ("recover mine.py:broken --dim 4", 2, "in broken"),
        ("recover mine.py:oracle", 2, "dim is needed"),
        ("recover mine.py:nothing --dim 4", 2, "no callable named 'nothing'"),
        ("recover mine.py", 2, "mine.py:oracle"),
        ("recover absent.safetensors", 2, "No such file"),
        ("recover hidden.safetensors --layer 1", 2, "--layer"),
        ("recover hidden.safetensors --dtype float32", 2, "--dtype"),
        ("recover mine.py:broken --dim 4 -o absent/out", 2, "cannot write"),
        ("recover hidden.safetensors -o hidden.safetensors", 2, "is an input"),
        ("compare mine.py hidden.safetensors", 2, "mine.py:oracle"),
    ],
)
def test_failures(command, status, message):
    result = run(f"{command} --json", status)
    assert message in result.stderr
    assert json.loads(result.stdout)["message"] in result.stderr


def test_reproduce():
    data = run_json("reproduce")
    assert all(row["successes"] == row["runs"] for row in data["exact"])
    assert all(row["isolation"]["successes"] == 5 for row in data["binary64"])
    assert [row["standard"]["successes"] for row in data["binary64"]][2:] == [0, 0]


def test_a_real_layer_end_to_end():
    data = run_json(f"recover {MINILM} --layer 0 --scalar --dtype float64 --seed 0 -o layer")
    assert data["queries"] <= 420_000
    matched = run_json(f"compare layer {MINILM}")["matched"]
    assert len(matched) == 12
    assert max(match[name] for match in matched for name in ("W", "v", "query_bias")) <= 1e-9
    run(f"compare layer {MINILM} --layer 1", 1)
