import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from harness import plain_attention, random_weights
from kinds import KINDS, coarsened, hard_layer
from oracles import DATA, MINILM, assert_promises, multihead, oracle, weights

from headwise import (
    Attention,
    Fit,
    OracleError,
    RecoveryError,
    compare,
    from_pretrained,
    from_torch,
    read_weights,
    recover,
)


def worst(result, truth):
    return max(match.error for match in compare(result.model, truth).matched)


def output_error(result, truth):
    X = np.random.default_rng(0).standard_normal((200, 8, truth.dim))
    return np.linalg.norm(result.model(X) - truth(X)) / np.linalg.norm(truth(X))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_from_float64(kind):
    target, truth = hard_layer(kind, 5, 3, "float64", np.random.default_rng(0))
    result = recover(target, 5, rng=1)
    assert_promises(result, truth)
    assert result.model.heads == 3
    assert worst(result, truth) < 1e-6


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_from_float32_is_right_or_raises(kind):
    target, truth = hard_layer(kind, 4, 3, "float32", np.random.default_rng(0))
    try:
        result = recover(target, 4, rng=1)
    except RecoveryError:
        assert kind in ("heads 1e-3 apart", "offset of 1e6", "bias 80 times W")
    else:
        assert_promises(result, truth)


@pytest.mark.parametrize("size", [1e-4, 1e4])
def test_the_row_along_the_key_is_right_at_any_scale(size):
    parts = weights(60, 2, 0)  # too large for the polish, which would hide a fault
    parts["W"] *= size
    assert worst(recover(oracle(parts), 60, rng=0), Attention(**parts)) < 1e-10


@pytest.mark.parametrize("readout", [None, np.ones(16)])
@pytest.mark.parametrize(("dtype", "limit"), [("float64", 1e-9), ("float32", 1e-4)])
@pytest.mark.parametrize(("scores", "values"), [(1e-3, 1), (1e-7, 1), (1e-20, 1), (1e-9, 1e-12)])
@torch.no_grad()
def test_layers_that_decay_has_killed(scores, values, dtype, limit, readout):
    module = multihead(16, 4)
    module.in_proj_weight[:32] *= scores
    module.in_proj_bias[:32] *= scores
    module.in_proj_weight[32:] *= values
    truth = read_weights(module, readout=readout)
    result = recover(from_torch(module, dtype=dtype, readout=readout), rng=0)
    assert_promises(result, truth)
    assert output_error(result, truth) < limit


@pytest.mark.parametrize("seed", range(3))
def test_heads_that_share_a_large_bias(seed):
    parts = weights(16, 4, seed, outputs=16)
    parts["query_bias"] += 20 * np.eye(16)[0]
    result = recover(oracle(parts, torch.float32), 16, rng=seed)
    assert_promises(result, Attention(**parts))
    assert output_error(result, Attention(**parts)) < 3e-5


def test_minilm_rounded_to_three_decimals():
    layer = from_pretrained(MINILM, 2, dtype="float32")
    result = recover(lambda X: np.round(layer(X), 3), layer.dim, rng=0)
    assert_promises(result, read_weights(MINILM, 2))
    assert worst(result, read_weights(MINILM, 2)) < 1e-2


def test_compare_reports_a_merger_as_one():
    parts = weights(4, 3, 0)
    parts["W"][1] = parts["W"][0] + 1e-6 * parts["W"][1]
    merged = Attention(parts["W"][1:], [parts["v"][:2].sum(axis=0), parts["v"][2]])
    found = compare(merged, Attention(**parts))
    assert max(match.error for match in found.matched) < 1e-5
    assert [{x.head, x.merged_with} for x in found.unmatched] == [{0, 1}]
    assert found.unmatched[0].effect < 1e-5

    (dropped,) = compare(Attention(parts["W"][1:], parts["v"][1:]), Attention(**parts)).unmatched
    assert dropped.merged_with is None
    assert dropped.effect > 0.1


@pytest.mark.parametrize("rest", [{}, {"offset": 1e6}, {"skip": [1e6]}])
def test_a_merger_is_seen_whatever_is_added_to_the_heads(rest):
    two = Attention([[[0.7]], [[0.416]]], [[0.059], [2.006]], **rest)
    found = compare(Attention([[[0.424]]], [[2.065]], **rest), two)
    assert [(x.head, x.merged_with) for x in found.unmatched] == [(0, 1)]
    assert found.matched[0].error < 1e-3

    (dropped,) = compare(Attention([[[0.416]]], [[2.006]], **rest), two).unmatched
    assert dropped.merged_with is None


def test_an_unlucky_circle_costs_no_accuracy(monkeypatch):
    from headwise.errors import Setback
    from headwise.learners import isolation

    def unlucky(g, *arguments):
        sizes.append(np.linalg.norm(g.q))
        if len(sizes) < 4:
            raise Setback("unlucky")
        return find_jumps(g, *arguments)

    sizes, find_jumps = [], isolation.find_jumps
    monkeypatch.setattr(isolation, "find_jumps", unlucky)
    parts = weights(60, 2, 0)
    assert worst(recover(oracle(parts, torch.float32), 60, rng=0), Attention(**parts)) < 1e-4


def test_heads_with_parallel_values_merge_at_their_weighted_mean():
    apart, merged = Attention([[[1.0]], [[1.001]]], [[-1], [1.5]]), Attention([[[1.003]]], [[0.5]])
    assert output_error(SimpleNamespace(model=merged), apart) < 1e-5
    found = compare(merged, apart)
    assert found.matched[0].error < 1e-12
    assert found.unmatched[0].effect < 1e-5
    assert compare(Attention([[[1.01]]], [[0.5]]), apart).matched[0].error > 5e-3


@pytest.mark.parametrize("offset", [0, 1.5])
def test_a_constant_in_float32_has_no_heads(offset):
    W, v = random_weights(4, 2, np.random.default_rng(0))
    model = recover(plain_attention(W, 0 * v, "float32", offset=offset), 4, rng=0).model
    assert (model.heads, model.offset) == (0, offset)


@pytest.mark.parametrize("method", [None, Fit()])
def test_outputs_recover_across_their_range_and_are_refused_past_it(method):
    W, v = random_weights(3, 2, np.random.default_rng(0))
    for size in (1e-99, 1e99):
        result = recover(plain_attention(W, size * v, float), 3, method=method, rng=0)
        assert_promises(result, Attention(W, size * v))
    constant = recover(plain_attention(W, 0 * v, float, offset=1e99), 3, method=method, rng=0).model
    assert (constant.heads, constant.offset) == (0, pytest.approx(1e99))
    for size in (1e-160, 1e160):
        with pytest.raises(OracleError, match="must be from 1e-100 to 1e"):
            recover(plain_attention(W, size * v, float), 3, method=method, rng=0)


MISTAKABLE = json.loads((DATA / "mistakable-layers.json").read_text())


@pytest.mark.parametrize("case", MISTAKABLE, ids=lambda case: case["name"])
def test_layers_in_which_a_fit_can_mistake_a_head(case):
    """Each once broke a promise. Those that the answers determine must be recovered."""
    dtype = "float32" if case["answers"] == "float32" else "float64"
    parts = {name: np.array(value, dtype) for name, value in case["weights"].items()}
    exact, limit = plain_attention(**parts, dtype=dtype), case["clip"] or np.inf
    noise, seed = np.random.default_rng(0), np.random.SeedSequence([case["seed"], 5000]).spawn(1)[0]
    target = coarsened(lambda X: exact(X.clip(-limit, limit)), case["answers"], noise)
    try:
        result = recover(target, parts["W"].shape[1], rng=seed)
    except RecoveryError:
        assert not case["returns"]
    else:
        assert_promises(result, Attention(**parts))
