import numpy as np
import pytest
import torch
from oracles import Counted, assert_promises, oracle, weights

from headwise import Attention, OracleError, RecoveryError, compare, verify


def test_the_true_model_passes():
    parts = weights(8, 4, 0, extras=True)
    counted = Counted(oracle(parts, torch.float32))
    result = verify(Attention(**parts), counted, rng=0)
    assert result.verified
    assert result.error < 1e-5
    assert result.uncertainty.max() < 1e-5
    assert result.queries == counted.queries
    assert result.queries_by_stage["learn"] == 0


def missing_head(parts):
    return parts | {name: parts[name][1:] for name in ("W", "v", "query_bias")}


def flipped_pair(parts):
    parts["v"][1] = -parts["v"][0]
    signs = np.array([-1, -1, 1, 1])[:, None]
    return parts | {"W": signs[..., None] * parts["W"], "v": signs * parts["v"]}


def invented_head(parts):
    parts["v"][0] = 0
    return parts | {"v": parts["v"] + 1e-13}


def unrelated(parts):
    return weights(8, 4, 99)


@pytest.mark.parametrize("fault", [missing_head, flipped_pair, invented_head, unrelated])
@pytest.mark.parametrize("seed", range(3))
def test_a_wrong_model_is_rejected(fault, seed):
    parts = weights(8, 4, seed)
    wrong = Attention(**fault(parts))
    with pytest.raises(RecoveryError, match="does not pass") as caught:
        verify(wrong, oracle(parts), rng=seed)
    assert not caught.value.partial.verified


def one_entry(parts, rng):
    parts["W"][0, 1, 2] += 1e-7


def all_scores(parts, rng):
    parts["W"][0] *= 1 + 1e-7


def bias(parts, rng):
    parts["query_bias"][0] += 1e-7 * rng.normal(size=8)


def traded_values(parts, rng):
    parts["v"][:2] += 1e-7 * np.outer([1, -1], rng.normal(size=8))


def traded_scores(parts, rng):
    parts["W"][:2] += 1e-7 * np.multiply.outer([1, -1], rng.normal(size=(8, 8)))


def traded_sizes(parts, rng):
    parts["W"][:2] += 1e-7 * np.multiply.outer([1, -1], parts["W"][0])


@pytest.mark.parametrize(
    "nudge", [one_entry, all_scores, bias, traded_values, traded_scores, traded_sizes]
)
@pytest.mark.parametrize("apart", [1, 1e-3])
@pytest.mark.parametrize("seed", range(4))
def test_uncertainty_covers_a_planted_error(nudge, apart, seed):
    """Also between twin heads, where the errors all but cancel on ordinary inputs."""
    parts = weights(8, 4, seed)
    parts["W"][1] = parts["W"][0] + apart * parts["W"][1]
    parts["v"][1] = parts["v"][0]
    truth, target = Attention(**parts), oracle(parts)
    nudge(parts, np.random.default_rng(seed + 100))
    result = verify(Attention(**parts), target, rng=seed)
    assert_promises(result, truth)
    worst = max(compare(result.model, truth).matched, key=lambda match: match.error)
    assert result.uncertainty[worst.a] < 30 * worst.error / apart


@pytest.mark.parametrize("strong", ["W", "query_bias"])
@pytest.mark.parametrize("seed", range(20))
def test_uncertainty_covers_the_size_of_a_strong_heads_scores(strong, seed):
    parts = weights(8, 2, seed, extras=True)
    parts[strong][0] *= 100
    truth, target = Attention(**parts), oracle(parts)
    for name in ("W", "query_bias"):
        parts[name][0] *= 1 + 1e-8
    assert_promises(verify(Attention(**parts), target, rng=seed + 100), truth)


def test_a_model_of_another_shape():
    with pytest.raises(OracleError, match="2 outputs, and the model 1"):
        verify(Attention.random(3, 2), oracle(weights(3, 2, 0, outputs=2)))
    with pytest.raises(ValueError, match="dim"):
        verify(Attention.random(3, 2), Attention.random(4, 2))


def weak_head_missed(parts):
    parts["v"][0] *= 1e-5
    return missing_head(parts)


def singular_value_dropped(parts):
    left, sizes, right = np.linalg.svd(parts["W"][0])
    parts["W"][0] = left * np.append(sizes[:-1], 1e-5 * sizes[0]) @ right
    return parts | {"W": np.array([left * np.append(sizes[:-1], 0) @ right, *parts["W"][1:]])}


def entry_off(parts):
    W = parts["W"].copy()
    W[0, 1, 2] += 1e-4
    return parts | {"W": W}


def twins_merged(parts):
    parts["W"][1] = parts["W"][0] + 1e-3 * parts["W"][1]
    merged = missing_head(parts)
    return merged | {"v": np.array([parts["v"][:2].sum(axis=0), *parts["v"][2:]])}


@pytest.mark.parametrize(
    ("fault", "dim"),
    [
        (weak_head_missed, 8),
        (flipped_pair, 8),
        (singular_value_dropped, 8),
        (entry_off, 64),
        (twins_merged, 8),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(3))
def test_a_subtle_fault_is_rejected_at_a_tol_that_the_truth_meets(fault, dim, dtype, seed):
    parts = weights(dim, 4, seed)
    wrong, target = Attention(**fault(parts)), oracle(parts, dtype)
    try:
        tol = 1.5 * verify(Attention(**parts), target, rng=seed).error
    except RecoveryError as unsure:  # of a head that float32 barely shows
        tol = 1.5 * unsure.partial.error
    with pytest.raises(RecoveryError, match="outputs are off"):
        verify(wrong, target, tol=tol, rng=seed)


@pytest.mark.parametrize("seed", range(5))
def test_a_layer_norm_is_not_taken_for_noise(seed):
    target = oracle(weights(8, 4, seed))
    with pytest.raises(RecoveryError, match="LayerNorm"):
        verify(
            Attention.random(8, 4, rng=seed),
            lambda X: target(X / np.sqrt(X.var(axis=2, keepdims=True) + 1e-5)),
            rng=seed,
        )


@pytest.mark.parametrize(("clip", "max_norm"), [(2, None), (np.inf, 4)])
def test_on_limited_inputs(clip, max_norm):
    parts = weights(4, 2, 0, extras=True)
    truth, target = Attention(**parts), oracle(parts)
    counted = Counted(lambda X: target(X.clip(-clip, clip)))
    parts["W"][0, 1, 2] += 1e-7
    result = verify(Attention(**parts), counted, max_norm=max_norm, rng=0)
    assert_promises(result, truth)
    assert result.queries_by_stage["learn"] == 0
    assert counted.largest_norm <= (max_norm or np.inf)
    with pytest.raises(RecoveryError, match="does not pass"):
        verify(Attention(**missing_head(parts)), counted, max_norm=max_norm, rng=0)


@pytest.mark.parametrize("max_norm", [None, 5])
@pytest.mark.parametrize("offset", [1e4, 1e6])
@pytest.mark.parametrize("part", ["skip", "offset"])
def test_a_large_offset_hides_no_wrong_part(part, offset, max_norm):
    parts = weights(3, 2, 0) | {"skip": np.zeros(3), "offset": offset}
    target, options = oracle(parts, torch.float32), {"rng": 0, "max_norm": max_norm}
    assert verify(Attention(**parts), target, **options).verified
    with pytest.raises(RecoveryError, match="does not pass"):
        verify(Attention(**parts | {part: parts[part] + 0.5}), target, **options)
