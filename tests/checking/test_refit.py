"""Errors that a least-squares fit of a large layer would leave where they are."""

import numpy as np
import pytest
from oracles import assert_promises, low_rank, oracle

from headwise import Attention, RecoveryError, verify
from headwise.least_squares.matrix_free import refined
from headwise.models.attention import unwrap
from headwise.probing import probe
from headwise.recovery.call import started

D = 20


def plain(seed=0):
    parts = low_rank(2, 6, seed, D)
    return parts | {"query_bias": 0 * parts["query_bias"], "skip": 0 * parts["skip"]}


def noisy(parts):
    exact, rng = oracle(parts), np.random.default_rng(0)
    return lambda X: rng.normal(exact(X).numpy(), 1e-4)


def verified(model, parts):
    return verify(Attention(**model), noisy(parts), max_norm=D**0.5, rng=0)


def test_twins_whose_scores_are_too_far_apart_and_values_too_near():
    parts = plain()
    (W, gap), (v, other) = parts["W"], parts["v"]
    parts["W"] = np.stack([W, W + 2e-3 * gap])
    wrong = {"W": np.stack([W, W + 1e-2 * gap]), "v": np.stack([v + 0.8 * other, 0.2 * other])}
    with pytest.raises(RecoveryError, match="head"):
        verified(parts | wrong, parts)


def test_a_faint_head_given_as_uniform_beside_a_sharp_one_that_is_slightly_off():
    parts = plain()
    parts["W"] *= np.array([2e-3, 2e3])[:, None, None]
    off = parts["W"][1] + 3 * plain(1)["W"][1]
    result = verified(parts | {"W": np.stack([0 * off, off])}, parts)
    assert_promises(result, Attention(**parts))


def test_a_split_head_is_joined_again():
    parts = plain()
    (W, other), (v, rest), change = parts["W"], parts["v"], 0.1 * plain(1)["W"][0]
    split = Attention([W + change, W - change, other], [v / 2, v / 2, rest])
    with started("attention", noisy(parts), D, {"max_norm": D**0.5, "rng": 0}) as run:
        layer, _ = refined(unwrap(split), *probe(run.gateway.access, run.rng), run.rng, prune=True)
    assert len(layer.heads) == 2


def test_two_faint_heads_are_not_passed_as_one_uniform_head():
    parts = plain()
    parts["W"] *= np.array([1e-3, 0.05])[:, None, None]
    merged = {"W": np.zeros((1, D, D)), "v": parts["v"].sum(0)[None], "query_bias": None}
    with pytest.raises(RecoveryError, match="head 0"):
        verified(parts | merged, parts)
