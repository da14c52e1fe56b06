"""Each family, on a tiny random model in a folder, against the layer inside that model."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from families import FAMILIES, row, small_model
from hosts import KINDS, ROTARY, attention_in, forward, saved
from safetensors.torch import load_file, save_file

from headwise import equivalent, from_pretrained, from_torch, read_weights, recover


@pytest.mark.parametrize("kind", KINDS)
def test_the_oracle_and_the_weights_are_the_layer_inside_the_model(kind, tmp_path):
    model, seen = saved(kind, tmp_path), {}
    attention = attention_in(model, 1)
    last = attention.output.dense if hasattr(attention, "self") else attention
    attention.register_forward_pre_hook(
        lambda _, args, named: seen.update(x=args[0] if args else named["hidden_states"]),
        with_kwargs=True,
    )
    last.register_forward_hook(lambda *call: seen.update(y=call[2][0].reshape(-1, 16)[-1]))
    zeros = torch.zeros(1, 5, dtype=torch.long)
    forward(model, **{"position_ids": zeros, "attention_mask": zeros + 1} if kind in ROTARY else {})

    target = from_pretrained(tmp_path, 1, dtype="float64", positions="zero")
    truth = read_weights(tmp_path, 1, positions="zero")
    for layer in (target, truth):
        np.testing.assert_allclose(layer(seen["x"].numpy())[0], seen["y"], atol=1e-12)
    assert equivalent(recover(target, rng=0).model, truth)


def test_an_unknown_family_is_refused_and_runs_no_code(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit('this must never run')")
    for function in (from_pretrained, read_weights):
        with pytest.raises(ValueError, match="'mine', which transformers does not ship"):
            function(tmp_path)


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        from_pretrained(tmp_path / "absent")


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_equals_its_host_or_is_refused_as_the_docs_say(name):
    page = Path(__file__).parents[2] / "docs/families.md"
    assert row(name) in page.read_text(encoding="utf-8").splitlines()


def test_only_the_layer_asked_for_is_read(tmp_path):
    """Another layer's weights have the wrong size, which transformers would report."""
    small_model("llama").save_pretrained(tmp_path)
    expected, file = read_weights(tmp_path, 1), tmp_path / "model.safetensors"
    tensors = {key: x.clone() for key, x in load_file(file).items()}
    tensors["layers.0.self_attn.q_proj.weight"] = torch.ones(3)
    save_file(tensors, file, {"format": "pt"})
    assert equivalent(read_weights(tmp_path, 1), expected)
    with pytest.raises(ValueError, match="does not match its weights"):
        read_weights(tmp_path, 0)


def test_a_tower_that_the_model_lacks(tmp_path):
    small_model("clip").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no 'audio' tower, only: text, vision"):
        from_pretrained(tmp_path, tower="audio")


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_layer_takes_more_tokens_than_its_model_has_positions(kind):
    model = small_model(kind, max_position_embeddings=4)
    X, attention = np.random.default_rng(0).normal(size=(2, 9, 32)), attention_in(model, 0)
    truth = read_weights(attention).to_torch(causal=kind == "gpt2")
    found = from_torch(attention, dtype="float64").every_position()(X)
    np.testing.assert_allclose(found, truth(torch.tensor(X)).detach(), atol=1e-10)
