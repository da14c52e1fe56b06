"""Rotary layers at their real positions, against the same layer inside its model."""

import json

import numpy as np
import pytest
import torch
import transformers
from hosts import ROTARY, SIZE, attention_in, saved, tiny, watch

from headwise import from_pretrained, from_torch, load, read_weights

X = np.random.default_rng(0).normal(size=(2, 40, 16))
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16}
TYPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "llama3": ORIGINAL | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": ORIGINAL,
}
BY_LENGTH = {
    "dynamic": {"factor": 4.0},
    "longrope": ORIGINAL | {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 3.0, 4.0]},
}


def rope(kind, name):
    partial = {"partial_rotary_factor": 0.5} if kind == "gpt_neox" else {}
    fields = {"rope_type": name, "rope_theta": 100.0} | partial | (TYPES | BY_LENGTH)[name]
    return {"rope_parameters": fields, "max_position_embeddings": 16 if name == "dynamic" else 64}


@torch.no_grad()
def inside(model, tokens=X):
    """The first attention module, its tokens and its last output."""
    attention = attention_in(model, 0)
    seen = watch(attention)
    model(inputs_embeds=torch.tensor(tokens, dtype=model.dtype))
    return attention, seen["x"], seen["y"]


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kind in ("llama", "gpt_neox") for name in TYPES]
    + [("qwen2", "yarn"), ("mistral", "default")],
)
def test_real_positions(kind, name, tmp_path):
    attention, x, expected = inside(saved(kind, tmp_path, **rope(kind, name)))
    oracle, truth = from_pretrained(tmp_path, dtype="float64"), read_weights(tmp_path)
    np.testing.assert_allclose(oracle(x), expected, atol=1e-6)  # the model's angles are float32
    for other in (truth, from_torch(attention)):
        np.testing.assert_allclose(other(x), oracle(x), rtol=0, atol=1e-12)
    assert not oracle.at_position_zero
    assert bool(truth.caveats) == (kind == "mistral")  # whose window is 4,096 tokens


@pytest.mark.parametrize("name", BY_LENGTH)
def test_angles_that_depend_on_the_length_do_not_depend_on_earlier_calls(name):
    oracle = from_torch(tiny("llama", **rope("llama", name)).layers[0].self_attn, dtype="float64")
    for n in (40, 25, 7):
        _, x, expected = inside(tiny("llama", **rope("llama", name)), X[:, :n])
        np.testing.assert_allclose(oracle(x), expected, atol=1e-5)


def test_a_narrow_copy_keeps_its_angles_in_float32(tmp_path):
    saved("llama", tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.float16)
    _, x, expected = inside(model)
    np.testing.assert_array_equal(from_pretrained(tmp_path, dtype="float16")(x), expected)


def test_a_window_keeps_its_positions():
    attention, x, expected = inside(tiny("mistral", sliding_window=12))
    np.testing.assert_allclose(from_torch(attention)(x), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 16}),
        ("qwen2", {"sliding_window": 16, "use_sliding_window": True, "max_window_layers": 0}),
        *[("llama", rope("llama", name)) for name in BY_LENGTH],
    ],
)
def test_weights_answer_only_as_far_as_they_are_the_layer(kind, changes, tmp_path):
    inside(model := tiny(kind, **changes))  # a long call may leave other angles behind
    read_weights(model.layers[0].self_attn).save(tmp_path / "model")
    truth, (_, x, expected) = load(tmp_path / "model"), inside(tiny(kind, **changes), X[:, :16])
    np.testing.assert_allclose(truth(x), expected, atol=1e-5)
    for function in (truth, truth.to_torch()):
        with pytest.raises(ValueError, match=r"17 tokens are too many.* past 16 tokens"):
            function(torch.tensor(X[:, :17]))


@pytest.mark.parametrize("window", [9, 100])
def test_a_window_that_a_hook_adds_is_refused(window):
    attention = tiny("gpt2").h[0].attn
    attention.register_forward_pre_hook(lambda _, x: (x[0][:, -window:].contiguous(),))
    with pytest.raises(ValueError, match="window of its own"):
        read_weights(attention)


@pytest.mark.parametrize("change", ["removed", "swapped", "bidirectional"])
def test_the_window_is_the_one_that_the_host_applies(change):
    window = {"sliding_window": 10, "use_sliding_window": True, "max_window_layers": 1}
    model = tiny("qwen2", **window, use_cache=False)
    if change == "bidirectional":
        model = tiny("mistral", sliding_window=10, is_causal=False)
    else:
        model.layers = model.layers[1:] if change == "removed" else model.layers[::-1]
    attention, x, expected = inside(model)
    np.testing.assert_allclose(from_torch(attention)(x), expected, atol=1e-6)
    n = 11 if change == "bidirectional" else 40
    _, x, expected = inside(model, X[:, :n])
    np.testing.assert_allclose(read_weights(attention)(x), expected, atol=1e-6)


def test_a_host_with_an_embedding_of_its_own_is_refused():
    model = tiny("llama")
    model.rotary_emb = torch.nn.Sequential(model.rotary_emb)
    with pytest.raises(ValueError, match="cannot be run as its model runs it: Sequential"):
        from_torch(model.layers[0])


@pytest.mark.parametrize("change", ["edit", "cast", "window"])
def test_a_host_that_was_changed_after_loading_is_followed(change):
    model = tiny("qwen2", sliding_window=99, use_sliding_window=True, max_window_layers=0)
    if change == "edit":
        model.config.rope_parameters["rope_theta"] = 10.0
    elif change == "window":
        model.config.sliding_window = 20
    attention, x, expected = inside(model.bfloat16().float() if change == "cast" else model)
    np.testing.assert_allclose(from_torch(attention)(x), expected, atol=1e-6)
    if change == "window":
        assert "past 20 tokens" in read_weights(attention).caveats[0]
    else:
        np.testing.assert_allclose(read_weights(attention)(x), expected, atol=1e-6)


@pytest.mark.parametrize("kind", [*ROTARY, "gpt2"])
def test_position_zero_is_marked_on_rotary_layers_only(kind):
    attention = attention_in(tiny(kind), 0)
    truth = read_weights(attention, positions="zero")
    assert from_torch(attention, positions="zero").at_position_zero == (kind in ROTARY)
    assert ("position 0" in " ".join(truth.caveats)) == (kind in ROTARY)
    np.testing.assert_allclose(truth.W, read_weights(attention).W, atol=1e-14)


@pytest.mark.parametrize("function", [from_torch, read_weights])
def test_yarn_is_refused_at_position_zero(function):
    with pytest.raises(ValueError, match="'yarn', which rescale"):
        function(tiny("llama", **rope("llama", "yarn")).layers[0].self_attn, positions="zero")


@pytest.mark.parametrize("field", [{"rope_interleaved": True}, {"rotary_dim": 2}])
def test_a_rotary_field_that_would_be_ignored_is_refused(field, tmp_path):
    saved("llama", tmp_path)
    file = tmp_path / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | field))
    with pytest.raises(ValueError, match=f"sets {next(iter(field))}"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("kind", "place", "feature"),
    [
        ("qwen3", "layers.0.self_attn", "normalises each head's query and key"),
        ("gemma2", "layers.0", "soft-capping"),
        ("t5", "encoder.block.0.layer.0.SelfAttention", "relative position bias"),
    ],
)
def test_a_layer_outside_the_formula_is_an_oracle_without_weights(kind, place, feature, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **SIZE, num_key_value_heads=2, head_dim=4)
    (model := transformers.AutoModel.from_config(config)).save_pretrained(tmp_path)
    for target in from_pretrained(tmp_path), from_torch(module := model.get_submodule(place)):
        assert target(X).shape == (2, 16)
    for source in tmp_path, module:
        with pytest.raises(ValueError, match=feature):
            read_weights(source)
