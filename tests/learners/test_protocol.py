"""A user's own learner, and limits, which every learner gets on the same terms."""

import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from oracles import MINILM, Counted, assert_promises, oracle, transformer_weights, weights
from scipy.special import logit

import headwise
from headwise import (
    Attention,
    BudgetExceeded,
    Fit,
    Interpolation,
    Isolation,
    RecoveryError,
    Setback,
    distance,
    recover,
    verify,
)

PARTS = weights(3, 1, 0)
TRUTH, TARGET = Attention(**PARTS), oracle(PARTS)


class OneHead:
    """One token gives v, and two give a score each. It works within any limit."""

    def learn(self, problem):
        d, size = problem.dim, min(1, (problem.max_norm or 4) / 4)
        basis = size * np.linalg.qr(problem.rng.standard_normal((d, d)))[0]
        v = np.linalg.solve(basis, problem.ask(basis[:, None]))
        u, q = np.repeat(basis, d, axis=0), np.tile(basis, (d, 1))
        scores = logit((problem.ask(np.stack([q + u, q], axis=1)) - q @ v) / (u @ v))
        return Attention([basis.T @ scores.reshape(d, d) @ basis / size**4], [v])


class Calls:
    def __init__(self, function):
        self.function, self.calls = function, 0

    def learn(self, problem):
        self.calls += 1
        return self.function(problem)


@pytest.mark.parametrize("max_norm", [None, 2])
def test_a_learner_is_probed_counted_and_checked(max_norm):
    counted, mine = Counted(TARGET), OneHead()
    result = recover(counted, 3, method=mine, max_norm=max_norm, rng=0)
    assert_promises(result, TRUTH)
    assert distance(result.model, TRUTH) < 1e-12
    assert result.method is mine
    assert (result.queries, result.queries_by_stage["learn"]) == (counted.queries, 12)
    assert counted.largest_norm <= (max_norm or np.inf)


def test_it_gets_a_budget_a_checkpoint_and_workers(tmp_path):
    whole, counted = recover(TARGET, 3, method=OneHead(), rng=0), Counted(TARGET)
    options = {"method": OneHead(), "checkpoint": tmp_path / "run", "rng": 0}
    with pytest.raises(BudgetExceeded, match="learn stage"):
        recover(TARGET, 3, max_queries=whole.queries_by_stage["probe"] + 5, **options)
    with ThreadPoolExecutor(1) as pool:
        resumed = recover(counted, 3, executor=pool, **options)
    assert distance(resumed.model, whole.model) == 0
    assert counted.queries < whole.queries - 100


def test_the_problem_holds_what_was_said_and_measured():
    truth, seen = Attention(**weights(3, 2, 0, outputs=2)), []

    def learn(problem):
        X = np.ones((4, 2, 3))
        np.testing.assert_allclose(problem.ask(X.tolist()), truth(X), 1e-6)
        assert problem.ask(X[:0]).shape == (0, 2)
        seen.append(problem)
        return truth

    limits = {"max_norm": 9, "max_length": 5, "heads": 2, "max_heads": 4, "rank": 3}
    recover(lambda X: truth(X).astype("f4"), 3, method=Calls(learn), rng=0, **limits)
    assert {name: getattr(seen[0], name) for name in limits} == limits
    assert (seen[0].dim, seen[0].outputs) == (3, 2)
    assert 1e-9 < seen[0].noise < 1e-6


@pytest.mark.parametrize("max_norm", [None, 4])
@pytest.mark.parametrize("factor", [1.01, -1, 0])
def test_a_wrong_model_is_rejected_after_one_call(factor, max_norm):
    mine = Calls(lambda _: Attention(factor * TRUTH.W, TRUTH.v))
    with pytest.raises(RecoveryError, match="Calls: the model's outputs are off") as caught:
        recover(TARGET, 3, method=mine, max_norm=max_norm, rng=0)
    assert (mine.calls, caught.value.partial.verified) == (1, False)


@pytest.mark.parametrize(
    ("learn", "error", "message"),
    [
        (lambda _: None, TypeError, "must return a headwise.Attention, not NoneType"),
        (lambda _: Attention.random(4, 1), ValueError, "dim=4 and outputs=1, but"),
        (lambda _: Attention(**weights(3, 1, 0, outputs=2)), ValueError, "outputs=2, but"),
        (lambda problem: problem.ask(np.ones((2, 3))), ValueError, r"shape \(batch, n, 3\)"),
        (lambda problem: problem.ask(np.full((1, 1, 3), np.nan)), ValueError, "NaN"),
        (lambda problem: problem.ask(np.full((1, 1, 3), 3)), RecoveryError, "max_norm=4"),
        (lambda problem: problem.ask(np.ones((1, 6, 3))), RecoveryError, "max_length=5"),
    ],
)
def test_a_learners_mistakes_are_named(learn, error, message):
    counted = Counted(TARGET)
    with pytest.raises(error, match=message):
        recover(counted, 3, method=Calls(learn), max_norm=4, max_length=5, rng=0)
    assert counted.largest_norm <= 4
    assert counted.longest <= 5


def test_its_exception_keeps_its_traceback():
    def divides(_):
        return 1 / 0

    with pytest.raises(ZeroDivisionError) as caught:
        recover(TARGET, 3, method=Calls(divides))
    assert traceback.extract_tb(caught.tb)[-1].name == "divides"


def test_it_may_ask_for_more_attempts():
    def learn(problem):
        problem.attempts = 3
        if problem.attempt == 0:
            raise Setback("bad luck")
        return Attention(problem.attempt / 2 * TRUTH.W, TRUTH.v)

    assert recover(TARGET, 3, method=(mine := Calls(learn)), rng=0).verified
    assert mine.calls == 3


def test_it_may_decline_before_any_query():
    class Picky(OneHead):
        def rules_out(self, outline):
            return "it takes d = 2 only" if outline.dim != 2 else None

    counted = Counted(TARGET)
    with pytest.raises(RecoveryError, match="Picky: it takes d = 2 only"):
        recover(counted, 3, method=Picky())
    with pytest.raises(TypeError, match=r"Picky\(\)"):
        recover(counted, 3, method=Picky)
    assert counted.queries == 0


@pytest.mark.parametrize("base", [Fit, Isolation, Interpolation])
def test_a_subclass_of_a_built_in_method_is_run(base):
    class Scaled(base):
        factor = 1

        def learn(self, problem):
            model = super().learn(problem)
            parts = {name: getattr(model, name) for name in PARTS}
            return Attention(**parts | {"W": self.factor * model.W})

    assert_promises(recover(TARGET, 3, method=Scaled(), rng=0), TRUTH)
    Scaled.factor = 1.01
    with pytest.raises(RecoveryError, match="Scaled: the model's outputs are off"):
        recover(TARGET, 3, method=Scaled(), rng=0)
    with pytest.raises(ValueError, match="from labels"):
        headwise.recover_from_labels(lambda X: TARGET(X) > 0, 3, method=Scaled())


def test_it_can_learn_a_transformers_heads():
    hidden = headwise.Transformer(**transformer_weights(3, 1, 3))
    result = headwise.recover_transformer(hidden, method=OneHead(), rng=0)
    assert headwise.equivalent(result.model, hidden)


@pytest.mark.parametrize(
    ("target", "dim"),
    [
        (oracle(weights(40, 2, 0), torch.float32), 40),
        (oracle(weights(3, 2, 0) | {"offset": 1e6}), 3),
        (Attention.random(3, 2, rng=0).oracle(60), 3),
        (lambda X: TARGET(X.clip(-2, 2)), 3),
    ],
)
def test_a_limit_that_does_not_bind_changes_nothing(target, dim):
    free = recover(target, dim, rng=0)
    for limit in (1e30, 1.01 * free.largest_norm):
        limited = recover(target, dim, max_norm=limit, rng=0)
        assert (distance(limited.model, free.model), limited.queries) == (0, free.queries)
        assert np.array_equal(limited.uncertainty, free.uncertainty)


@pytest.mark.parametrize("size", [1, 1e-2])
@pytest.mark.parametrize("name", ["W", "v", "query_bias"])
def test_a_large_layer_is_verified_within_a_limit(name, size):
    parts = weights(48, 3, 0, outputs=8, extras=True)
    parts["W"] *= size
    truth, counted = Attention(**parts), Counted(oracle(parts))
    parts[name][0] *= 1 + 1e-7
    assert_promises(verify(Attention(**parts), counted, max_norm=7, rng=0), truth)
    assert counted.largest_norm <= 7


def test_minilm_is_verified_within_a_limit():
    layer, truth = headwise.from_pretrained(MINILM, 1), headwise.read_weights(MINILM, 1)
    result = verify(truth, layer, max_norm=384**0.5, rng=0)
    assert result.largest_norm <= 384**0.5
    assert result.uncertainty.max() < 1e-2
    W = truth.W.copy()
    W[-1] *= 1.3
    wrong = Attention(W, truth.v, query_bias=truth.query_bias, offset=truth.offset)
    with pytest.raises(RecoveryError, match="does not pass"):
        verify(wrong, layer, max_norm=384**0.5, rng=0)
