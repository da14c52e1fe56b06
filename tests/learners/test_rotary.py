"""Heads with rotary positions, and their recovery."""

import numpy as np
import pytest
import torch
import transformers
from hosts import tiny
from oracles import QUICK, assert_resumes, gap, tokens
from scipy.linalg import block_diag
from scipy.special import softmax

from headwise import (
    Attention,
    Norm,
    RecoveryError,
    from_torch,
    read_weights,
    recover,
    recover_from_block,
    substitute,
    verify,
)
from headwise.models.folding import with_norm
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.rotary import Rotary


def rotating_head(rng, d=5):
    rotary = Rotary(rng.normal(size=(d + 1, 6)), rng.normal(size=(6, d + 1)), np.array([1, 0.1, 0]))
    return rotary.head(Matrix(rng.normal(size=(d, d))))


def by_definition(rotary, distance):
    c, s = np.cos(distance * rotary.angles), np.sin(distance * rotary.angles)
    turn = block_diag(*np.array([[c, -s], [s, c]]).transpose(2, 0, 1))
    return rotary.key @ turn @ rotary.query


def test_weights_follow_the_definition():
    rng = np.random.default_rng(0)
    head, x = rotating_head(rng), rng.normal(0, 0.3, (7, 5))
    ones = np.column_stack([x, np.ones(7)])
    scores = [ones[i] @ by_definition(head.rotary, 6 - i) @ ones[-1] for i in range(7)]
    np.testing.assert_allclose(head.weights(x[None])[0], softmax(scores), rtol=1e-12)
    for distance, plain in (0, head), (9, head.at_distance(9)):
        expected = by_definition(head.rotary, distance)[:-1]
        np.testing.assert_allclose(plain.scoring(), expected, atol=1e-13)


@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_norm_before_folds_into_the_factors(kind):
    rng = np.random.default_rng(1)
    layer = Layer((rotating_head(rng),), np.zeros((5, 5)), rng.normal(size=5))
    norm = Norm(kind, "before", 0.01, *rng.normal(0, 0.3, (2, 5)))
    X = rng.normal(size=(4, 6, 5))
    np.testing.assert_allclose(with_norm(layer, norm)(X), layer(norm(X)), atol=1e-12)


D, WIDTH, ANGLES = 32, 8, 100.0 ** -(np.arange(4) / 4)


def weights(kv_heads=2, biases=True, **changes):
    """Two heads, under the names that `Attention.from_qkv` takes."""
    rng, inner, shared = np.random.default_rng(0), 2 * WIDTH, kv_heads * WIDTH
    shapes = {"q": (inner, D), "k": (shared, D), "v": (shared, D), "o": (D, inner)}
    found = {name: rng.normal(0, D**-0.5, shape) for name, shape in shapes.items()}
    found |= {f"{name}_bias": biases * rng.normal(0, 0.5, shapes[name][0]) for name in shapes}
    return found | {"heads": 2, "angles": ANGLES, "pairing": "halves"} | changes


def rotary_oracle(w, window=np.inf, slope=0.0):
    """Turns every query and key by its own position, and rounds the answers to float32."""
    planes = np.arange(len(w["angles"]))
    a, b = (
        (planes, planes + len(planes)) if w["pairing"] == "halves" else (2 * planes, 2 * planes + 1)
    )

    def oracle(X):
        batch, n, _ = X.shape
        q, k, v = ((X @ w[x].T + w[f"{x}_bias"]).reshape(batch, n, -1, WIDTH) for x in "qkv")
        turn = np.arange(n)[:, None, None] * w["angles"]
        cos, sin = np.cos(turn), np.sin(turn)
        for x in q, k:
            x[..., a], x[..., b] = (
                x[..., a] * cos - x[..., b] * sin,
                x[..., a] * sin + x[..., b] * cos,
            )
        distance = np.arange(n)[::-1, None]
        scores = np.sum(q[:, -1:] * k, axis=3) / np.sqrt(WIDTH) - slope * distance
        shares = softmax(np.where(distance < window, scores, -np.inf), axis=1)
        mixed = np.sum(shares[..., None] * v, axis=1).reshape(batch, -1)
        return (mixed @ w["o"].T + w["o_bias"]).astype(np.float32)

    return oracle


def assert_agrees(model, oracle, longest):
    for length in 1, 2, 7, longest:
        assert gap(model(X := tokens(D, 1, length)), oracle(X)) < 1e-3, length


@pytest.mark.parametrize(
    "options",
    [
        {"biases": False},
        {"pairing": "adjacent"},
        {"angles": ANGLES[:2]},
        {"kv_heads": 1},
    ],
    ids=["halves", "adjacent", "partial", "grouped"],
)
def test_recovery(options):
    oracle = rotary_oracle(w := weights(**options))
    result = recover(oracle, D, **QUICK)
    assert (result.model.heads, result.checked_length) == (2, 32)
    assert_agrees(result.model, oracle, 32)
    for angles in result.model.angles:
        np.testing.assert_allclose(angles[: len(w["angles"])], w["angles"], atol=1e-4)
    assert "rotary" in repr(result)


def test_every_distance_of_the_default_length():
    result = recover(oracle := rotary_oracle(weights()), D, rng=0)
    assert result.checked_length == 256
    assert_agrees(result.model, oracle, 256)


@pytest.mark.parametrize(("longest", "options"), [(16, {"max_length": 16}), (32, {})])
def test_short_sequences_only(longest, options):
    whole, sent = rotary_oracle(weights()), []

    def oracle(X):
        sent.append(X.shape[1])
        if X.shape[1] > longest:
            raise ValueError("too long")
        return whole(X)

    result = recover(oracle, D, rng=0, **options)
    assert result.checked_length == longest
    assert max(sent) <= options.get("max_length", 256)
    assert_agrees(result.model, whole, longest)


def test_a_sliding_window_is_refused_and_can_be_kept_within():
    oracle = rotary_oracle(weights(), window=20)
    with pytest.raises(RecoveryError, match=r"sliding window.*max_length=20"):
        recover(oracle, D, rng=0, check_length=64)
    assert_agrees(recover(oracle, D, rng=0, max_length=20).model, oracle, 20)


def test_alibi_is_refused():
    with pytest.raises(RecoveryError, match="ALiBi"):
        recover(rotary_oracle(weights(angles=ANGLES[:0]), slope=0.25), D, **QUICK)
    with pytest.raises(RecoveryError):
        recover(rotary_oracle(weights(), slope=0.25), D, **QUICK)


def test_verify_accepts_the_truth():
    assert verify(Attention.from_qkv(**weights()), rotary_oracle(weights()), rng=0).error < 1e-5


@pytest.mark.parametrize(
    "wrong",
    [
        {"q": 1.1 * weights()["q"]},
        {"angles": ANGLES * [1.02, 1, 1, 1]},
        {"angles": ANGLES * [1, 1, 1, 1.05]},
        {"angles": -ANGLES},
        {"angles": None},
        {"pairing": "adjacent"},
        {"k_bias": 0.8 * weights()["k_bias"]},
    ],
    ids=["W", "fast angle", "slow angle", "backwards", "no angles", "pairing", "key bias"],
)
def test_verify_rejects(wrong):
    with pytest.raises(RecoveryError):
        verify(Attention.from_qkv(**weights(**wrong)), rotary_oracle(weights()), rng=0)


def layer_norm(x):
    return (x - x.mean(axis=-1, keepdims=True)) / np.sqrt(x.var(axis=-1, keepdims=True) + 1e-5)


@pytest.mark.parametrize("where", ["before", "after"])
def test_verify_with_a_norm(where):
    inner = rotary_oracle(weights())

    def oracle(X):
        y = X[:, -1] + inner(layer_norm(X) if where == "before" else X)
        return (y if where == "before" else layer_norm(y)).astype(np.float32)

    def model(**changes):
        return Attention.from_qkv(**weights(**changes), norm=Norm("layer", where), residual=True)

    assert verify(model(), oracle, rng=0).error < 1e-5
    for wrong in {"angles": ANGLES * [1, 1, 1, 1.05]}, {"k_bias": 0.8 * weights()["k_bias"]}:
        with pytest.raises(RecoveryError):
            verify(model(**wrong), oracle, rng=0)


def test_verify_in_a_block():
    block = host("llama").model.layers[0]
    truth = read_weights(block, part="block")
    assert verify(truth, from_torch(block), **QUICK).error < 1e-4
    block.self_attn.k_proj.bias.data *= 0.5
    with pytest.raises(RecoveryError):
        verify(truth, from_torch(block), **QUICK)


def test_a_checkpoint_resumes(tmp_path):
    assert_resumes(recover, rotary_oracle(weights()), D, tmp_path / "answers")


def host(kind):
    sizes = {"hidden_size": D} | ({} if kind == "gpt_neox" else {"head_dim": WIDTH})
    model = tiny(kind, transformers.AutoModelForCausalLM, **sizes).float()
    for name, parameter in model.named_parameters():
        gain = "norm" in name and name.endswith("weight")
        parameter.data = gain + 0.6 * parameter.data
    return model


def test_position_zero_marks_the_result():
    oracle = from_torch(host("llama").model.layers[0], part="attention", positions="zero")
    result = recover(oracle, **QUICK)
    assert result.model.angles is None
    assert "position 0" in repr(result)


@pytest.mark.parametrize(
    ("kind", "part"), [("llama", "attention"), ("qwen2", "sublayer"), ("gpt_neox", "attention")]
)
@torch.no_grad()
def test_a_recovered_copy_takes_the_layers_place(kind, part):
    model = host(kind)
    result = recover(from_torch(model.base_model.layers[0], part=part), **QUICK)
    ids = torch.randint(9, (2, 32), generator=torch.Generator().manual_seed(0))
    assert gap(substitute(model, result)(ids).logits.numpy(), model(ids).logits.numpy()) < 1e-3


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_a_whole_block(kind):
    block = host(kind).base_model.layers[0]
    model = recover_from_block(from_torch(block), **QUICK).model
    X = tokens(D, 1, 32)
    found, expected = model(X) - X[:, -1], from_torch(block, part="sublayer")(X) - X[:, -1]
    assert gap(found - found.mean(axis=0), expected - expected.mean(axis=0)) < 3e-3


def test_rotation_under_a_norm_after_is_refused_by_name():
    inner = rotary_oracle(weights())
    with pytest.raises(RecoveryError, match="not recovered under such a norm"):
        recover(lambda X: layer_norm(X[:, -1] + inner(X)), 32, rng=0)
