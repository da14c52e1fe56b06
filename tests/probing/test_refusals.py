"""A real variant of attention is refused by name, and nothing is named without evidence."""

import numpy as np
import pytest
from refusals import (
    CASES,
    UNKNOWN,
    VARIANTS,
    Case,
    Variant,
    causes_in,
    distances,
    layer,
    layer_norm,
    masked,
    rotary,
    softmax,
)

from headwise import (
    BudgetExceeded,
    HeadwiseError,
    Isolation,
    RecoveryError,
    Separation,
    Setback,
    recover,
)
from headwise.learners.separation import ADVICE
from headwise.probing.positions import looks_rotary
from headwise.probing.subject import Subject
from headwise.recovery.call import started

PLAIN = Variant(UNKNOWN)
# The first has steps and a corner that hide each other, and the second can be flat where probed.
AT_TIMES_UNKNOWN = {"int8, fixed range", "ReLU after"}


class GivesUp:
    """A learner that fails at once, so that the tests spend their time on the diagnosis."""

    def learn(self, problem):
        problem.ask(np.zeros((1, 1, problem.dim)))
        raise Setback("it gave up")


def refusal(oracle, dim, **options):
    with pytest.raises(HeadwiseError) as caught:
        recover(oracle, dim, **{"method": GivesUp(), "rng": 0} | options)
    return caught.value


def named(variant, **options):
    """The causes given over all the cases."""
    found = set()
    for seed, case in enumerate(CASES):
        error = refusal(layer(variant, case, seed), case.dim, rng=seed, **options)
        found |= causes_in(str(error)) or {"nothing"}
    return found


@pytest.mark.parametrize("name", VARIANTS)
def test_each_variant_gets_its_cause(name):
    variant = VARIANTS[name]
    excused = {UNKNOWN} if name in AT_TIMES_UNKNOWN else set()
    assert named(variant) - excused == {variant.cause}


@pytest.mark.parametrize("limit", [{"max_norm": 6}, {"max_length": 3}])
@pytest.mark.parametrize("name", VARIANTS)
def test_a_limit_gives_no_wrong_cause(name, limit):
    variant = VARIANTS[name]
    # Without large tokens, a sink is told only as far as the wider kind that it belongs to.
    wider = {"attention sink": "sum to one"}
    assert named(variant, **limit) <= {variant.cause, wider.get(variant.cause), UNKNOWN}


def by_head(s, factor):
    return softmax(s * (factor ** np.arange(s.shape[1], dtype=s.dtype))[:, None])


@pytest.mark.parametrize(
    "weigh",
    [
        PLAIN.weigh,
        lambda s, _: by_head(s, 0),
        lambda s, _: by_head(s, 1e-7),
        lambda s, _: (1 + s**2) / (1 + s**2).sum(-1, keepdims=True),
    ],
    ids=["plain", "uniform heads", "faint scores", "a kernel"],
)
def test_soft_heads_are_not_taken_for_bounded_scores(weigh):
    assert named(Variant(UNKNOWN, weigh)) == {UNKNOWN}


def test_top_k_past_the_length_of_the_probe():
    def top_32(s, _):
        return softmax(np.where(np.argsort(np.argsort(-s)) < 32, s, -np.inf))

    assert named(Variant("Top-k", top_32)) == {"Top-k"}


ONE_WINDOW = masked(lambda at, far, head: (far < 4) | (head > 0))


def test_a_window_on_one_head_is_a_mask_only_if_there_is_no_other_head():
    for seed, case in enumerate(CASES):
        error = refusal(layer(Variant(UNKNOWN, ONE_WINDOW), case, seed), case.dim, rng=seed)
        assert causes_in(str(error)) == {"mask" if case.heads == 1 else UNKNOWN}


def test_a_factor_on_long_sequences_is_not_top_k():
    def scaled(s, _):
        return softmax(s) * (1.01 if s.shape[-1] > 20 else 1)

    assert named(Variant(UNKNOWN, scaled)) == {UNKNOWN}


@pytest.mark.parametrize("length", [9, 40])
@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        (Variant(UNKNOWN, paired=rotary), True),
        (PLAIN, False),
        *((VARIANTS[name], False) for name in ("ALiBi", "T5 bias", "dilated", "top-2")),
        (Variant(UNKNOWN, ONE_WINDOW), False),
        (Variant(UNKNOWN, ONE_WINDOW, paired=rotary), False),
        (Variant(UNKNOWN, before=lambda X: X + np.sin(np.arange(X.shape[1]))[:, None]), False),
    ],
)
def test_what_looks_rotary(variant, expected, length):
    for seed, case in enumerate(CASES):
        with started("attention", layer(variant, case, seed), case.dim, {"rng": seed}) as run:
            subject = Subject(run.gateway.access, 1.0, 1.0, 1e-6, 1e-4, run.rng)
            assert looks_rotary(subject, length) is expected


def test_a_verdict_on_long_sequences_gets_no_diagnosis():
    oracle = layer(Variant("mask", masked(lambda at, far, head: far < 16)), CASES[0], 0)
    message = str(refusal(oracle, 8, method=None))
    assert "max_length=16" in message
    assert "\n" not in message


def test_a_wrong_count_of_heads_gets_no_diagnosis():
    oracle = layer(VARIANTS["int8 by token"], CASES[5], 5)
    message = str(refusal(oracle, 4, method=None, heads=2, rng=5))
    assert "heads=2" in message
    assert not causes_in(message)


def test_a_learner_that_declines_gets_no_diagnosis():
    message = str(refusal(layer(VARIANTS["int8 by token"], CASES[0], 0), 8, method=Isolation()))
    assert "Isolation: the oracle's noise" in message
    assert not causes_in(message)


@pytest.mark.parametrize(("name", "seed"), [("int8 by batch", 0), ("clip_qkv of 2", 2)])
def test_a_hopeless_layer_is_spared_the_slow_method(name, seed):
    variant, case = VARIANTS[name], CASES[seed]
    message = str(refusal(layer(variant, case, seed), case.dim, method=None, rng=seed))
    assert causes_in(message) == {variant.cause}
    assert "Fit:" not in message


def test_the_estimate_of_the_budget_covers_the_long_check():
    class Expects:
        def learn(self, problem):
            problem.access.ledger.expect(1000)
            spent.append(problem.access.ledger.queries)
            problem.ask(np.zeros((1000, 1, problem.dim)))

    spent = []
    error = refusal(layer(PLAIN, CASES[0], 0), 8, method=Expects(), max_queries=500)
    assert f"roughly {spent[0] + 1000 + 250 + 30}." in str(error)


def test_two_variants_at_once_are_not_taken_for_a_third():
    sink = VARIANTS["learned sinks"].weigh
    both = Variant(UNKNOWN, lambda s, table: sink(s - distances(s), table))
    assert named(both) == {UNKNOWN}


def test_a_faint_ripple_and_faint_mixing_have_no_known_cause():
    plain = layer(PLAIN, CASES[0], 0)
    for fault in (lambda X: np.sin(X[:, -1]), lambda X: X.mean()):
        error = refusal(lambda X, fault=fault: plain(X) + 1e-6 * fault(X), 8)
        assert causes_in(str(error)) == {UNKNOWN}


@pytest.mark.parametrize("name", ["QK-norm", "sink at zero"])
def test_the_diagnosis_keeps_to_the_budget_and_keeps_the_refusal(name):
    oracle, asked = layer(VARIANTS[name], CASES[0], 0), []

    def counted(X):
        asked.append(len(X))
        return oracle(X)

    first = str(refusal(counted, 8))[:24]
    budget = (sum(asked) if name == "sink at zero" else 200) - 1
    asked.clear()
    error = refusal(counted, 8, max_queries=budget)
    assert not isinstance(error, BudgetExceeded)
    assert str(error).startswith(first)
    assert causes_in(str(error)) == {UNKNOWN}
    assert sum(asked) <= budget


def test_an_oracle_that_fails_in_the_diagnosis_keeps_the_refusal():
    plain = layer(PLAIN, CASES[0], 0)
    error = refusal(lambda X: plain(X) if X.shape[1] < 10 else 1 / 0, 8)
    assert isinstance(error, RecoveryError)
    assert "it gave up" in str(error)


def test_the_built_in_learners_guess_no_cause():
    oracle = layer(VARIANTS["soft cap of 5"], Case(2, 1, "float32", False, True, False), 0)
    assert causes_in(str(refusal(oracle, 2, method=None))) == {"cap on the scores"}


@pytest.mark.parametrize("dim", [8, 16, 64])
@pytest.mark.parametrize("name", ["clip_qkv of 2", "int8, fixed range"])
def test_clipping_beside_a_residual_is_no_block(name, dim):
    for seed in range(8):
        oracle = layer(VARIANTS[name], Case(dim, 2, "float32", False, seed % 2, True), seed)
        assert "block" not in str(refusal(oracle, dim, rng=seed))


def inside_norm(attention, residual):
    """`residual * z + attention(z)`, where z is the normalised input."""
    return lambda X: residual * layer_norm(X)[:, -1] + attention(layer_norm(X))


@pytest.mark.parametrize("residual", [0, 1])
@pytest.mark.parametrize("paired", [PLAIN.paired, rotary])
@pytest.mark.parametrize("seed", [0, 2, 4, 6])
def test_a_residual_after_the_norm_is_named_only_if_it_is_there(seed, paired, residual):
    case = CASES[seed]._replace(residual=False)
    oracle = inside_norm(layer(Variant(UNKNOWN, paired=paired), case, seed), residual)
    message = str(refusal(oracle, case.dim, rng=seed))
    named = "starts after the norm" in message
    assert named or causes_in(message) <= {UNKNOWN, "Rotary"}
    # Rotated biases favour a position, which can hide the residual.
    assert named == residual or (paired is rotary and case.biases and not named)


def test_a_known_cause_replaces_the_methods_guesses():
    message = str(refusal(inside_norm(layer(PLAIN, CASES[0], 0), 1), 8, method=None))
    assert "starts after the norm" in message
    assert "nearly equal" not in message


def test_separation_takes_as_many_heads_as_its_advice_says():
    assert "no more heads than there are outputs" in ADVICE
    whole = layer(PLAIN, Case(12, 3, "float64", False, False, False), 0)
    assert recover(lambda X: whole(X)[:, :3], 12, method=Separation(), rng=0).model.heads == 3


def test_an_estimate_that_the_run_has_outgrown_is_not_given():
    class Expects:
        def learn(self, problem):
            problem.access.ledger.expect(10)
            problem.ask(np.zeros((1000, 1, problem.dim)))

    error = refusal(layer(PLAIN, CASES[0], 0), 8, method=Expects(), max_queries=500)
    assert "needs at least" in str(error)


def test_rounding_to_whole_numbers_is_not_taken_for_clipping():
    def message(seed):
        plain = layer(PLAIN, Case(2, 1, "float64", True, False, False), seed)
        return str(refusal(lambda X: plain(X).round(), 2, rng=seed))

    assert not any("Clipping" in message(seed) for seed in range(20))
