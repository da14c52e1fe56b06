import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
from harness import plain_attention, random_weights
from oracles import DATA, HIDDEN, PROBLEMS, Counted, assert_promises, oracle

import headwise
from headwise import (
    Attention,
    BudgetExceeded,
    CheckpointError,
    HeadwiseError,
    Isolation,
    OracleError,
    RecoveryError,
    distance,
    recover,
    recover_from_labels,
    recover_transformer,
)

FEW = 32  # queries that confirm the oracle
NO_EXTRAS = {"query_bias": np.zeros((4, 8)), "skip": np.zeros((8, 8)), "offset": np.zeros(8)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


def stopping(target, after, error):
    counted = Counted(target)

    def answer(X):
        if counted.queries >= after:
            raise error
        return counted(X)

    return answer, counted


def half_run(path, target=HIDDEN, queries=400):
    with pytest.raises(BudgetExceeded):
        recover(target, 3, checkpoint=path, max_queries=queries, rng=0)


@pytest.mark.parametrize("share", [0.05, 0.6, 0.97])
@pytest.mark.parametrize("name", PROBLEMS)
def test_a_resumed_run_gives_the_uninterrupted_result(name, share, path):
    learn, target, options = PROBLEMS[name]
    whole = learn(target, 3, rng=0, batch_size=20, **options)
    broken, before = stopping(target, share * whole.queries, KeyboardInterrupt())
    with pytest.raises(KeyboardInterrupt):
        learn(broken, 3, rng=0, batch_size=20, checkpoint=path, **options)
    after = Counted(target)
    resumed = learn(after, 3, batch_size=20, checkpoint=path, **options)  # the seed is stored
    assert distance(resumed.model, whole.model) == 0
    assert (resumed.queries_by_stage, resumed.tokens) == (whole.queries_by_stage, whole.tokens)
    checks = whole.queries_by_stage["check"]  # they are never replayed
    assert checks <= after.queries
    kept = min(before.queries, whole.queries - checks)
    assert whole.queries <= before.queries + after.queries
    assert after.queries <= whole.queries - kept + FEW + checks * (name == "transformer")


def test_the_budget_and_batch_size_may_change_with_no_seed(path):
    counted = Counted(HIDDEN)
    with pytest.raises(OracleError, match="ZeroDivisionError"):
        recover(stopping(counted, 200, ZeroDivisionError())[0], 3, checkpoint=path, batch_size=7)
    with pytest.raises(BudgetExceeded):
        recover(counted, 3, checkpoint=path, max_queries=450)
    result = recover(counted, 3, checkpoint=path, batch_size=3)
    assert distance(result.model, HIDDEN) < 1e-12
    assert counted.queries <= result.queries + 2 * FEW


def test_a_noisy_oracle_replays_its_own_noise(path):
    rng = np.random.default_rng(0)
    noisy = Counted(lambda X: HIDDEN(X) + rng.normal(0, 1e-4, len(X)))
    first, again = (recover(noisy, 3, checkpoint=path) for _ in range(2))
    assert (distance(first.model, again.model), first.noise) == (0, again.noise)
    assert noisy.queries <= first.queries + FEW + again.queries - again.queries_by_stage["learn"]


@pytest.mark.parametrize("start", [2, 15, 40])
def test_a_passing_nan_is_not_replayed(start, path):
    calls = itertools.count()
    with pytest.raises(HeadwiseError, match="NaN"):
        recover(lambda X: HIDDEN(X) * (np.nan if next(calls) >= start else 1), 3, checkpoint=path)
    assert distance(recover(HIDDEN, checkpoint=path).model, HIDDEN) < 1e-12


@pytest.mark.parametrize("noise", [1e-5, 1e-9])
def test_a_noisy_oracle_with_faint_heads_resumes(noise, path):
    faint, rng = Attention(1e-3 * HIDDEN.W, HIDDEN.v), np.random.default_rng(0)
    half_run(path, noisy := lambda X: faint(X) + rng.normal(0, noise, len(X)))
    assert recover(noisy, 3, checkpoint=path).model.heads == 2


def test_answers_from_an_unfinished_probe_are_not_mixed_with_a_near_oracles(path):
    half_run(path, queries=40)
    near = Attention(HIDDEN.W * 1.001, HIDDEN.v)
    assert distance(recover(near, checkpoint=path).model, near) < 1e-12


def child(path, body):
    code = (
        "import os, resource, signal, sys, headwise\n"
        "hidden, calls = headwise.Attention.random(3, 2, rng=0), []\n"
        f"def oracle(X):\n    calls.append(1)\n    {body}\n    return hidden(X)\n"
        "headwise.recover(oracle, 3, checkpoint=sys.argv[1], rng=0)"
    )
    return subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)


@pytest.mark.skipif(os.name != "posix", reason="signals and limits")
@pytest.mark.parametrize("fault", ["kill", "full disk"])
def test_a_kill_and_a_full_disk(fault, path):
    kill = "len(calls) == 40 and os.kill(os.getpid(), signal.SIGKILL)"
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))"
    stopped = child(path, kill if fault == "kill" else limit)
    if fault == "kill":
        assert stopped.returncode == -signal.SIGKILL
    else:
        assert "disk may be full" in stopped.stderr
    counted, whole = Counted(HIDDEN), recover(HIDDEN, rng=0)
    assert distance(recover(counted, 3, checkpoint=path).model, whole.model) == 0
    assert counted.queries < whole.queries - 50


def test_another_process_is_refused(path):
    refusals = []

    def answer(X):
        refusals or refusals.append(child(path, "pass").stderr)
        return HIDDEN(X)

    recover(answer, 3, checkpoint=path)
    assert "in use" in refusals[0]


def assert_refused(path, cause, target=HIDDEN, dim=3, learn=recover):
    before = path.read_bytes()
    with pytest.raises(CheckpointError, match=cause):
        learn(target, dim, checkpoint=path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_another_oracle_or_problem_is_refused(path):
    half_run(path)
    assert_refused(path, "another oracle", Attention(HIDDEN.W * (1 + 1e-10), HIDDEN.v))
    assert_refused(path, "another oracle", lambda X: X[:, -1])
    assert_refused(path, "another problem", Attention.random(4, 2), 4)
    assert_refused(path, "another problem", learn=recover_transformer)


@pytest.mark.parametrize(
    ("size", "change", "rounding"),
    [(1e3, (2, 1), np.float64), (1e-7, (2, 1), np.float32), (1, (1, 1.1), lambda y: y.round(2))],
)
def test_changes_that_ordinary_inputs_barely_show(size, change, rounding, path):
    before = Attention(size * HIDDEN.W, HIDDEN.v)
    after = Attention(change[0] * before.W, change[1] * before.v)
    recover(lambda X: rounding(before(X)), 3, checkpoint=path, rng=0, batch_size=5)
    assert_refused(path, "another oracle", lambda X: rounding(after(X)))


def test_oracles_that_differ_in_the_fortieth_digit(path):
    half_run(path, HIDDEN.oracle(60), 300)
    assert_refused(path, "another oracle", HIDDEN.oracle(40))


@pytest.mark.parametrize("seed", range(3))
def test_a_weak_head_that_has_changed_is_learned_anew_or_refused(seed, path):
    W, v = (rng := np.random.default_rng(seed)).normal(0, 0.35, (2, 4, 8, 8))
    W[1] *= 1e-7
    change = np.zeros_like(W)
    change[1] = rng.normal(0, 0.35e-7, (8, 8))

    def run(W, **options):
        target = oracle({"W": W, "v": v} | NO_EXTRAS)
        return recover(lambda X: target(X).float(), 8, checkpoint=path, **options)

    run(W, rng=0)
    # This change is as large as the head, but below the rounding of ordinary answers.
    assert_promises(run(W + change), Attention(W + change, v))
    with pytest.raises(CheckpointError, match="another oracle"):
        run(W + 100 * change)


@pytest.mark.parametrize("change", [0, 1e-8, 1e-7])
def test_a_limited_fit_does_not_vouch_for_a_change_near_the_rounding(change, path):
    changed = Attention(HIDDEN.W * (1 + change), HIDDEN.v)
    recover(lambda X: HIDDEN(X).astype("f4"), 3, max_norm=4, rng=0, checkpoint=path)
    again = recover(lambda X: changed(X).astype("f4"), 3, max_norm=4, checkpoint=path)
    assert_promises(again, changed)
    far = Attention(HIDDEN.W * (1 + 1e-5), HIDDEN.v)
    with pytest.raises(CheckpointError, match="another oracle"):
        recover(lambda X: far(X).astype("f4"), 3, max_norm=4, checkpoint=path)


@pytest.mark.parametrize("change", [0, 0.02])
def test_a_stored_fit_does_not_vouch_for_a_change_within_the_noise(change, path):
    W, v = random_weights(3, 2, rng := np.random.default_rng(0))

    def noisy(v):
        return lambda X: plain_attention(W, v, float)(X) + rng.normal(0, 1e-2, len(X))

    first = recover(noisy(v), 3, rng=0, checkpoint=path)
    again = recover(counted := Counted(noisy(v * (1 + change))), 3, checkpoint=path)
    assert_promises(again, Attention(W, v * (1 + change)))
    assert again.uncertainty.min() > change / 2
    assert counted.queries > first.queries_by_stage["learn"] / 8


def test_a_failure_on_stored_answers_names_the_file(path):
    recover(HIDDEN, checkpoint=path, rng=0)
    with pytest.raises(RecoveryError, match=r"(?s)max_length=16 .*run\.checkpoint"):
        recover(lambda X: HIDDEN(X[:, -16:]), 3, checkpoint=path)


@pytest.mark.parametrize(
    ("coarse", "fine"),
    [
        (lambda X: HIDDEN(X).astype("f4"), HIDDEN),
        (lambda X: HIDDEN(X).round(6), lambda X: HIDDEN(X).round(8)),
        (HIDDEN.oracle(40), HIDDEN.oracle(60)),
    ],
    ids=["float32", "decimals", "long"],
)
def test_an_oracle_that_has_gained_digits_is_told_of_the_file(coarse, fine, path):
    with pytest.raises(RecoveryError, match="tol"):
        recover(coarse, 3, checkpoint=path, rng=0, tol=1e-50, method=Isolation())
    assert_refused(path, "coarser answers", fine)


def test_the_file_is_flushed_as_time_passes(path, monkeypatch):
    """A flush moves the log into the main file, so a copy of that alone then has the answers."""
    monkeypatch.setattr("headwise.oracle.checkpoint.FLUSH", 0)
    copy, counted = path.with_name("copy"), Counted(HIDDEN)

    def answer(X):
        if counted.queries > 100:
            shutil.copy(path, copy)
            raise KeyboardInterrupt
        return counted(X)

    with pytest.raises(KeyboardInterrupt):
        recover(answer, 3, checkpoint=path, rng=0)
    with closing(sqlite3.connect(copy)) as db:
        assert db.execute("SELECT sum(length(keys)) / 16 FROM batches").fetchone()[0] > 100


def test_label_oracles_that_mostly_agree(path):
    recover_from_labels(PROBLEMS["labels"][1], 3, checkpoint=path, rng=0)
    near = Attention(HIDDEN.W * 1.01, HIDDEN.v)
    assert_refused(path, "another oracle", lambda X: near(X) > 0, learn=recover_from_labels)


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("UPDATE batches SET answers = zeroblob(length(answers)) WHERE id = 5", "damaged"),
        ("DELETE FROM batches WHERE id = 5", "damaged"),
        ("UPDATE facts SET value = '1' WHERE name = 'seed'", "damaged"),
        ("DROP TABLE batches", "damaged"),
        ("PRAGMA user_version = 2", "Upgrade"),
        ("PRAGMA application_id = 0", "not a headwise checkpoint"),
    ],
)
def test_an_altered_file_is_refused(statement, cause, path):
    half_run(path)
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute(statement)
    assert_refused(path, cause)


@pytest.mark.parametrize("keep", [1, 50, 5000, -3000, -1])
def test_a_truncated_file_is_refused(keep, path):
    half_run(path)
    path.write_bytes(path.read_bytes()[:keep])
    assert_refused(path, "damaged|not a headwise")


def test_bad_arguments_make_no_file(path):
    with pytest.raises(ValueError, match="heads"):
        recover(HIDDEN, checkpoint=path, heads=-1)
    with pytest.raises(ValueError, match="137 GB"):
        recover(abs, 16384, heads=64, rank=16384, checkpoint=path)
    with pytest.raises(CheckpointError, match="folder missing"):
        recover(HIDDEN, checkpoint=path / "inner")
    assert not path.exists()


@pytest.mark.parametrize(("name", "target"), [("float", HIDDEN), ("long", HIDDEN.oracle(40))])
def test_version_1_opens_and_its_answers_are_found(name, target, path):
    shutil.copy(DATA / f"checkpoint-v1-{name}.sqlite", path)
    counted = Counted(target)
    result = headwise.recover(counted, 3, checkpoint=path)
    assert distance(result.model, HIDDEN) < 1e-12
    assert counted.queries < result.queries
