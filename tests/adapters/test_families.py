"""Each family, on a tiny random model in a folder, against the layer inside that model."""

import json

import numpy as np
import pytest
import torch
from hosts import KINDS, ROTARY, attention_in, forward, saved

from headwise import equivalent, from_pretrained, read_weights, recover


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
