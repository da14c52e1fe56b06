import numpy as np
import pytest
import torch
from reference import Counted, assert_promises, oracle, weights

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
