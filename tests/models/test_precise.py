import copy
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest
from mpmath import mp
from oracles import DATA, long_twins, mp_oracle, oracle, weights

from headwise import Attention, distance, distinguish, equivalent, load, verify

X = np.random.default_rng(0).normal(size=(4, 5, 3))
TWINS = long_twins(weights(3, 2, 0, extras=True), "1e-60", 100) | {"query_bias": np.ones((2, 3))}


@pytest.mark.parametrize("order", [[0], [0, 1], [0, 1, 1, 1], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize("heads", [0, 3])
def test_the_oracle_has_its_digits(order, heads):
    parts = weights(3, heads, 0, extras=True)
    precise = Attention(**parts).oracle(digits=120)
    for _ in range(2):  # the second time from the cache
        answers = precise(X[:, order])
        assert isinstance(answers[0], mp.mpf)
        assert np.abs(answers - mp_oracle(parts, 140)(X[:, order])).max() < 1e-119


def test_the_oracle_for_vectors():
    parts = weights(3, 2, 0, outputs=2, extras=True)
    answers = copy.deepcopy(Attention(**parts).oracle(40))(X)
    np.testing.assert_allclose(answers.astype(float), oracle(parts)(X), atol=1e-14)


def test_a_long_model_keeps_its_digits_at_mpmaths_default_precision():
    model = Attention(**TWINS)
    assert (mp.dps, model.digits, model.W.dtype) == (15, 100, object)
    assert np.abs(model(X) - mp_oracle(TWINS, 120)(X)).max() < 1e-99
    assert (model.canonical().heads, model.canonical(1e-50).heads) == (2, 1)
    doubled = {name: np.concatenate([TWINS[name]] * 2) for name in ("W", "query_bias")}
    halves = np.concatenate([TWINS["v"] / 2] * 2)
    assert distance(model, Attention(**TWINS | doubled | {"v": halves})) == 0
    assert verify(model.canonical(1e-50), mp_oracle(TWINS, 100), rng=0).error < 1e-55


@pytest.mark.parametrize("number", [Fraction(1, 3), Decimal(1) / 3])
def test_other_long_numbers_are_not_cut_to_floats(number):
    with mp.workdps(50):
        assert abs(Attention([[[number]]], [[1]]).W[0, 0, 0] * 3 - 1) < 1e-27


def test_long_models_are_saved_whole(tmp_path):
    model = Attention(**TWINS)
    model.save(tmp_path / "model")
    again = load(tmp_path / "model")
    assert again.digits == model.digits
    for name in TWINS:
        assert np.all(getattr(again, name) == TWINS[name])


def test_version_2_opens():
    model = load(DATA / "attention-v2.safetensors")
    with mp.workdps(50):
        assert model.W.tolist() == [[[+mp.pi]]]
        assert (model.v[0, 0], model.offset, model.digits) == (-mp.sqrt(2) / 2**900, 0, 50)


@pytest.mark.parametrize("seed", range(5))
def test_three_tokens_tell_apart_the_pair_that_two_cannot(seed):
    parts = weights(3, 2, seed)
    parts["v"][1] = -parts["v"][0]
    flipped = parts | {"W": -parts["W"], "v": -parts["v"]}
    x = distinguish(Attention(**parts), Attention(**flipped))
    assert x.shape == (3, 3)
    assert abs(oracle(parts)(x[None]) - oracle(flipped)(x[None])) > 1e-2
    assert abs(oracle(parts)(x[None, 1:]) - oracle(flipped)(x[None, 1:])) < 1e-12
    assert distinguish(Attention(**parts), Attention(**parts).canonical()) is None


def test_a_witness_for_a_difference_that_floats_cannot_hold():
    merged = TWINS | {"W": TWINS["W"][[0, 0]]}
    a, b = Attention(**TWINS), Attention(**merged)
    assert equivalent(a, b)
    x = distinguish(a, b, tol=0)[None]
    assert abs(mp_oracle(TWINS, 100)(x)[0] - mp_oracle(merged, 100)(x)[0]) > 1e-62
