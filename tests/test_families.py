"""Each family, on a tiny random model in a folder, against the layer inside that model."""

import json

import numpy as np
import pytest
import torch
import transformers
from commands import run

from headwise import equivalent, from_pretrained, from_torch, read_weights, recover
from headwise.adapters.pretrained import PLACES

SIZE = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 9}
GROUPED = {"num_key_value_heads": 2, "head_dim": 6, "attention_bias": True}
OPTIONS = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "vit": {"image_size": 4, "patch_size": 2},
    "llama": GROUPED,
    "mistral": GROUPED,
    "qwen2": GROUPED,
}


def saved(kind, folder, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZE | OPTIONS.get(kind, {}) | changes)
    model = transformers.AutoModel.from_config(config).eval()
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder)
    return model.double()


@pytest.mark.parametrize("kind", PLACES)
def test_the_oracle_and_the_weights_are_the_layer_inside_the_model(kind, tmp_path):
    model, seen = saved(kind, tmp_path), {}
    attention = model.get_submodule(PLACES[kind].format(1))
    last = attention.output.dense if hasattr(attention, "self") else attention
    attention.register_forward_pre_hook(
        lambda _, args, named: seen.update(x=args[0] if args else named["hidden_states"]),
        with_kwargs=True,
    )
    last.register_forward_hook(lambda *call: seen.update(y=call[2][0].reshape(-1, 16)[-1]))
    inputs = {"input_ids": torch.tensor([[3, 4, 5, 6]])}
    if kind == "vit":
        inputs = {"pixel_values": torch.randn(1, 3, 4, 4).double()}
    if OPTIONS.get(kind) is GROUPED:
        inputs["position_ids"] = torch.zeros(1, 4, dtype=torch.long)
        inputs["attention_mask"] = torch.ones(1, 4, dtype=torch.long)
    with torch.no_grad():
        model(**inputs)

    target = from_pretrained(tmp_path, 1, dtype="float64", positions="zero")
    truth = read_weights(tmp_path, 1)
    for layer in (target, truth):
        np.testing.assert_allclose(layer(seen["x"].numpy())[0], seen["y"], atol=1e-12)
    assert equivalent(recover(target, rng=0).model, truth)


def test_a_rotary_layer_must_be_asked_for_at_position_zero(tmp_path):
    attention = saved("llama", tmp_path / "m").layers[0].self_attn
    with pytest.raises(ValueError, match='positions="zero"'):
        from_torch(attention)
    assert "--positions zero" in run(f"recover {tmp_path}/m", 2).stderr
    run(f"recover {tmp_path}/m --positions zero --layer 1 --seed 0 -o {tmp_path}/out")
    run(f"compare {tmp_path}/out {tmp_path}/m")


def test_an_unknown_family_lists_the_known_and_runs_no_code(tmp_path):
    config = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "mine.py").write_text("raise SystemExit('this must never run')")
    for function in (from_pretrained, read_weights):
        with pytest.raises(ValueError, match=r"'mine'\. Supported: bert, distilbert.*gpt2"):
            function(tmp_path)


def test_a_missing_folder(tmp_path):
    with pytest.raises(FileNotFoundError, match="no folder"):
        from_pretrained(tmp_path / "absent")
