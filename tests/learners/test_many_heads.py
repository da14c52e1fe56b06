"""The search for each key alone, which takes over where the heads are too many to fit together."""

import numpy as np
import pytest
import torch
from hosts import tiny
from oracles import assert_promises

from headwise import compare, from_torch, read_weights, recover, recover_from_block
from headwise.learners.separation import keys


@pytest.fixture(autouse=True)
def few_together(monkeypatch):
    """So that small layers have too many heads."""
    monkeypatch.setattr(keys, "TOGETHER", 3)


def assert_recovered(module, part, **options):
    learn = recover_from_block if part == "block" else recover
    result = learn(from_torch(module, part=part), rng=0, **options)
    found = compare(result.model, truth := read_weights(module, part=part).canonical())
    assert len(found.matched) == result.model.heads == truth.heads
    assert max(match.error for match in found.matched) < 3e-3
    assert_promises(result, truth)


@pytest.mark.parametrize("part", ["attention", "sublayer", "block"])
def test_rotary_heads_that_share_their_keys(part):
    sizes = {"hidden_size": 64, "num_attention_heads": 8, "head_dim": 8, "num_key_value_heads": 4}
    block = tiny("llama", **sizes).layers[0]
    for matrix in block.self_attn.parameters():
        matrix.data *= 0.7
    assert_recovered(block, part, check_length=16)


@pytest.mark.parametrize("uniform", [False, True])
def test_plain_heads_from_short_tokens(uniform):
    torch.manual_seed(0)
    module = torch.nn.MultiheadAttention(64, 8)
    module.in_proj_weight.data[:8] *= not uniform
    assert_recovered(module, "attention", max_norm=np.sqrt(64))
