"""The attention half of a whole block, and the blocks that must be refused."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracles import (
    QUICK,
    Knows,
    Sublayer,
    assert_resumes,
    encoder_layer,
    gap,
    oracle_of,
    randomised,
    spoiled,
    tokens,
)
from torch import nn

from headwise import RecoveryError, compare, from_torch, load, recover, recover_from_block, verify
from headwise.learners.separation.slices import SliceFit
from headwise.parts.block.eps import find_eps

D = 32


def network():
    return randomised(nn.Sequential(nn.LayerNorm(D), nn.Linear(D, 64), nn.GELU(), nn.Linear(64, D)))


class Block(nn.Module):
    def __init__(self, first, parallel=False):
        super().__init__()
        self.first, self.network, self.parallel = first, network(), parallel

    def forward(self, x):
        h = self.first(x)
        return h + self.network(x if self.parallel else h)


class NanoHalf(nn.Module):
    """Causal attention written by hand, as in nanoGPT."""

    def __init__(self):
        super().__init__()
        self.ln, self.qkv, self.out = nn.LayerNorm(D), nn.Linear(D, 3 * D), nn.Linear(D, D)
        randomised(self)

    def forward(self, x):
        q, k, v = self.qkv(self.ln(x)).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
        weights = (q @ k.mT / 8**0.5).masked_fill(future, -torch.inf).softmax(-1)
        return x + self.out((weights @ v).transpose(1, 2).flatten(2))


def assert_is_half(model, half, tol):
    """What the model adds to the last token is what `half` adds, up to one constant."""
    X = np.vstack([tokens(D, size) for size in (1e-3, 1, 100)])
    found, expected = model(X) - X[:, -1], oracle_of(half, torch.float64)(X) - X[:, -1]
    assert gap(found - found.mean(axis=0), expected - expected.mean(axis=0)) < tol


@pytest.fixture(scope="module")
def recovered():
    return recover_from_block(oracle_of(Block(Sublayer(d=D))), D, **QUICK)


def test_an_encoder_layer():
    layer, half = encoder_layer(), Sublayer(d=D)
    half.norm, half.attention = layer.norm1, layer.self_attn
    model = recover_from_block(from_torch(layer), **QUICK).model
    assert (model.heads, model.norm.kind) == (2, "layer")
    assert model.norm.eps == pytest.approx(1e-5, rel=1e-3)
    assert_is_half(model, half, 1e-3)


def test_a_causal_block_written_by_hand():
    model = recover_from_block(oracle_of(Block(half := NanoHalf())), D, **QUICK).model
    assert model.heads == 4
    assert_is_half(model, half, 1e-3)


@pytest.mark.parametrize("seed", range(2))
def test_a_block_with_initial_weights_whose_heads_are_faint(seed):
    torch.manual_seed(seed)
    half = NanoHalf()
    for weight in half.qkv.weight, half.out.weight:
        nn.init.normal_(weight, std=0.02)
    model = recover_from_block(oracle_of(Block(half)), D, **QUICK).model
    assert model.heads == 4
    assert_is_half(model, half, 1e-5)
    query, key = half.qkv.weight.detach().unflatten(0, (3, 4, 8))[:2] * half.ln.weight.detach()
    W = (key - key.mean(2, True)).mT @ (query - query.mean(2, True)) / 8**0.5
    assert all(min(gap(found, x) for found in model.W) < 1e-2 for x in W.numpy())


@pytest.mark.parametrize(("kind", "eps"), [("layer", 1e-12), ("rms", 1e-6)])
def test_a_parallel_block(kind, eps):
    half = Sublayer(kind, eps=eps, d=D)
    model = recover_from_block(oracle_of(Block(half, parallel=True)), D, **QUICK).model
    assert (model.heads, model.norm.kind) == (2, kind)
    assert model.norm.eps == pytest.approx(eps, rel=1e-3, abs=0)
    assert_is_half(model, half, 1e-3)


@pytest.mark.parametrize("sign", [1, -1])
def test_heads_that_score_one_spike_far_from_all_other_tokens(sign):
    """Large weights on one coordinate make a head seek or shun the spikes that use it."""
    half = Sublayer(d=D)
    with torch.no_grad():
        half.attention.in_proj_weight[[0, D], 5] = torch.tensor([5.0, 5.0 * sign])
    model = recover_from_block(oracle_of(Block(half)), D, **QUICK).model
    assert max(match.error for match in compare(model, half.truth()).matched) < 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_a_head_that_attends_uniformly_gets_no_scores_from_float64(seed):
    half = Sublayer(d=D)
    with torch.no_grad():
        half.attention.in_proj_weight[: D // 2] = half.attention.in_proj_bias[: D // 2] = 0
    oracle = oracle_of(Block(half), torch.float64)
    model = recover_from_block(oracle, D, **QUICK | {"rng": seed}, max_queries=15_000).model
    assert [W.any() for W in model.W].count(False) == 1
    assert_is_half(model, half, 1e-9)


def test_a_first_slice_that_miscounts_the_heads_leaves_no_error_in_eps(monkeypatch):
    """In GPT-2's first block that happens by itself, on some seeds."""

    def miscounting(g, soft, rough, known=None):
        norm, fit = find_eps(g, soft, rough, known)
        if known:
            return norm, fit
        return replace(norm, eps=1.0002 * norm.eps), SliceFit(fit.data, fit.keys[1:])

    monkeypatch.setattr("headwise.parts.block.eps.find_eps", miscounting)
    model = recover_from_block(oracle_of(Block(Sublayer(d=D))), D, **QUICK).model
    assert model.heads == 2
    assert model.norm.eps == pytest.approx(1e-5, rel=5e-5)


def test_half_precision():
    half = Sublayer(d=D)
    model = recover_from_block(oracle_of(Block(half), torch.float16), D, **QUICK).model
    assert model.heads == 2
    assert_is_half(model, half, 5e-2)


def test_the_caveats_are_printed_and_saved(recovered, tmp_path):
    recovered.model.save(path := tmp_path / "half.safetensors")
    for text in repr(recovered), recovered._repr_html_(), repr(load(path)):
        assert "feed-forward network and the constant offset were not recovered" in text
    assert "The check covered" in repr(recovered)
    assert_is_half(load(path), Sublayer(d=D), 1e-3)


@pytest.mark.parametrize("parallel", [False, True])
def test_recover_points_to_recover_from_block(parallel):
    with pytest.raises(RecoveryError, match="recover_from_block"):
        recover(oracle_of(Block(Sublayer(d=D), parallel)), D, **QUICK)


def test_a_post_norm_block_is_refused():
    with pytest.raises(RecoveryError, match="post-norm block"):
        recover(oracle_of(encoder_layer(norm_first=False)), D, **QUICK)


@pytest.mark.parametrize("function", [recover, recover_from_block])
def test_a_stack_is_refused(function):
    with pytest.raises(RecoveryError, match="stack of blocks"):
        function(oracle_of(nn.Sequential(encoder_layer(), encoder_layer(seed=1))), D, **QUICK)


def limited(limit):
    """An oracle for a block, and the keywords that go with it."""
    whole = oracle_of(encoder_layer())

    def raising(X):
        if np.abs(X).max() > 1000:
            raise ValueError("too large")
        return whole(X)

    return {
        "clamps": (lambda X: whole(X.clip(-100, 100)), {}),
        "raises": (raising, {}),
        "max_norm": (whole, {"max_norm": 100}),
    }[limit]


@pytest.mark.parametrize("limit", ["clamps", "raises", "max_norm"])
def test_a_block_that_limits_its_inputs_is_refused(limit):
    oracle, options = limited(limit)
    with pytest.raises(RecoveryError, match="limits its inputs"):
        recover_from_block(oracle, D, **options, **QUICK)


def test_verify(recovered):
    half = Sublayer(d=D)
    assert verify(recovered.model, oracle_of(Block(half)), rng=1, check_length=32).verified
    for fault in "W", "gain", "eps":
        with pytest.raises(RecoveryError):
            verify(recovered.model, oracle_of(Block(spoiled(half, fault))), **QUICK)


def test_verify_does_not_take_a_half_for_more_than_it_is(recovered):
    half = Sublayer(d=D)
    with pytest.raises(RecoveryError, match="whole pre-norm block"):
        verify(half.truth(), oracle_of(Block(half)), **QUICK)
    with pytest.raises(RecoveryError, match="stack of blocks"):
        verify(recovered.model, oracle_of(nn.Sequential(Block(half), encoder_layer())), **QUICK)


def test_a_learner_of_ones_own_is_checked():
    oracle = oracle_of(Block(half := Sublayer(d=D)))
    result = recover_from_block(oracle, D, method=Knows(half.truth()), **QUICK)
    assert "were not recovered" in repr(result)
    with pytest.raises(RecoveryError):
        recover_from_block(oracle, D, method=Knows(spoiled(half, "W").truth()), **QUICK)


def test_a_checkpoint_resumes(tmp_path):
    assert_resumes(recover_from_block, oracle_of(Block(Sublayer(d=D))), D, tmp_path / "answers")


def message_of(function, oracle, **options):
    with pytest.raises(RecoveryError) as caught:
        function(oracle, D, **QUICK, **options)
    return str(caught.value)


@pytest.mark.parametrize("rounded", [np.float32, lambda y: y.round(4)])
def test_rounded_block_is_no_stack(rounded):
    exact = oracle_of(encoder_layer(), torch.float64)
    assert (
        recover_from_block(lambda X: rounded(exact(X)), D, rng=1, check_length=32).model.heads == 2
    )


def test_eps_outside_the_root_is_no_stack():
    half = Sublayer(d=D)
    half.norm.forward = lambda x: (x - x.mean(-1, True)) / (x.std(-1, keepdim=True) + 1e-6)
    assert "stack" not in message_of(recover, oracle_of(half))


def test_bfloat16_stack_is_named():
    stack = nn.Sequential(encoder_layer(), encoder_layer(seed=1))
    assert "stack" in message_of(recover, oracle_of(stack, torch.bfloat16))


def test_post_norm_block_is_named():
    assert "post-norm block" in message_of(recover_from_block, oracle_of(encoder_layer(False)))


@pytest.mark.parametrize("limit", ["clamps", "max_norm"])
def test_recover_names_a_limited_block(limit):
    oracle, options = limited(limit)
    assert "limits its inputs" in message_of(recover, oracle, **options)


def test_clamp_below_the_spike():
    whole = oracle_of(Block(Sublayer(d=D)))
    assert "limits its inputs" in message_of(recover_from_block, lambda X: whole(X.clip(-1e4, 1e4)))


@pytest.mark.parametrize("c", [1e9, 1e15])
def test_clamp_above_a_spike(c):
    whole = oracle_of(Block(Sublayer(d=D)))
    assert recover_from_block(lambda X: whole(X.clip(-c, c)), D, **QUICK).model.heads == 2


def test_clamped_norm_after_is_no_block():
    whole = oracle_of(Sublayer("layer", "after", d=D))
    assert "post-norm block" not in message_of(recover, lambda X: whole(X.clip(-1e4, 1e4)))


@pytest.mark.parametrize("budget", [1000, 3000])
def test_a_spent_budget_gives_a_lower_bound(recovered, budget):
    message = message_of(recover_from_block, oracle_of(Block(Sublayer(d=D))), max_queries=budget)
    assert budget < int(re.search(r"needs at least (\d+)", message)[1]) <= recovered.queries


@pytest.mark.parametrize("scaled", [slice(None), slice(5, 6)], ids=["all", "one"])
def test_a_scaled_residual_is_refused(scaled):
    block, change = Block(NanoHalf()).eval(), torch.zeros(D)
    change[scaled] = -0.02
    model = recover_from_block(from_torch(block), D, rng=0).model
    block.first.register_forward_hook(lambda _, x, y: y + change * x[0])
    with pytest.raises(RecoveryError, match=r"residual is not the identity, but off by 2\.0e-02"):
        verify(model, from_torch(block), rng=0)
