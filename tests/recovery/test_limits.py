"""Arguments past any limit, and numerical failures, end in an error that names the cause."""

import itertools

import numpy as np
import pytest
from oracles import Counted

from headwise import Attention, Isolation, RecoveryError, audit, recover, sweep
from headwise.recovery import tasks

LAYER = Attention.random(3, 1, rng=0)
COUNTS = ["dim", "heads", "max_heads", "rank", "max_length", "check_length", "max_queries"]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        *((recover, name) for name in [*COUNTS, "batch_size", "max_norm", "tol"]),
        *((audit, name) for name in ("limit", "steps")),
    ],
)
def test_a_huge_number_costs_no_query(call, name):
    counted = Counted(LAYER)
    with pytest.raises(ValueError, match=f"{name} must be at most"):
        call(counted, **{"dim": 3, name: 10**400})
    assert counted.queries == 0


@pytest.mark.parametrize("name", ["decimals", "noise", "max_norm", "max_queries", "max_tokens"])
@pytest.mark.parametrize("value", [10**400, float("1e400")], ids=["whole", "float"])
def test_a_huge_defence(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        audit(LAYER, **{name: [value]})


def test_lists_and_sweeps_that_are_too_long():
    with pytest.raises(ValueError, match="at most 200 settings"):
        audit(LAYER, max_queries=itertools.count(1))
    with pytest.raises(ValueError, match="at most 1,000,000 runs"):
        sweep(trials=10**6, precisions="float32,float64")
    with pytest.raises(ValueError, match="outputs must be at most 16,384"):
        sweep(outputs=10**9)
    with pytest.raises(ValueError, match="check_length must be at most 131,072"):
        recover(LAYER, check_length=10**9)


def singular(*_):
    return np.linalg.inv(np.zeros((2, 2)))


def test_a_singular_matrix_in_one_of_our_learners_costs_one_attempt(monkeypatch):
    def unlucky(_, problem):
        problem.attempts = 2
        return LAYER if problem.attempt else singular()

    monkeypatch.setattr(Isolation, "learn", unlucky)
    assert recover(LAYER, method=Isolation(), rng=0).verified


def test_a_singular_matrix_in_the_probe_is_a_refusal(monkeypatch):
    monkeypatch.setattr(tasks, "_probed", singular)
    with pytest.raises(RecoveryError, match="linear algebra failed"):
        recover(LAYER)
