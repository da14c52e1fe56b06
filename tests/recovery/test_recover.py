import dataclasses
import re
from decimal import Decimal
from fractions import Fraction
from inspect import signature

import numpy as np
import pytest
import torch
from oracles import Counted, assert_promises, oracle, weights

from headwise import (
    Attention,
    BudgetExceeded,
    Isolation,
    RecoveryError,
    distance,
    equivalent,
    recover,
)

PRECISIONS = [(torch.float64, 1e-12), (torch.float32, 1e-4)]


@pytest.mark.parametrize(("dtype", "error"), PRECISIONS)
@pytest.mark.parametrize(("dim", "heads"), [(2, 3), (3, 0), (3, 1), (3, 8), (8, 6)])
@pytest.mark.parametrize("extras", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_small_layers(dim, heads, extras, seed, dtype, error):
    parts = weights(dim, heads, seed, extras=extras)
    result = recover(oracle(parts, dtype), dim, rng=seed)
    assert distance(result.model, Attention(**parts)) <= error
    assert_promises(result, Attention(**parts))
    np.testing.assert_array_equal(result.model.W, result.model.canonical().W)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-10), (torch.float32, 1e-3)])
def test_a_large_layer_takes_about_a_query_a_parameter(dtype, error):
    parts = weights(64, 3, 0, extras=True)
    result = recover(oracle(parts, dtype), 64, rng=0)
    assert distance(result.model, Attention(**parts)) <= error
    assert result.queries < 1.3 * parts["W"].size
    assert_promises(result, Attention(**parts))


@pytest.mark.parametrize("rank", [1, 3, 9])
def test_low_rank_is_found_and_saves_queries(rank):
    parts = weights(160, 3, 0, rank=rank, extras=True)
    result = recover(oracle(parts), 160, rng=0)
    assert distance(result.model, Attention(**parts)) <= 1e-10
    assert result.queries < 3 * 160 * (5 * rank + 30) < parts["W"].size / 2


@pytest.mark.parametrize("scale", [1e-4, 1e-2, 1e2, 1e4])
def test_the_weights_scale_is_found(scale):
    parts = {name: scale * value for name, value in weights(6, 3, 0).items()}
    assert distance(recover(oracle(parts), 6, rng=0).model, Attention(**parts)) <= 1e-11 * scale


def test_counts_are_those_of_a_counter_round_the_oracle():
    counted = Counted(oracle(weights(5, 3, 0)))
    result = recover(counted, 5, rng=0, max_length=4, batch_size=50)
    assert result.queries == counted.queries == sum(result.queries_by_stage.values())
    assert list(result.queries_by_stage) == ["probe", "learn", "check"]
    assert result.tokens == counted.tokens
    assert result.largest_norm == pytest.approx(counted.largest_norm)
    assert (counted.longest, counted.largest_batch) == (4, 50)
    assert result.method == Isolation()
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.queries = 0


def test_max_queries_is_never_passed():
    target = oracle(weights(3, 2, 0))
    needed = recover(target, 3, rng=0).queries
    for budget in [*range(0, needed, 37), needed - 1]:
        counted = Counted(target)
        with pytest.raises(BudgetExceeded, match=f"max_queries={budget} "):
            recover(counted, 3, rng=0, max_queries=budget)
        assert counted.queries <= budget
    assert recover(target, 3, rng=0, max_queries=needed).queries == needed


@pytest.mark.parametrize("batch_size", [1, 7, 1024])
def test_last_bits_may_depend_on_the_batch_size(batch_size):
    parts = weights(4, 3, 0)
    target = oracle(parts, torch.float32)
    result = recover(
        lambda X: target(X) * (1 + len(X) % 3 * 2**-23), 4, rng=0, batch_size=batch_size
    )
    assert distance(result.model, Attention(**parts)) <= 1e-4


def test_precision_is_measured_and_not_read_from_the_dtype():
    parts = weights(6, 3, 0)

    def float32_softmax(X):
        scores = torch.tensor(np.einsum("bnd,hde,be->bhn", X, parts["W"], X[:, -1]))
        attention = scores.softmax(-1, dtype=torch.float32).double().numpy()
        return np.einsum("bhn,bnd,hd->b", attention, X, parts["v"])

    result = recover(float32_softmax, 6, rng=0)
    assert 1e-9 < result.noise < 1e-6
    assert distance(result.model, Attention(**parts)) <= 1e-4
    assert_promises(result, Attention(**parts))
    assert recover(oracle(parts), 6, rng=0).noise < 1e-14


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y[:, None],
        lambda y: y.tolist(),
        lambda y: y.squeeze(),
        lambda y: list(torch.tensor(y)),
        lambda y: torch.tensor(y, requires_grad=True),
        lambda y: y.astype(np.longdouble),
        lambda y: [Decimal(x) for x in y],
        lambda y: [Fraction(x) for x in y],
    ],
)
def test_answers_of_any_number_type(convert):
    hidden = Attention.random(3, 2, rng=0)
    model = recover(lambda X: convert(hidden(X)), 3, rng=0).model
    assert equivalent(model, hidden)
    assert model.v.shape == (2, 3)


def test_the_oracle_gets_its_own_float64_array():
    hidden = Attention.random(3, 2, rng=0)

    def scribbles(X):
        assert X.dtype == np.float64
        assert X.flags.c_contiguous
        answers = hidden(X)
        X[:] = 0
        return answers

    assert equivalent(recover(scribbles, 3, rng=0).model, hidden)


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"heads": 4}, "2 distinct heads, but heads=4"),
        ({"heads": 1}, "2 distinct heads, but heads=1"),
        ({"max_heads": 1}, "2 heads, but max_heads=1"),
        ({"rank": 1}, "but rank=1"),
        ({"rank": 3}, "rank 4 or more, but rank=3"),
    ],
)
def test_a_false_claim_is_refused(claim, message):
    with pytest.raises(RecoveryError, match=message):
        recover(oracle(weights(16, 2, 0, rank=4)), 16, rng=0, **claim)


def test_true_claims_are_accepted():
    parts = weights(16, 2, 0, rank=4, extras=True)
    result = recover(oracle(parts), 16, rng=0, heads=2, max_heads=5, rank=4, method=Isolation())
    assert equivalent(result.model, Attention(**parts))


def test_a_budget_that_ends_in_the_check_keeps_the_model():
    parts = weights(3, 2, 0)
    whole = recover(oracle(parts), 3, rng=0)
    with pytest.raises(BudgetExceeded, match="check stage") as caught:
        recover(oracle(parts), 3, rng=0, max_queries=whole.queries - 1)
    unchecked = caught.value.partial
    assert (unchecked.verified, unchecked.error) == (False, np.inf)
    assert equivalent(unchecked.model, Attention(**parts))
    assert str(unchecked).startswith("NOT VERIFIED")


def test_a_tolerance_out_of_reach_raises_with_the_best_model():
    parts = weights(3, 2, 0)
    with pytest.raises(RecoveryError, match=r"tol is 1\.0e-12") as caught:
        recover(oracle(parts, torch.float32), 3, rng=0, tol=1e-12)
    assert not caught.value.partial.verified
    assert distance(caught.value.partial.model, Attention(**parts)) <= 1e-4


@pytest.mark.parametrize(
    "bad",
    [
        {"dim": None},
        {"dim": 0},
        {"dim": 2.5},
        {"dim": 1_000_000},
        {"heads": -1},
        {"heads": 3, "max_heads": 2},
        {"rank": True},
        {"max_length": 2},
        {"tol": float("nan")},
        {"tol": "small"},
        {"method": "isolation"},
        {"max_queries": -1},
        {"batch_size": 0},
        {"progress": "yes"},
    ],
)
def test_bad_arguments_raise_before_the_first_query(bad):
    counted = Counted(oracle(weights(3, 2, 0)))
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        recover(counted, **{"dim": 3} | bad)
    assert counted.queries == 0


def test_the_budget_error_estimates_the_whole_run():
    hidden = Attention.random(16, 4, rng=0)
    with pytest.raises(BudgetExceeded) as caught:
        recover(hidden, rng=0, max_queries=600)
    estimate = int(re.search(r"roughly (\d+)", str(caught.value))[1])
    assert estimate == pytest.approx(recover(hidden, rng=0).queries, rel=0.2)


def test_progress(capsys):
    hidden, seen = Attention.random(3, 2, rng=0), []
    result = recover(hidden, rng=0, progress=seen.append)
    assert list(dict.fromkeys(now.stage for now in seen)) == ["probe", "learn", "check"]
    assert seen[-1].queries == seen[-1].expected == result.queries
    recover(hidden, rng=0)
    assert capsys.readouterr() == ("", "")
    recover(hidden, rng=0, progress=True)
    printed = capsys.readouterr()
    assert all(word in printed.err for word in ("check", f"{result.queries:,} queries", "left"))
    assert not printed.out


def test_the_keywords_show_in_the_signature_and_no_other_is_taken():
    assert signature(recover).parameters["check_length"].default == 256
    with pytest.raises(TypeError, match="unexpected keyword argument 'max_query'"):
        recover(Attention.random(2, 1), max_query=5)
