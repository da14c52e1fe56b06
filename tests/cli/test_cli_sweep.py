import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from commands import read, run, run_json

from headwise import Attention, sweep

SCRIPT = """
import os, pathlib, shutil, time
import headwise

print("loading")

class Mine:
    def learn(self, problem):
        print("learning")
        return headwise.Isolation().learn(problem)

instance = Mine()

def stop(problem):
    raise KeyboardInterrupt

def spoil(problem):
    shutil.rmtree("folder")

def hang(problem):
    os.write(2, b"hanging\\n")
    time.sleep(1000)
"""
SWEEP = "sweep --sizes 2x1 --trials 1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(SCRIPT)


def test_the_json_and_the_csv_hold_the_rows_that_python_gives():
    options = "--sizes 3x2 --precisions float32,float64 --methods isolation,separation --seed 3"
    data = run_json(f"{SWEEP} {options} -o runs.csv --plot runs.PNG")
    ours = sweep("isolation,separation", sizes="2x1,3x2", precisions="f32,f64", trials=1, rng=3)
    for row, record, line in zip(ours.rows, data["rows"], read(Path("runs.csv")), strict=True):
        assert record | {"seconds": row.seconds} == vars(row)
        assert line == {name: "" if x is None else str(x) for name, x in record.items()}
    assert (data["output"], data["plot"]) == ("runs.csv", "runs.PNG")
    assert Path("runs.PNG").read_bytes().startswith(b"\x89PNG")


def test_methods_come_from_a_file_that_is_run_once():
    result = run(f"{SWEEP} --methods mine.py:Mine,mine.py:instance")
    assert result.stderr.count("loading") == 1
    assert [line.split()[3:5] for line in result.stdout.splitlines()[1:3]] == [
        ["mine.py:Mine", "1/1"],
        ["mine.py:instance", "1/1"],
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--methods mine.py", "as in mine.py:MyLearner"),
        ("--methods mine.py:Yours", "named 'Yours'"),
        ("--methods gone.py:Mine", "gone.py"),
        ("--methods Mine", "file.py:name"),
        ("--sizes 3", "such as 8x4"),
        ("-o gone/runs.csv", "cannot write"),
        ("-o mine.py", "is an input"),
        ("--plot gone/runs.png", "cannot write"),
        ("--plot runs", "must end in one of .png"),
        ("-o runs.png --plot ./runs.png", "both name"),
    ],
)
def test_bad_usage_is_refused_before_the_first_run(options, message):
    result = run(f"{SWEEP} --methods mine.py:Mine {options}", 2)
    assert message in result.stderr
    assert "learning" not in result.stderr


def test_ctrl_c_keeps_the_finished_rows():
    data = run_json(f"{SWEEP} --methods fit,mine.py:stop -o runs.csv --plot runs.svg", 130)
    assert data["failure"] == "KeyboardInterrupt"
    assert [row["method"] for row in data["rows"] + read(Path("runs.csv"))] == ["fit", "fit"]
    assert Path("runs.svg").exists()


@pytest.mark.parametrize(
    "files", ["-o runs.csv --plot folder/runs.png", "-o folder/runs.csv"], ids=["plot", "csv"]
)
def test_a_file_that_can_no_longer_be_written_costs_no_rows(files):
    Path("folder").mkdir()
    data = run_json(f"{SWEEP} --methods mine.py:spoil {files}", 2)
    assert "folder" in data["message"]
    assert len(data["rows"]) == 1
    assert Path("runs.csv").exists() == ("--plot" in files)


@pytest.mark.skipif(os.name != "posix", reason="it sends a signal")
def test_ctrl_c_does_not_wait_for_workers():
    arguments = f"-m headwise {SWEEP} --trials 9 --methods mine.py:hang --workers 1".split()
    with subprocess.Popen(
        [sys.executable, *arguments],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        try:
            assert "hanging\n" in process.stderr
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 130
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()


def test_own_layers_budgets_and_a_time_limit_with_resuming():
    Attention.random(2, 1, rng=0).save("layer.safetensors")
    Path("layers.py").write_text(
        "import headwise\ndrawn = lambda rng: headwise.Attention.random(3, 1, rng=rng)"
    )
    command = "sweep --methods mine.py:Mine --layers layer.safetensors,layers.py:drawn --trials 1"
    command += " --max-queries 50,2000 --max-seconds 100 -o runs.csv --resume --plot runs.png"
    rows = run_json(command)["rows"]
    assert [(x["dim"], x["success"]) for x in rows] == [
        (2, False),
        (2, True),
        (3, False),
        (3, True),
    ]
    assert run_json(command)["rows"] == rows
    assert "other arguments" in run(f"{command} --seed 1", 2).stderr


def test_reproduce_takes_sizes_and_trials():
    data = run_json("reproduce --sizes 2x1 --trials 2")
    assert [(x["size"], x["successes"]) for x in data["exact"]] == [([2, 1], 2)]
    assert [(x["paper"], x["direct"]["successes"]) for x in data["binary64"]] == [(None, 2)]
