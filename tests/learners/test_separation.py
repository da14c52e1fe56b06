"""Separation, and the check on short tokens, against torch's own attention."""

import numpy as np
import pytest
import torch
from oracles import MINILM, Counted, assert_promises, low_rank, multihead, oracle, weights

from headwise import (
    Attention,
    Fit,
    Isolation,
    RecoveryError,
    Separation,
    compare,
    from_pretrained,
    from_torch,
    read_weights,
    recover,
    verify,
)
from headwise.learners.separation import keys

D = 24


def recovered(target, truth, error, **options):
    counted = Counted(target)
    result = recover(counted, truth.dim, **{"rng": 0} | options)
    assert result.method == Separation()
    assert result.model.heads == truth.heads
    assert_promises(result, truth)
    assert max((m.error for m in compare(result.model, truth).matched), default=0) <= error
    assert counted.queries == result.queries
    assert counted.largest_norm <= (options.get("max_norm") or np.inf)
    return result


def scaled(factors):
    def change(parts):
        parts["W"] *= np.array(factors)[:, None, None]
        parts["query_bias"] *= np.array(factors)[:, None]

    return change


def grouped_queries(parts):
    """Pairs of heads share their keys' projection and their values'."""
    rng = np.random.default_rng(1)
    shared, own = (
        rng.normal(0, 0.2, (2, 2, D, 6)).repeat(2, axis=1),
        rng.normal(0, 0.2, (2, 4, 6, D)),
    )
    parts["W"], parts["v"] = shared @ own


def attends_to_itself(parts):
    parts["W"][0] += 2 * np.eye(D)


def large_biases(parts):
    parts["query_bias"] *= 20


def weak_values(parts):
    parts["v"][0] /= 30


def residual(parts):
    parts["skip"] = np.eye(D)


KINDS = {
    "plain": lambda _: None,
    "heads times rank above the dimension": lambda parts: parts.update(low_rank(4, 12, 0)),
    "dense": lambda parts: parts.update(weights(D, 4, 0, D, extras=True)),
    "a uniform head": scaled([1, 1, 1, 0]),
    "nearly uniform heads": scaled([1, 1, 0.1, 0.1]),
    "a very sharp head": scaled([50, 1, 1, 1]),
    "all sharp": scaled([300] * 4),
    "grouped queries": grouped_queries,
    "attends to itself": attends_to_itself,
    "large biases": large_biases,
    "weak values": weak_values,
    "a residual": residual,
}


@pytest.mark.parametrize("max_norm", [D**0.5, None])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-9), (torch.float32, 3e-3)])
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_layer(kind, dtype, error, max_norm):
    KINDS[kind](parts := low_rank(4, 6, 0))
    recovered(
        oracle(parts, dtype), Attention(**parts), error, max_norm=max_norm, method=Separation()
    )


@pytest.mark.parametrize(("dim", "heads"), [(16, 4), (32, 4), (64, 8)])
@pytest.mark.parametrize("seed", range(2))
def test_torch_layers_from_tokens_of_ordinary_length(dim, heads, seed):
    module = multihead(dim, heads, seed).float()
    recovered(from_torch(module), read_weights(module), 1e-3, max_norm=dim**0.5, rng=seed)


@pytest.mark.parametrize("heads", [0, 1])
def test_few_heads(heads):
    parts = low_rank(heads, 6, 0)
    recovered(oracle(parts), Attention(**parts), 1e-9, max_norm=4)


@pytest.mark.parametrize(("dtype", "max_norm"), [(torch.float16, None), (torch.bfloat16, 4)])
def test_half_precision_gives_outputs_as_good_as_the_layers_own(dtype, max_norm):
    module = multihead(16, 2).to(dtype)
    target, truth = from_torch(module), read_weights(module)
    result = recovered(target, truth, 2e-2, max_norm=max_norm)
    X = np.random.default_rng(0).standard_normal((200, 6, 16))
    assert np.linalg.norm(result.model(X) - truth(X)) < 3 * np.linalg.norm(target(X) - truth(X))


def test_heads_that_score_nearly_alike_are_confirmed_from_bfloat16():
    """Training leaves such heads. Their scores are closer than their values are known."""
    module = multihead(16, 2)
    with torch.no_grad():
        q, k, _ = module.in_proj_weight.unflatten(0, (3, 2, 8))
        q[0] *= 3
        q[1], k[1] = q[0] + 0.3 * q[1], k[0]
        module.in_proj_bias.zero_()
    module = module.to(torch.bfloat16)
    assert verify(read_weights(module), from_torch(module), max_norm=4, rng=0).verified


def test_noise_of_a_few_percent_is_no_dropout():
    parts, rng = low_rank(2, 4, 0, dim=16), np.random.default_rng(0)
    target = oracle(parts)
    noisy = lambda X: target(X).numpy() * rng.normal(1, 0.04, (len(X), 16))  # noqa: E731
    recovered(noisy, Attention(**parts), 0.1)


def test_it_takes_over_from_isolation_on_a_layer_too_large_for_fit():
    parts = low_rank(4, 6, 0)
    recovered(lambda X: oracle(parts)(X.clip(-2, 2)), Attention(**parts), 1e-9)
    parts["W"][1], parts["query_bias"][1] = 2 * parts["W"][0], 2 * parts["query_bias"][0]
    recovered(oracle(parts), Attention(**parts), 1e-9)


def test_a_limit_on_length():
    parts = low_rank(4, 6, 0)
    counted = Counted(oracle(parts))
    recovered(counted, Attention(**parts), 1e-9, max_norm=4, max_length=3)
    assert counted.longest == 3


def test_narrow_outputs_go_to_the_other_methods():
    target = oracle(weights(6, 3, 0, outputs=2))
    assert recover(target, 6, rng=0).method == Isolation()
    assert recover(target, 6, max_norm=4, rng=0).method == Fit()
    with pytest.raises(RecoveryError, match="needs vector outputs"):
        recover(oracle(weights(6, 3, 0)), 6, method=Separation())


def test_a_resumed_run_gives_the_same_model(tmp_path):
    target, options = oracle(low_rank(4, 6, 0)), {"max_norm": 4, "rng": 0}
    with pytest.raises(RecoveryError, match="learn stage"):
        recover(target, D, max_queries=1000, checkpoint=tmp_path / "run", **options)
    resumed = recover(target, D, checkpoint=tmp_path / "run", **options)
    assert np.array_equal(resumed.model.W, recover(target, D, **options).model.W)


def test_minilm_from_tokens_of_ordinary_length():
    layer, truth = from_pretrained(MINILM, 3), read_weights(MINILM, 3)
    assert recovered(layer, truth, 1e-3, max_norm=384**0.5).queries <= 15_000


def test_a_wild_first_reading_of_a_key_costs_no_second_attempt(monkeypatch):
    parts, read, errors = low_rank(3, 8, 0, 384), keys._read_keys, []

    def spoiled(g, fit, soft):
        found = read(g, fit, soft)
        if not errors:
            found.vectors[0] += np.linalg.norm(found.vectors[0]) * g.basis[200]
        true = parts["W"] @ g.q + parts["query_bias"]
        gaps = np.linalg.norm(true[:, None] - found.vectors, axis=2).min(axis=1)
        errors.append(np.max(gaps / np.linalg.norm(true, axis=1)))
        return found

    monkeypatch.setattr(keys, "_read_keys", spoiled)
    recovered(oracle(parts), Attention(**parts), 1e-6, max_norm=400)
    assert len(errors) == 2
    assert errors[1] < 1e-6 < errors[0]


def trade(parts, size, rng):
    """To first order in faint scores, this changes no output."""
    parts["v"][0] -= size * parts["v"][1]
    parts["v"][1] *= 1 + size
    for name in ("W", "query_bias"):
        parts[name][1] += size * (parts[name][0] - parts[name][1])


def along_a_bias(parts, size, rng):
    parts["v"][0] += size * np.outer(parts["query_bias"][0], rng.standard_normal(D))


def nudged(name):
    def change(parts, size, rng):
        parts[name][0] += size * rng.normal(0, parts[name][0].std(), parts[name][0].shape)

    return change


@pytest.mark.parametrize("fault", [trade, along_a_bias, *map(nudged, ["W", "v", "query_bias"])])
@pytest.mark.parametrize(("W", "bias"), [(1, 1), (0.03, 0.03), (30, 1), (0.03, 10)])
@pytest.mark.parametrize("seed", range(2))
def test_uncertainty_on_short_tokens_covers_a_planted_error(fault, W, bias, seed):
    parts = low_rank(4, 6, seed)
    parts["W"], parts["query_bias"] = W * parts["W"], bias * parts["query_bias"]
    truth, target = Attention(**parts), oracle(parts)
    fault(parts, 1e-8, np.random.default_rng(seed))
    assert_promises(verify(Attention(**parts), target, max_norm=D**0.5, rng=seed), truth)
