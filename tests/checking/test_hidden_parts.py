"""Parts of a layer that spikes, a residual or rounding can hide, on plain NumPy oracles."""

import numpy as np
import pytest
from commands import run_json
from scipy.special import softmax

from headwise import Attention, Norm, RecoveryError, recover, recover_from_block, verify

D, WIDTH = 16, 4


def same(x):
    return x


def normed(x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)


def parts(seed):
    """An attention, which a second block may share but for its output, and a network."""
    Q, K, V, O1, O2, A, B = np.random.default_rng(seed).normal(0, D**-0.5, (7, D, D))

    def attention(q, X, second=False, qk=same):
        q = (q @ Q).reshape(len(X), -1, WIDTH)
        k, v = ((X @ M).reshape(*X.shape[:2], -1, WIDTH) for M in (K, V))
        shares = softmax(np.einsum("bhw,bnhw->bnh", qk(q), qk(k)) / 2, axis=1)
        return np.einsum("bnh,bnhw->bhw", shares, v).reshape(len(X), D) @ (O2 if second else O1)

    return attention, lambda x: np.tanh(normed(x) @ A) @ B


def block(seed, qk=same, output=same, parallel=False):
    attention, network = parts(seed)

    def answer(X):
        h = X[:, -1] + output(attention(normed(X[:, -1]), normed(X), qk=qk))
        return h + network(X[:, -1] if parallel else h)

    return answer


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("parallel", [False, True])
def test_one_block_passes_beside_ordinary_tokens(seed, parallel):
    assert recover_from_block(block(seed, parallel=parallel), D, rng=0).model.heads == 4


def two_blocks(seed, strength):
    (attention, network), first = parts(seed), block(seed)

    def both(X):
        h = first(X)
        h = h + strength * attention(normed(h), normed(X), second=True)
        return h + network(h)

    return both


@pytest.mark.parametrize(("seed", "strength"), [(0, 1), (1, 1), (0, 1e-2)])
def test_two_blocks_that_share_keys_and_values_are_not_one(seed, strength):
    with pytest.raises(RecoveryError, match="beside ordinary last tokens"):
        recover_from_block(two_blocks(seed, strength), D, rng=0)


def test_a_second_block_within_the_tolerance_counts_in_the_error():
    assert 1e-8 < recover_from_block(two_blocks(0, 1e-6), D, rng=0).error < 1e-5


@pytest.mark.parametrize("entry", [recover, recover_from_block])
@pytest.mark.parametrize("qk", [same, normed])
@pytest.mark.parametrize("seed", range(4))
def test_a_block_with_its_norm_on_the_output_alone_is_named(entry, qk, seed):
    attention, network = parts(seed)

    def answer(X):
        h = X[:, -1] + normed(attention(X[:, -1], X, qk=qk))
        return h + network(h)

    with pytest.raises(RecoveryError, match="attention's output, as in OLMo 2"):
        entry(answer, D, rng=0)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("variant", "cause"),
    [({"qk": normed}, "norm on queries and keys"), ({"output": normed}, "attention's output")],
)
def test_a_norm_inside_a_block_is_named(variant, cause, seed):
    with pytest.raises(RecoveryError, match=cause):
        recover_from_block(block(seed, **variant), D, rng=0)


def test_a_block_that_fails_for_another_reason_is_not_blamed_on_a_norm():
    with pytest.raises(RecoveryError, match="cause is unknown"):
        recover_from_block(block(0, output=lambda x: x + np.sin(x) / 2), D, rng=0)


def test_positions_before_a_block_are_named():
    table, target = np.random.default_rng(0).normal(0, 0.3, (300, D)), block(0)
    with pytest.raises(RecoveryError, match="table of positions"):
        recover_from_block(lambda X: target(X + table[: X.shape[1]]), D, rng=0)


@pytest.mark.parametrize(("skip", "offset"), [(1e7, 0), (0, 1e7)])
def test_a_model_with_no_heads_fails_however_large_the_rest_is(skip, offset):
    attention, _ = parts(0)
    rest = {"skip": skip * np.eye(D), "offset": np.full(D, offset)}
    headless = Attention(np.zeros((0, D, D)), np.zeros((0, D, D)), **rest)
    assert verify(headless, lambda X: headless(X), rng=0).verified
    with pytest.raises(RecoveryError):
        verify(headless, lambda X: headless(X) + attention(X[:, -1], X), rng=0)
    assert recover(lambda X: headless(X), D, rng=0).model.heads == 0


@pytest.mark.parametrize(
    ("norm", "offset", "size", "dtype"),
    [
        (Norm("layer", "after"), 0, 1e-4, "f4"),
        (Norm("rms", "after"), 0, 1e-8, "f8"),
        (Norm("layer"), 10, 1e-3, "f4"),
        (None, 0, 0.02, "f2"),
    ],
)
def test_no_part_lets_a_model_with_no_heads_pass(norm, offset, size, dtype):
    q, k, v, o = np.random.default_rng(0).normal(0, 0.25, (4, D, D))
    rest = {"norm": norm, "residual": True, "o_bias": offset * (-1) ** np.arange(D)}
    true, headless = (Attention.from_qkv(q, k, v, x * o, 4, **rest) for x in (size, 0))
    assert verify(true, lambda X: true(X).astype(dtype), rng=0).verified
    with pytest.raises(RecoveryError, match="of what the heads add"):
        verify(headless, lambda X: true(X).astype(dtype), rng=0)


@pytest.mark.parametrize("seed", range(4))
def test_a_norm_after_in_half_precision_is_not_taken_for_one_before(seed):
    q, k, v, o = np.random.default_rng(0).normal(0, 0.25, (4, D, D))
    true = Attention.from_qkv(q, k, v, o / 50, 4, norm=Norm("layer", "after"), residual=True)
    with pytest.raises(RecoveryError, match=r"norm after its residual.*float32"):
        recover(lambda X: true(X).astype("f2"), D, rng=seed)


@pytest.mark.parametrize(("skip", "offset"), [(1e12, 0), (0, 1e12)])
def test_compare_misses_no_head_however_large_the_rest_is(skip, offset, tmp_path):
    W, v = np.random.default_rng(0).normal(0, 0.3, (2, 2, D, D))
    rest = {"skip": skip * np.eye(D), "offset": np.full(D, offset)}
    for heads in range(3):
        Attention(W[:heads], v[:heads], **rest).save(tmp_path / str(heads))
    for heads in range(3):
        found = run_json(f"compare {tmp_path / str(heads)} {tmp_path / '2'}", status=heads < 2)
        assert [x["share"] > 0.3 for x in found["unmatched"]] == [True] * (2 - heads)
