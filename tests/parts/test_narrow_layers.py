"""Norms, rotary positions and blocks on tokens of only a few entries."""

import deployed_kinds
import numpy as np
import pytest
from oracles import QUICK, assert_promises

from headwise import Attention, Norm, RecoveryError, compare, recover, recover_from_block
from headwise.errors import Setback
from headwise.learners.separation.slices import Keys
from headwise.learners.separation.values import find_values
from headwise.models.matrix import Matrix
from headwise.parts.block import heads as blocks


def drawn(monkeypatch, size, place, seed):
    monkeypatch.setattr(deployed_kinds, "SIZES", [size])
    monkeypatch.setattr(deployed_kinds, "PLACES", [place])
    monkeypatch.setattr(deployed_kinds, "SCALES", {"even": [1]})
    return deployed_kinds.deployed_layer(float, np.random.default_rng(seed))[1:]


@pytest.mark.parametrize("seed", range(4))
def test_a_norm_after_whose_noise_is_at_the_floor_of_float64(seed):
    q, k, v, o = np.random.default_rng(seed).normal(size=(4, 8, 8)) / np.sqrt(8)
    truth = Attention.from_qkv(q, k, v, o, heads=2, norm=Norm("layer", "after"), residual=True)
    assert_promises(recover(lambda X: truth(X), 8, **QUICK), truth)


@pytest.mark.parametrize("place", ["rotary alone", "after", "block"])
@pytest.mark.parametrize("size", [(6, 1), (7, 1)])
def test_fewer_than_eight_entries_are_enough(monkeypatch, size, place):
    oracle, truth = drawn(monkeypatch, size, place, 0)
    result = (recover_from_block if place == "block" else recover)(oracle, truth.dim, **QUICK)
    assert result.model.heads == 1
    assert max(x.error for x in compare(result.model, truth, max_distance=31).matched) < 1e-4


def test_keys_that_fill_the_tokens_end_the_attempt():
    with pytest.raises(Setback, match="no direction free"):
        find_values(None, Keys(np.eye(3), np.zeros(3)), 1)


def test_values_that_a_block_cannot_tell_apart_are_refused_by_name(monkeypatch):
    monkeypatch.setattr(blocks, "find_values", lambda *_: [Matrix(np.zeros((6, 6)))])
    with pytest.raises(RecoveryError, match="too few outputs"):
        recover_from_block(drawn(monkeypatch, (6, 1), "block", 0)[0], 6, **QUICK)
