"""What the command line takes as a target, and how it fails or is stopped."""

import json
import os
import signal
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import onnx
import pytest
from commands import run, run_json
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info
from oracles import weights

from headwise import Attention, OracleError, equivalent, load, recover
from headwise.models.files import write
from headwise.models.layer import Layer

HIDDEN = weights(4, 2, 0, outputs=3, extras=True)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
SCRIPT = """
import os, signal, sys, types
import headwise, torch
torch.manual_seed(0)
model = headwise.load("hidden")
transformer = headwise.Transformer(model.W, [model.v[..., 0]], [1.0])
def oracle(X): return model(X)
def short(X): return model(X).astype("float32")
def square(X): return model(X) ** 2
def bounded(X): return model(X[:, -4:].clip(-3, 3))
def leaves(X): sys.exit(0)
calls = []
def stopped(X):
    calls.append(len(X))
    if sum(calls) > 250 and os.path.exists("stop"):
        signal.raise_signal(signal.SIGINT)
    return model(X)
tree = types.SimpleNamespace(parts=[None, {"values": oracle, 7: oracle}])
attention = torch.nn.MultiheadAttention(4, 2)
net = torch.nn.Sequential(torch.nn.Identity(), torch.nn.ModuleDict({"attention": attention}))
module = model.to_torch().float()
hooked = torch.nn.MultiheadAttention(4, 2)
hooked.register_forward_hook(lambda _, x, y: (2 * y[0], y[1]))
class Leaves(torch.nn.Linear):
    def forward(self, x): sys.exit(0)
leaving = Leaves(4, 4)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Attention(**HIDDEN).save("hidden")
    Path("mine.py").write_text(SCRIPT)


def failure(command, status=2):
    result = run(f"{command} --json", status)
    data = json.loads(result.stdout)
    assert data["message"] in result.stderr
    return f"{data['failure']}: {data['message']}"


@pytest.mark.parametrize("name", ["tree.parts.1.values", "tree.parts.-1.7"])
def test_a_name_follows_attributes_keys_and_indices(name):
    run(f"recover mine.py:{name} --dim 4 --seed 0 -o out")
    assert equivalent(load("out"), load("hidden"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Leaves", "is a class, and an instance is needed"),
        ("torch.nn.Linear", "`layer = Linear(...)`"),
        ("tree.parts.2", "mine.py:tree.parts, of type list, has no part '2'"),
        ("net.1.absent", "mine.py:net.1, of type ModuleDict, has no part 'absent'"),
        ("tree.parts", "of type list, which is not callable"),
        ("tree.parts[1]", "with dots between"),
        ("", "as in mine.py:oracle"),
        ("leaves", "OracleError: On an input of shape"),
        ("leaving", "OracleError: The target called sys.exit(0)"),
    ],
)
def test_a_name_that_gives_no_oracle(name, message):
    assert message in failure(f"recover mine.py:{name} --dim 4")


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("a.safetensors", POINTER, "Git LFS pointer"),
        ("a.safetensors", (2**60).to_bytes(8, "little") + b"{}", "truncated"),
        ("a.onnx", POINTER, "Git LFS pointer"),
        ("a.onnx", b"", "cannot open"),
        ("a.py:f", b"import sys; sys.exit(0)", "called sys.exit(0)"),
        ("a.py:f", b"def f(:", "SyntaxError"),
    ],
)
@pytest.mark.parametrize("command", ["recover", "compare hidden"])
def test_a_target_that_does_not_load(command, file, content, message):
    Path(file.partition(":")[0]).write_bytes(content)
    assert message in failure(f"{command} {file}")


@pytest.mark.parametrize("command", ["recover", "compare huge"])
def test_a_small_file_of_a_huge_dimension(command):
    layer = Layer((), np.zeros((100_000, 1)), np.zeros(1))
    write("huge", replace(load("hidden")._stored(), layer=layer))
    assert "dim=100000 is over the limit" in failure(f"{command} huge")


@pytest.mark.parametrize(
    "notes",
    [
        {"recovery": {}},
        {"recovery": "yes"},
        {"recovery": {"error": 0.0, "uncertainty": [0.0]}},
        {"recovery": {"error": np.inf, "uncertainty": [0.0, 0.0]}},
        {"readout": 3},
        {"readout": [1, None, 2]},
        {"layer": "0"},
    ],
)
def test_damaged_notes(notes):
    write("noted", replace(load("hidden")._stored(), notes=notes))
    assert f"its note on the {next(iter(notes))} is damaged" in failure("compare noted hidden")


@pytest.mark.parametrize("shape", [b"(2, 3, 4", b"(%d, 3, 4)" % 10**15, b"(%d,)" % 10**30])
def test_inputs_with_a_damaged_header(shape):
    header = b"{'descr': '<f8', 'fortran_order': False, 'shape': %s}\n" % shape
    Path("x.npy").write_bytes(b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header)
    assert "x.npy is not an array of numbers" in failure("audit hidden --inputs x.npy")


def test_an_unforeseen_error_is_no_verdict(monkeypatch):
    monkeypatch.setattr("headwise.cli.targets.read_stored", lambda _: {}["part"])
    assert failure("compare hidden hidden").startswith("KeyError")


def test_an_oracle_that_exits_is_an_error_in_python_too():
    def refused(executor):
        with pytest.raises(OracleError, match=r"called sys\.exit\(0\)"):
            recover(lambda X: sys.exit(0), 4, executor=executor)

    refused(None)
    for pool in (ThreadPoolExecutor(1), ProcessPoolExecutor(1, get_context("spawn"))):
        with pool:
            refused(pool)


def test_ctrl_c_says_how_to_resume():
    command = "recover mine.py:stopped --dim 4 --seed 0"
    Path("stop").touch()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    try:
        assert "Add --checkpoint FILE" in failure(command, 130)
        message = failure(f"{command} --checkpoint run.sqlite", 130)
    finally:
        signal.signal(signal.SIGINT, before)
    assert message.startswith("KeyboardInterrupt")
    assert "same command again to resume from the answers in run.sqlite" in message
    Path("stop").unlink()
    run(f"{command} --checkpoint run.sqlite -o out")
    assert equivalent(load("out"), load("hidden"))


def test_compare_reads_the_weights_in_a_script():
    run("recover mine.py:net.1.attention --seed 0 -o out")
    data = run_json("compare out mine.py:net.1.attention")
    assert (data["by"], len(data["matched"])) == ("weights", 2)
    assert run_json("compare mine.py:model hidden")["tolerances"] == [1e-9, 1e-9]


def test_compare_runs_a_script_once():
    Path("once.py").write_text(
        "import headwise\n"
        "model = headwise.Attention.random(3, 1, rng=0)\n"
        "result = headwise.recover(lambda X: model(X).astype('f4'), 3, rng=0)\n"
        "print('ran')"
    )
    assert run("compare once.py:result once.py:model").stderr.count("ran") == 1


@pytest.mark.parametrize(
    ("target", "change"),
    [
        ("mine.py:oracle", 1e-6),
        ("mine.py:short --dim 4", 1e-2),
        ("mine.py:module --dtype float64 --tol 1e-5", 1e-3),
        ("mine.py:bounded --max-norm 3 --max-length 4", 1e-4),
    ],
)
def test_compare_judges_an_opaque_target_by_its_answers(target, change):
    Attention(**HIDDEN | {"W": HIDDEN["W"] * (1 + change)}).save("other")
    data = run_json(f"compare hidden {target} --seed 0")
    assert (data["by"], data["equivalent"]) == ("answers", True)
    data = run_json(f"compare {target} other --seed 0", 1)
    assert not data["equivalent"]
    assert data["tolerance"] < data["error"] < 10 * change


def test_compare_with_answers_uses_the_readout_and_the_saved_error():
    run("recover mine.py:short --dim 4 --scalar --seed 3 -o out")
    data = run_json("compare out mine.py:oracle --seed 0")
    assert 1e-8 < data["tolerance"] < 1e-4
    assert "differ" in run("compare out mine.py:oracle --seed 0 --tol 1e-12", 1).stdout


def test_compare_asks_a_module_whose_weights_do_not_give_its_outputs():
    run("recover mine.py:hooked --seed 0 -o out")
    assert run_json("compare out mine.py:hooked --seed 0")["by"] == "answers"


def test_compare_takes_an_onnx_file():
    nodes = [
        make_node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        make_node("MatMul", ["x", "keys"], ["scores"]),
        make_node("Softmax", ["scores"], ["p"]),
        make_node("MatMul", ["p", "x"], ["y"]),
    ]
    x, y = (make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["b", "n", 4]) for name in "xy")
    graph = make_graph(nodes, "layer", [x], [y])
    onnx.save(make_model(graph, opset_imports=[make_opsetid("", 18)], ir_version=9), "a.onnx")
    for factor, status in ((1, 0), (1.01, 1)):
        Attention([factor * np.eye(4)], [np.eye(4)]).save("out")
        run("compare out a.onnx --seed 0", status)
    Attention.random(3, 1).save("out")
    assert "dimension is 3, and the oracle's is 4" in failure("compare out a.onnx")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("mine.py:oracle mine.py:short", 2, "Run `headwise recover` on one"),
        ("mine.py:transformer mine.py:oracle", 2, "recover --transformer"),
        ("hidden mine.py:square", 1, "not an attention layer"),
        ("hidden mine.py:oracle --dim 5", 2, "dim is 5"),
        ("hidden mine.py:oracle --dtype float32", 2, "--dtype"),
        ("hidden mine.py:oracle --layer 1", 2, "--layer"),
    ],
)
def test_what_compare_refuses(arguments, status, message):
    assert message in failure(f"compare {arguments} --seed 0", status)


@pytest.mark.skipif(sys.platform == "win32", reason="there are no named pipes in folders")
def test_a_pipe_as_the_output_is_refused_before_any_query():
    os.mkfifo("pipe")
    assert "device, pipe or socket" in failure("recover mine.py:leaves --dim 4 -o pipe")
    assert Path("pipe").is_fifo()


def test_the_test_for_a_writable_folder_leaves_nothing():
    failure("recover mine.py:leaves --dim 4 -o out")
    assert sorted(path.name for path in Path().iterdir()) == ["hidden", "mine.py"]
