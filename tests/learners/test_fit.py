import numpy as np
import pytest
import refusals
import torch
from oracles import Counted, assert_promises, multihead, oracle, weights

from headwise import (
    Attention,
    BudgetExceeded,
    Fit,
    Isolation,
    RecoveryError,
    distance,
    from_torch,
    read_weights,
    recover,
)


def recovered(target, truth, error, **options):
    result = recover(target, truth.dim, rng=0, **options)
    assert result.method == Fit()
    assert distance(result.model, truth) <= error
    assert_promises(result, truth)
    return result


@pytest.mark.parametrize("outputs", [None, 3])
@pytest.mark.parametrize("limit", [1.0, 4.0])
@pytest.mark.parametrize("heads", [0, 1, 3])
def test_max_norm_is_never_passed(heads, limit, outputs):
    parts = weights(4, heads, 0, outputs, extras=True)
    counted = Counted(oracle(parts))
    result = recovered(counted, Attention(**parts), 1e-9, max_norm=limit)
    assert counted.largest_norm <= limit
    assert counted.queries == result.queries


@pytest.mark.parametrize("seed", range(4))
def test_noisy_answers(seed):
    parts, rng = weights(3, 4, seed), np.random.default_rng(seed)
    target = oracle(parts)
    result = recovered(
        lambda X: target(X).numpy() + rng.normal(0, 2e-3, len(X)),
        Attention(**parts),
        2e-2,
        max_norm=2 * 3**0.5,
    )
    assert 5e-4 < result.noise < 2e-2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_chooses_fit(dtype):
    module, readout = multihead(4, 2).to(dtype), np.ones(4)
    recovered(from_torch(module, readout=readout), read_weights(module, readout=readout), 3e-2)


@pytest.mark.parametrize("factor", [2, -1])
def test_it_takes_over_when_keys_are_parallel(factor):
    parts = weights(4, 3, 0)
    parts["W"][1] = factor * parts["W"][0]
    recovered(oracle(parts), Attention(**parts), 1e-10)


def test_a_true_head_count_does_not_stop_it_when_keys_are_parallel():
    parts = weights(4, 2, 0)
    parts["W"][1] = 2 * parts["W"][0]
    recovered(oracle(parts), Attention(**parts), 1e-10, heads=2)


def test_it_takes_over_at_dimension_one():
    parts = weights(1, 2, 0, extras=True)
    recovered(oracle(parts), Attention(**parts), 1e-9)


@pytest.mark.parametrize("limit", [1, 3, 100])
@pytest.mark.parametrize("by_norm", [False, True])
def test_it_takes_over_when_inputs_are_clipped(limit, by_norm):
    parts = weights(4, 2, 0)

    def clipped(X):
        over = np.linalg.norm(X, axis=2, keepdims=True) / (2 * limit)
        return oracle(parts)(X / np.maximum(over, 1) if by_norm else X.clip(-limit, limit))

    result = recovered(clipped, Attention(**parts), 1e-10)
    assert limit / 2 < result.input_limit <= limit
    assert "holds only for tokens whose entries are within" in repr(result)


def test_a_limit_is_reported_only_if_the_oracle_has_one():
    parts = weights(4, 2, 0)
    plain, truth = oracle(parts), Attention(**parts)
    assert recovered(plain, truth, 1e-10, max_norm=40).input_limit is None
    assert 4 < recovered(lambda X: plain(X.clip(-9, 9)), truth, 1e-10, max_norm=40).input_limit <= 9


@pytest.mark.parametrize("limits", [(-1, 3), (None, 2)])
def test_clipping_may_be_lopsided(limits):
    parts = weights(4, 2, 0)
    recovered(lambda X: oracle(parts)(X.clip(*limits)), Attention(**parts), 1e-10)


@pytest.mark.parametrize("seed", range(4))  # the last two meet a false minimum
def test_noisy_twins_keep_the_promises(seed):
    parts, rng = weights(3, 2, seed), np.random.default_rng(seed)
    parts["W"][1] = parts["W"][0] + 0.1 * parts["W"][1]
    target = oracle(parts)
    recovered(
        lambda X: target(X).numpy() + rng.normal(0, 1e-3, len(X)),
        Attention(**parts),
        0.1,
        max_norm=4,
    )


def test_it_takes_over_when_exp_overflows():
    parts = weights(4, 2, 0)

    def naive(X):
        shares = np.exp(np.einsum("bnd,hde,be->bhn", X, parts["W"], X[:, -1]))
        return np.einsum("bhn,bnd,hd->b", shares / shares.sum(2, keepdims=True), X, parts["v"])

    recovered(naive, Attention(**parts), 1e-10)


def test_a_head_with_no_scores():
    parts = weights(4, 2, 0)
    parts["W"][1] = 0
    assert not recovered(oracle(parts), Attention(**parts), 1e-10, method=Fit()).model.W[1].any()


@pytest.mark.parametrize(("options", "most"), [({"method": Fit()}, 0), ({"max_norm": 10}, 150)])
def test_a_large_layer_is_refused_at_once(options, most):
    """Only the probe can show that the output is a scalar, which rules Separation out."""
    counted = Counted(oracle(weights(64, 1, 0)))
    with pytest.raises(RecoveryError, match="at most 1,500 parameters"):
        recover(counted, 64, **options)
    assert counted.queries <= most


@pytest.mark.parametrize("bad", [{"max_norm": 0}, {"max_norm": 5, "method": Isolation()}])
def test_bad_limits(bad):
    with pytest.raises(ValueError, match="max_norm"):
        recover(Attention.random(3, 2), **bad)


@pytest.mark.parametrize("max_norm", [None, 4])
@pytest.mark.parametrize("seed", range(6))
def test_coarse_rounding_is_not_taken_for_another_function(seed, max_norm):
    target = oracle(weights(4, 2, seed))
    with pytest.raises(BudgetExceeded, match="learn stage"):
        recover(
            lambda X: target(X).round(decimals=1), 4, max_norm=max_norm, max_queries=330, rng=seed
        )


def test_growth_stops_when_the_residual_no_longer_falls():
    """Each new head fits a little more of normalised scores, so growth could go on to 12."""
    case = refusals.CASES[0]
    with pytest.raises(RecoveryError, match=r"best fit, of [2-7] heads"):
        recover(refusals.layer(refusals.VARIANTS["QK-norm"], case, 0), 8, method=Fit(), rng=0)


def test_heads_that_fit_only_rounding_are_dropped_before_more_answers_are_asked():
    """Two spare heads fit this rounding well, and no number of answers would fix them."""
    target = refusals.layer(refusals.VARIANTS["int8 by token"], refusals.CASES[2], 2)
    result = recover(target, 4, rng=2)
    assert result.model.heads == 2
    assert result.queries_by_stage["learn"] < 3_000


def test_no_more_answers_are_asked_when_the_uncertainty_does_not_fall():
    counted = Counted(refusals.layer(refusals.VARIANTS["int8, fixed range"], refusals.CASES[2], 2))
    with pytest.raises(RecoveryError, match="do not confirm"):
        recover(counted, 4, method=Fit(), rng=2)
    assert counted.queries < 10_000
