from itertools import permutations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import oracle, weights

from headwise import Attention, compare, distance, equivalent

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
layers = st.builds(
    weights,
    dim=st.integers(1, 6),
    heads=st.integers(0, 4),
    seed=st.integers(0, 2**32),
    outputs=st.sampled_from([None, 1, 3]),
    extras=st.booleans(),
)


@quick
@given(layers, st.integers(1, 5))
def test_output_is_torchs(parts, length):
    X = np.random.default_rng(0).normal(size=(7, length, parts["W"].shape[1]))
    np.testing.assert_allclose(Attention(**parts)(X), oracle(parts)(X), atol=1e-12, strict=True)


@quick
@given(layers)
def test_canonical_form_ignores_order_splits_and_zero_heads(parts):
    W, v, bias = parts["W"], parts["v"], parts["query_bias"]
    disguised = parts | {
        "W": np.concatenate([W[::-1], W + 1, W]),
        "v": np.concatenate([v[::-1] / 2, 0 * v, v / 2]),
        "query_bias": np.concatenate([bias[::-1], bias, bias]),
    }
    a, b = Attention(**parts), Attention(**disguised)
    for name in parts:
        np.testing.assert_array_equal(getattr(a.canonical(), name), getattr(b.canonical(), name))
    assert distance(a, b) == 0
    assert equivalent(a, b, tol=0)


@quick
@given(st.integers(0, 2**32))
def test_distance_is_the_best_matching(seed):
    a, b = weights(2, 4, seed), weights(2, 4, seed + 1)
    best = min(
        max(np.abs(a[name][list(order)] - b[name]).max() for name in ("W", "v"))
        for order in permutations(range(4))
    )
    assert distance(Attention(**a), Attention(**b)) == best


@pytest.mark.parametrize("name", ["W", "v", "query_bias", "skip", "offset"])
def test_every_parameter_counts(name):
    parts = weights(4, 3, 0, extras=True)
    a, b = Attention(**parts), Attention(**parts | {name: parts[name] + 1e-6})
    assert distance(a, b) == pytest.approx(1e-6)
    assert not equivalent(a, b)
    assert equivalent(a, b, tol=1e-4)


def test_heads_that_differ_only_in_bias_stay_apart():
    model = Attention(np.ones((2, 2, 2)), np.eye(2), query_bias=np.eye(2))
    assert model.canonical().heads == 2


def test_canonical_tolerance():
    parts = weights(3, 3, 0)
    parts["W"][1] = parts["W"][0] + 1e-8
    parts["v"][2] *= 1e-8
    assert Attention(**parts).canonical().heads == 3
    np.testing.assert_allclose(Attention(**parts).canonical(1e-6).v, [parts["v"][:2].sum(axis=0)])


def test_a_flipped_pair_agrees_at_length_two_and_is_not_equivalent():
    parts = weights(3, 2, 0)
    parts["v"][1] = -parts["v"][0]
    a, b = Attention(parts["W"], parts["v"]), Attention(-parts["W"], -parts["v"])
    X = np.random.default_rng(0).normal(size=(20, 2, 3))
    np.testing.assert_allclose(a(X), b(X), atol=1e-14)
    assert not equivalent(a, b)


def test_compare_names_heads_and_weighs_the_unmatched():
    parts = weights(4, 3, 0)
    parts["v"][1] *= 1e-3
    fewer = Attention(1.01 * parts["W"][[2, 0]], parts["v"][[2, 0]])
    found = compare(fewer, Attention(**parts))
    assert [(m.a, m.b, m.v) for m in found.matched] == [(0, 2, 0), (1, 0, 0)]
    assert [m.W for m in found.matched] == pytest.approx([0.01, 0.01])
    (lone,) = found.unmatched
    assert (lone.model, lone.head) == ("b", 1)
    assert 1e-4 < lone.effect < 1e-2
    assert distance(fewer, Attention(**parts)) == np.inf


@pytest.mark.parametrize("rank", [None, 5])
def test_random_entries_have_variance_one_over_dim(rank):
    model = Attention.random(50, 20, rank=rank, rng=0)
    assert (model.W.var(), model.v.var()) == pytest.approx((1 / 50, 1 / 50), rel=0.15)
    assert set(np.linalg.matrix_rank(model.W)) == {rank or 50}


def test_a_model_cannot_be_changed_in_place():
    parts = weights(3, 2, 0)
    model = Attention(**parts)
    parts["W"][:] = 0
    assert model.W.all()
    with pytest.raises(ValueError, match="read-only"):
        model.skip[0] = 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"W": np.ones((3, 3))}, "W must have shape"),
        ({"v": np.ones((3, 3))}, r"v must have shape \(2, 3\)"),
        ({"query_bias": np.ones(3)}, "query_bias must have shape"),
        ({"skip": np.ones((3, 2))}, "skip must have shape"),
        ({"offset": np.nan}, "offset holds NaN"),
        ({"v": np.ones((2, 3)) * 1j}, "complex"),
        ({"v": [[1, 2, 3], [1]]}, "rectangular"),
    ],
)
def test_bad_parameters_are_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Attention(**weights(3, 2, 0) | change)


def test_models_of_different_sizes_are_not_compared():
    with pytest.raises(ValueError, match="dimensions"):
        distance(Attention.random(2, 1), Attention.random(3, 1))
