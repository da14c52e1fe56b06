"""Recovery and verification of attention with a norm, against torch's own modules."""

import numpy as np
import pytest
import torch
from oracles import (
    QUICK,
    TORCH_NORMS,
    Knows,
    Sublayer,
    assert_promises,
    assert_resumes,
    gap,
    oracle_of,
    randomised,
    spoiled,
    tokens,
)

from headwise import RecoveryError, recover, verify


def assert_same_function(model, module, tol):
    exact = oracle_of(module, torch.float64)
    for size in 1e-7, 1e-3, 1, 30, 1e4:
        X = tokens(model.dim, size)
        assert gap(model(X), exact(X)) < tol, size


@pytest.mark.parametrize(
    ("kind", "eps", "residual"),
    [("layer", 1e-5, True), ("layer", 1e-12, False), ("rms", 1e-6, False), ("rms", 1e-2, True)],
)
def test_a_norm_before(kind, eps, residual):
    module = Sublayer(kind, eps=eps, residual=residual)
    result = recover(oracle_of(module), 24, **QUICK)
    model = result.model
    assert (model.heads, model.norm.kind, model.norm.where) == (2, kind, "before")
    assert model.norm.eps == pytest.approx(eps, rel=1e-3, abs=0)
    np.testing.assert_allclose(model.skip, residual * np.eye(24), atol=1e-5)
    assert_same_function(model, module, 1e-3)
    assert f"{TORCH_NORMS[kind].__name__} before the attention" in repr(result)


@pytest.mark.parametrize("kind", TORCH_NORMS)
def test_a_norm_before_a_scalar_output(kind):
    module = Sublayer(kind, d=6)
    whole, readout = oracle_of(module, torch.float64), np.linspace(-1, 2, 6)
    model = recover(lambda X: whole(X) @ readout, 6, **QUICK).model
    assert (model.heads, model.norm.kind) == (2, kind)
    for size in 1e-3, 1, 100:
        assert gap(model(X := tokens(6, size)), whole(X) @ readout) < 1e-6


def test_a_norm_before_within_a_limit():
    whole, longest = oracle_of(module := Sublayer()), []

    def oracle(X):
        longest.append(np.linalg.norm(X, axis=2).max())
        return whole(X)

    model = recover(oracle, 24, max_norm=5, **QUICK).model
    assert max(longest) <= 5
    assert_same_function(model, module, 1e-3)


@pytest.mark.parametrize("kind", TORCH_NORMS)
@pytest.mark.parametrize(("dtype", "tol"), [(torch.float64, 1e-6), (torch.float32, 1e-2)])
@pytest.mark.parametrize("negative", [False, True])
def test_a_norm_after(kind, dtype, tol, negative):
    module = Sublayer(kind, "after", d=32)
    module.norm.weight.data[::3] *= -1 if negative else 1
    model = recover(oracle_of(module, dtype), 32, **QUICK).model
    assert (model.heads, model.norm.kind, model.norm.where) == (2, kind, "after")
    assert_same_function(model, module, tol)
    if kind == "layer":
        np.testing.assert_allclose(model.norm.bias, module.norm.bias.detach(), atol=tol)


@pytest.mark.parametrize("kind", TORCH_NORMS)
def test_a_uniform_head_under_a_norm_after(kind):
    module = Sublayer(kind, "after")
    module.attention.in_proj_weight.data[:12] = module.attention.in_proj_bias.data[:12] = 0
    result = recover(oracle_of(module), 24, **QUICK)
    assert sorted(W.any() for W in result.model.W) == [False, True]
    assert_promises(result, module.truth())
    assert_same_function(result.model, module, 1e-2)


def test_a_narrow_layer_under_a_norm_after_seldom_needs_a_second_attempt():
    layers = [
        randomised(Sublayer(kind, "after", d=32, heads=4), seed)
        for kind in TORCH_NORMS
        for seed in range(3)
    ]
    assert np.median([recover(oracle_of(x), 32, **QUICK).queries for x in layers]) < 12_000


def test_a_norm_after_within_a_limit_is_refused():
    with pytest.raises(RecoveryError, match="max_norm"):
        recover(oracle_of(Sublayer(where="after")), 24, max_norm=10, **QUICK)


@pytest.mark.parametrize("kind", TORCH_NORMS)
@pytest.mark.parametrize(("where", "eps"), [("before", 1e-12), ("before", 1e-5), ("after", 1e-4)])
def test_verify(kind, where, eps):
    oracle = oracle_of(module := Sublayer(kind, where, eps))
    assert verify(module.truth(), oracle, **QUICK).error < 1e-4
    for fault in "W", "gain", "eps":
        with pytest.raises(RecoveryError) as caught:
            verify(spoiled(module, fault).truth(), oracle, **QUICK)
        assert not caught.value.partial.verified


@pytest.mark.parametrize("other", [{"kind": "rms"}, {"where": "after"}, {"residual": False}])
def test_verify_rejects_another_structure(other):
    for one, two in (Sublayer(), Sublayer(**other)), (Sublayer(**other), Sublayer()):
        with pytest.raises(RecoveryError):
            verify(one.truth(), oracle_of(two), **QUICK)


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_learner_of_ones_own_is_checked(where):
    oracle = oracle_of(module := Sublayer(where=where))
    assert_same_function(
        recover(oracle, 24, method=Knows(module.truth()), **QUICK).model, module, 1e-6
    )
    with pytest.raises(RecoveryError):
        recover(oracle, 24, method=Knows(spoiled(module, "W").truth()), **QUICK)


@pytest.mark.parametrize("where", ["before", "after"])
def test_a_checkpoint_resumes(where, tmp_path):
    assert_resumes(recover, oracle_of(Sublayer(where=where)), 24, tmp_path / "answers")


@pytest.mark.parametrize("eps", [0, 1e-4, 3e-4])
def test_verify_eps_after(eps):
    with pytest.raises(RecoveryError, match="eps"):
        verify(
            Sublayer("layer", "after", eps, d=32).truth(),
            oracle_of(Sublayer("layer", "after", 1e-5, d=32)),
            **QUICK,
        )


def test_norm_after_with_a_large_eps():
    assert recover(oracle_of(Sublayer("layer", "after", 3e-3, d=32)), 32, **QUICK).model.heads == 2


def test_a_norm_after_in_half_precision_is_refused_for_its_noise():
    oracle = oracle_of(Sublayer("layer", "after", d=32), torch.bfloat16)
    with pytest.raises(RecoveryError, match="float32 or float64"):
        recover(oracle, 32, **QUICK)
