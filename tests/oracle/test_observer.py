"""`observer=` and `RecoveryError.queries`."""

import pickle
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from commands import run_json
from mpmath import mpf
from oracles import HIDDEN, PROBLEMS, Counted, oracle, weights

import headwise
from headwise import Attention, BudgetExceeded, Fit, RecoveryError, distance, recover, verify

CALLS = PROBLEMS | {
    "vectors": (recover, oracle(weights(3, 2, 0, outputs=2)), {}),
    "verify": (lambda target, _, **options: verify(HIDDEN, target, **options), HIDDEN, {}),
}


class Log(list):
    def __call__(self, *batch):
        self.append(batch)

    def by_stage(self):
        return Counter(stage for stage, X, _ in self for _ in X)

    def rows(self):
        return [(x.tobytes(), y) for _, X, answers in self for x, y in zip(X, answers, strict=True)]


@pytest.mark.parametrize("name", CALLS)
def test_the_observer_sees_what_an_oracle_that_spoils_its_input_saw(name):
    (learn, target, options), log, asked = CALLS[name], Log(), []

    def spoiling(X):
        asked.append((X.copy(), answers := np.asarray(target(X))))
        X[:] = np.nan
        return answers

    result = learn(spoiling, 3, rng=0, observer=log, **options)
    assert log.by_stage() == Counter(result.queries_by_stage)
    for (_, X, answers), (sent, given) in zip(log, asked, strict=True):
        assert np.array_equal(X, sent)
        assert np.array_equal(answers, given)
    assert isinstance(log[0][2].flat[0], mpf if name == "interpolation" else np.float64)


def test_blocks_and_enclosures_are_observed_and_their_failures_counted():
    enclose = partial(headwise.enclose, heads=1, answer_error=1e-50)  # a head too few
    for learn in (headwise.recover_from_block, enclose):
        target, log = Counted(HIDDEN.oracle(60)), Log()
        with pytest.raises(RecoveryError) as caught:
            learn(target, 3, rng=0, observer=log)
        assert caught.value.queries == log.by_stage().total() == target.queries > 0


def test_an_observer_that_writes_to_its_arguments_changes_nothing():
    def vandal(stage, X, answers):
        X[:] = answers[:] = np.nan

    plain, watched = (recover(HIDDEN, rng=0, observer=x) for x in (None, vandal))
    assert (distance(plain.model, watched.model), plain.queries) == (0, watched.queries)


@pytest.mark.parametrize("target", [HIDDEN, HIDDEN.oracle(60)], ids=["floats", "long numbers"])
def test_with_an_executor_it_is_called_here_and_sees_every_answer(target):
    log, threads = Log(), set()

    def observer(*batch):
        threads.add(threading.get_ident())
        log(*batch)

    with ThreadPoolExecutor(3) as pool:
        result = recover(target, rng=0, batch_size=16, executor=pool, observer=observer)
    assert threads == {threading.get_ident()}
    assert log.by_stage() == Counter(result.queries_by_stage)
    assert all(np.allclose(answers.astype(float), HIDDEN(X)) for _, X, answers in log)


@pytest.mark.parametrize("workers", [0, 2])
def test_batches_that_the_oracle_refuses_are_shown_with_nan(workers):
    def short(X):
        assert X.shape[1] <= 40
        return HIDDEN(X)

    with ThreadPoolExecutor(2) as pool:
        result = recover(
            short, 3, rng=0, observer=(log := Log()), executor=pool if workers else None
        )
    assert result.checked_length == 40
    assert log.by_stage().total() == result.queries
    assert all(answers.shape == (len(X),) for _, X, answers in log)
    assert all(np.isnan(answers).all() == (X.shape[1] > 40) for _, X, answers in log)


def test_an_observer_may_stop_a_run_and_the_resumed_one_shows_the_stored_answers(tmp_path):
    def impatient(stage, X, answers):
        if stage == "learn":
            raise TimeoutError

    options = {"dim": 3, "rng": 0, "checkpoint": tmp_path / "run"}
    before, after, whole, resumed = Counted(HIDDEN), Counted(HIDDEN), Log(), Log()
    with pytest.raises(TimeoutError):
        recover(before, observer=impatient, **options)
    result = recover(after, observer=resumed, **options)
    recover(HIDDEN, rng=0, observer=whole)
    assert sorted(resumed.rows()) == sorted(whole.rows())
    assert after.queries <= result.queries - before.queries + 32  # which confirm the checkpoint


def test_an_observers_error_on_a_long_sequence_is_not_taken_for_the_oracles():
    def fussy(stage, X, answers):
        if X.shape[1] > 20:
            raise TimeoutError

    with pytest.raises(TimeoutError):
        recover(HIDDEN, rng=0, observer=fussy)


def test_an_observer_that_cannot_be_called_is_refused_before_any_query():
    with pytest.raises(TypeError, match="observer must be None or a callable"):
        recover(target := Counted(HIDDEN), 3, observer=[])
    assert not target.queries


class Wrong:
    def learn(self, problem):
        problem.attempts = 2
        return Attention.random(problem.dim, 1, rng=0)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (HIDDEN, {"max_queries": 300}),
        (HIDDEN, {"method": Wrong()}),
        (HIDDEN, {"method": Fit(), "heads": 10_000}),
        (HIDDEN.oracle(60), {"heads": 3}),
        (lambda X: np.tanh(HIDDEN(X)), {}),
    ],
)
def test_an_error_counts_the_whole_run_and_keeps_that_when_pickled(target, options):
    with pytest.raises(RecoveryError) as caught:
        recover(counted := Counted(target), 3, rng=0, **options)
    copy = pickle.loads(pickle.dumps(error := caught.value))
    assert copy.queries == error.queries == counted.queries
    assert (type(copy), str(copy), str(copy.partial)) == (
        type(error),
        str(error),
        str(error.partial),
    )


def test_the_command_gives_the_count_of_a_failed_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    HIDDEN.save("layer")
    with pytest.raises(BudgetExceeded) as caught:
        recover(HIDDEN, rng=0, max_queries=300)
    data = run_json("recover layer --seed 0 --max-queries 300", 1)
    assert data["queries"] == caught.value.queries > 0
