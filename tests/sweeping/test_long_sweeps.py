"""Time limits, and resuming."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest

from headwise import Attention, FormatError, Interpolation, Isolation, sweep

ARGUMENTS = {"sizes": "2x1", "precisions": "float32,float64", "trials": 2}
METHODS = {"=ours": "isolation", "faulty": lambda problem: int('\x1b,"')}


def timeless(found):
    return [replace(row, seconds=0) for row in found.rows]


def test_a_run_that_hangs_or_dies_is_a_row_and_the_rest_are_unchanged():
    def hang(problem):
        print(problem.ask(np.ones((7, 2, 2))))
        sum(range(10**18))  # it holds the interpreter, so no signal or thread could stop it

    methods = {"hang": hang, "die": lambda _: os._exit(3), "ours": Isolation()}
    late, dead, good = timeless(found := sweep(methods, sizes="2x1", trials=1, max_seconds=2))
    assert late.failure == "TimeoutError: The run was stopped at max_seconds=2."
    assert (late.success, late.learning_queries) == (False, 7)
    assert found.rows[0].seconds >= 2
    assert dead.failure == "ChildProcessError: The run's process ended with status 3."
    (free,) = timeless(sweep({"ours": Isolation()}, sizes="2x1", trials=1))
    assert replace(good, key="") == replace(free, key="")
    assert good.success


def test_the_limit_holds_on_an_executor(client):
    methods = {"hang": lambda _: time.sleep(1000), "ours": "isolation"}
    with ThreadPoolExecutor(2) as pool:
        for executor in pool, client:
            rows = sweep(methods, sizes="2x1", trials=1, max_seconds=1, executor=executor).rows
            assert [(x.success, x.failure[:7]) for x in rows] == [(False, "Timeout"), (True, "")]


@pytest.fixture
def path(tmp_path):
    """The file of a sweep that was stopped after three of its eight runs."""

    def stop(row):
        if row.trial:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sweep(METHODS, path=tmp_path / "runs.csv", resume=True, progress=stop, **ARGUMENTS)
    return tmp_path / "runs.csv"


@pytest.mark.parametrize(
    "saved", [str, lambda x: "\ufeff" + x.replace("\n", "\r\n").replace("True", "TRUE")]
)
def test_a_resumed_sweep_equals_an_unbroken_one(path, saved):
    path.write_bytes(saved(path.read_text()).encode())
    found = sweep(METHODS, path=path, resume=True, progress=(made := []).append, **ARGUMENTS)
    assert len(made) == 5
    assert timeless(found) == timeless(sweep(METHODS, **ARGUMENTS))
    assert sweep(METHODS, path=path, resume=True, progress=made.append, **ARGUMENTS) == found
    assert len(made) == 5


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"rng": 1}, "seed=0"),
        ({"sizes": "3x1"}, "dim=2"),
        ({"trials": 1}, "trial=1"),
        ({"max_queries": 9}, "max_queries=None"),
        ({"methods": METHODS | {"=ours": "fit"}}, "learner's setting"),
        *(({x: 1}, x) for x in ("max_error", "tol", "max_norm", "max_seconds")),
        ({"tell_heads": False}, "tell_heads"),
    ],
)
def test_a_file_from_other_arguments_is_refused_untouched(path, other, message):
    before = path.read_bytes()
    with pytest.raises(ValueError, match=f"from other arguments.*{message}"):
        sweep(path=path, resume=True, **{"methods": METHODS} | ARGUMENTS | other)
    assert path.read_bytes() == before


def test_other_settings_and_other_weights_are_other_arguments(tmp_path):
    def run(t, seed):
        layer = Attention.random(2, 1, rng=seed)
        return sweep(Interpolation(t=t), layers=layer, trials=1, path=tmp_path / "a", resume=True)

    assert run(1, 0) == run(1, 0)
    for other in (2, 0), (1, 1):
        with pytest.raises(ValueError, match="from other arguments"):
            run(*other)


@pytest.mark.parametrize("settings", [((1,), (0,)), (np.sin, len), (Interpolation(t=1), None)])
def test_a_learner_is_known_by_fields_that_are_no_numbers(tmp_path, settings):
    @dataclass(frozen=True)
    class Mine:
        setting: object

        def learn(self, problem):
            return Attention.random(2, 1, rng=0)

    def run(setting):
        return sweep(Mine(setting), sizes="2x1", trials=1, path=tmp_path / "a", resume=True)

    assert run(settings[0]) == run(settings[0])
    with pytest.raises(ValueError, match="from other arguments"):
        run(settings[1])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda x: x.replace(b",", b";"), "lacks the column 'method'"),
        (lambda x: x[:-30], "does not have"),
        (lambda x: x.decode().encode("utf-16"), "UTF-8"),
        (lambda x: x.replace(b"True", b"WAHR"), "neither True nor False"),
    ],
)
def test_a_damaged_file_is_refused_untouched(path, damage, message):
    path.write_bytes(before := damage(path.read_bytes()))
    with pytest.raises(FormatError, match=message):
        sweep(METHODS, path=path, resume=True, **ARGUMENTS)
    assert path.read_bytes() == before


def test_a_stored_file_of_version_1_resumes(tmp_path):
    (path := tmp_path / "runs.csv").write_bytes(
        (Path(__file__).parent / "sweep_v1.csv").read_bytes()
    )
    found = sweep("isolation", path=path, resume=True, progress=(made := []).append, **ARGUMENTS)
    assert [row.trial for row in made] == [1, 1]
    assert all(row.success for row in found.rows)
