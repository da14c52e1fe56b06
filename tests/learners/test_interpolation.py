from contextlib import nullcontext
from decimal import Decimal
from fractions import Fraction

import flint
import numpy as np
import pytest
from mpmath import mp
from oracles import Counted, assert_promises, long_twins, mp_oracle, oracle, weights

from headwise import (
    Attention,
    Interpolation,
    Isolation,
    OracleError,
    RecoveryError,
    distance,
    recover,
)


def recovered(parts, error=1e-100, **options):
    truth = Attention(**parts)
    result = recover(truth.oracle(180), rng=0, **options)
    assert isinstance(result.method, Interpolation)
    assert distance(result.model, truth) < error
    assert_promises(result, truth)
    return result


def learning(target, dim, **options):
    """A run, and the batches of its "learn" stage."""
    batches, stages = [], []
    result = recover(
        lambda X: batches.append(X) or target(X),
        dim,
        rng=0,
        progress=lambda now: stages.append(now.stage),
        **options,
    )
    return result, [X for X, stage in zip(batches, stages, strict=True) if stage == "learn"]


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("d", "H"), [(1, 2), (2, 1), (3, 4)])
def test_theorem_5_1(d, H, direct):
    method, runs = Interpolation(direct=direct, t=1), []
    for seed in range(2):
        parts = weights(d, H, seed)
        result, batches = learning(mp_oracle(parts, 180), d, method=method)
        assert distance(result.model, Attention(**parts)) < 1e-100
        count = 4 * H * d**2 - 2 * H + (2 * d - 1 if direct else 1)
        assert sum(map(len, batches)) == result.queries_by_stage["learn"] == count
        assert max(X.shape[1] for X in batches) == 2 * H + 1
        runs.append([X.tolist() for X in batches])
    assert runs[0] == runs[1]  # the queries owe nothing to the answers


@pytest.mark.parametrize("t", [0.1, -3, 1e-9, 1e-3])
def test_any_t(t):
    assert recovered(weights(3, 2, 0), 1e-80, method=Interpolation(t=t)).method.t == t


@pytest.mark.parametrize("digits", [40, 90, 500])
def test_the_precision_is_measured(digits):
    parts = weights(3, 2, 0)
    result = recover(mp_oracle(parts, digits), 3, rng=0)
    assert digits - 2 <= result.method.digits == result.model.digits <= digits
    assert distance(result.model, Attention(**parts)) < 10.0 ** max(15 - digits, -320)


def test_a_bound_on_the_heads():
    result = recovered(weights(4, 2, 0), max_heads=5)
    assert result.queries_by_stage["learn"] == 4 * 5 * 4**2 - 2 * 5 + 1


@pytest.mark.parametrize("rank", [2, 3])
def test_low_rank(rank):
    hidden = Attention.random(12, 3, rank=2, rng=0)
    result = recover(hidden.oracle(), rank=rank, rng=0)
    assert distance(result.model, hidden) < 1e-100
    assert result.queries_by_stage["learn"] == 2 * 3 * (4 * rank * 12 - 2 * rank**2 - 1) + 1


@pytest.mark.parametrize(
    ("claim", "message"),
    [
        ({"max_heads": 2}, "more than 2 heads, but max_heads=2"),
        ({"heads": 2}, "more than 2 heads, but heads=2"),
        ({"heads": 4}, "3 distinct heads, but heads=4"),
        ({"rank": 2}, "rank=2"),
        ({"max_length": 5}, "max_length"),
    ],
)
def test_a_false_claim_is_refused(claim, message):
    with pytest.raises(RecoveryError, match=message):
        recover(Attention.random(5, 3, rng=0).oracle(), method=Interpolation(), rng=0, **claim)


@pytest.mark.parametrize("name", ["query_bias", "skip", "offset"])
@pytest.mark.parametrize("size", [1e-40, 1, 80])
def test_a_bias_skip_or_offset_is_detected(name, size):
    d, H = 3, 2
    result = recovered(weights(d, H, 0) | {name: size * weights(d, H, 1, extras=True)[name]})
    assert result.queries_by_stage["learn"] == (4 * H * d**2 - 2 * H + 1) + (4 * H + 2) * d


def test_low_rank_with_a_bias():
    hidden = Attention.random(8, 2, rank=2, rng=0)
    recovered(weights(8, 2, 0, extras=True) | {"W": hidden.W}, rank=2)


def changed(name, rule):
    parts = weights(4, 3, 0)
    parts[name][1] = rule(parts[name])
    return parts


HARD = {
    "W=0": changed("W", lambda W: 0),
    "W2=2W1": changed("W", lambda W: 2 * W[0]),
    "W2=-W1": changed("W", lambda W: -W[0]),
    "v1=v2": changed("v", lambda v: v[0]),
    "sum v=0": changed("v", lambda v: -v[0] - v[2]),
    "duplicate": changed("W", lambda W: W[0]) | {"v": np.arange(12.0).reshape(3, 4)},
    "zero head": changed("v", lambda v: 0),
    "d=1": weights(1, 3, 0),
    "no heads": weights(3, 0, 0),
    "size 100": {name: 100 * value for name, value in weights(4, 3, 0).items()},
}


@pytest.mark.parametrize("kind", HARD)
def test_hard_layers(kind):
    recovered(HARD[kind])


@pytest.mark.parametrize("equal_values", [False, True])
def test_heads_1e_30_apart(equal_values):
    parts = changed("v", lambda v: v[0]) if equal_values else weights(4, 3, 0)
    assert recovered(long_twins(parts, "1e-30", 180), 1e-60).model.heads == 3


@pytest.mark.parametrize("heads", [3, 4, 6])
@pytest.mark.parametrize("seed", range(12))
def test_promises_hold_where_many_heads_can_cancel(heads, seed):
    hidden = Attention.random(1, heads, rng=seed + 10)
    assert_promises(recover(hidden.oracle(180), rng=seed + 10), hidden)


def test_a_tiny_W_is_not_taken_for_zero():
    assert recovered(changed("W", lambda W: 1e-100 * W[1]), 1e-150).model.W.all()


def test_the_papers_length_is_enough():
    recovered(weights(2, 2, 0), 1e-160, heads=2, max_length=5)


def test_a_bound_past_the_limit_on_heads():
    recovered(weights(2, 2, 0), max_heads=100)


def with_float_exp(X):
    """Long numbers throughout, but for one step."""
    parts = weights(3, 1, 0)
    with mp.workdps(120):
        tokens = np.frompyfunc(mp.mpf, 1, 1)(X)
        scores = (tokens * (tokens[:, -1] @ parts["W"][0].T)[:, None]).sum(axis=2)
        shares = np.frompyfunc(mp.mpf, 1, 1)(
            np.exp((scores - scores.max(1)[:, None]).astype(float))
        )
        return (shares * (tokens @ parts["v"][0])).sum(axis=1) / shares.sum(axis=1)


@pytest.mark.parametrize(
    "target",
    [
        oracle(weights(3, 2, 0)),
        mp_oracle(weights(3, 2, 0), 15),
        lambda X: [Fraction(y) for y in oracle(weights(3, 2, 0))(X).tolist()],
        with_float_exp,
    ],
)
def test_an_oracle_with_fewer_digits_than_asked(target):
    counted = Counted(target)
    with pytest.raises(RecoveryError, match=r"digits=100 .* only about 1[5-8] digits"):
        recover(counted, 3, method=Interpolation(digits=100), rng=0)
    assert counted.queries < 300


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: Decimal(mp.nstr(y, 80)),
        lambda y: Fraction(mp.nstr(y, 80)),
        lambda y: flint.arb(y),
    ],
)
def test_long_answers_of_any_type(convert):
    hidden = Attention.random(3, 2, rng=0)
    precise = hidden.oracle(80)
    result = recover(lambda X: [convert(y) for y in precise(X)], 3, rng=0)
    assert distance(result.model, hidden) < 1e-65


@pytest.mark.parametrize("fails_after", [300, np.inf])
def test_global_precisions_are_as_found_even_inside_the_oracle(fails_after):
    precise, seen = Attention.random(3, 2, rng=0).oracle(), set()

    def target(X):
        seen.add((mp.prec, flint.ctx.prec))
        return precise(X) if counted.queries < fails_after else None

    counted = Counted(target)
    outcome = pytest.raises(OracleError) if fails_after < np.inf else nullcontext()
    with mp.workprec(71), flint.ctx.workprec(83), outcome:
        try:
            recover(counted, 3, rng=0)
        finally:
            seen.add((mp.prec, flint.ctx.prec))
    assert seen == {(71, 83)}


def test_too_few_digits_fall_back_on_isolation():
    hidden = Attention.random(3, 8, rng=0)
    result = recover(hidden.oracle(32), rng=0)
    assert result.method == Isolation()
    assert distance(result.model, hidden) < 1e-12


@pytest.mark.parametrize("seed", range(20))
def test_on_floats_it_raises_or_keeps_its_promises(seed):
    heads = 2 + seed % 3
    parts = weights(3, heads, seed)
    try:
        result = recover(oracle(parts), 3, method=Interpolation(direct=True), rng=seed)
    except RecoveryError:
        assert heads > 2  # float64 has digits enough for two heads
    else:
        assert result.model.W.dtype == np.float64
        assert_promises(result, Attention(**parts))


def test_vector_outputs_are_refused():
    with pytest.raises(RecoveryError, match="scalar output"):
        recover(oracle(weights(3, 2, 0, outputs=2)), 3, method=Interpolation())


@pytest.mark.parametrize("bad", [{"t": 0}, {"t": np.nan}, {"digits": 0}, {"direct": 1}])
def test_bad_options(bad):
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        Interpolation(**bad)
