"""A model with its own weights put back by `substitute` must be the model that it was."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from hosts import ROTARY, forward, tiny

from headwise import from_torch, read_weights, recover, substitute
from headwise.adapters.pretrained import PLACES, block_path
from headwise.models.attention import unwrap, wrap

IDS = torch.tensor([[0, 0, 0, 3, 4, 5], [3, 8, 4, 5, 6, 7]])
MASK = (IDS > 0).long()


def truth(model, layer=0, **options):
    block = model.base_model.get_submodule(block_path(model.config.model_type, layer))
    return read_weights(block, **options)


def both_layers(model):
    """One layer's attention and the other's sublayer, in a host whose own are then of no use."""
    parts = truth(model, 0), truth(model, 1, part="sublayer")
    spoiled = substitute(model, parts[0])
    for parameter in spoiled.base_model.get_submodule(
        PLACES[model.config.model_type].format(1)
    ).parameters():
        parameter.data.zero_()
    return substitute(spoiled, parts[1], layer=1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)  # hosts' angles are float32


@pytest.mark.parametrize("kind", PLACES)
def test_every_family(kind):
    model = tiny(kind).double()
    padded = {"attention_mask": torch.tensor([[1, 0, 1, 1, 1]])}
    expected = forward(model), forward(model, **padded)
    copy = both_layers(model)
    assert_close((forward(copy), forward(copy, **padded)), expected)
    other = substitute(model, truth(model, 1))
    assert (forward(other) - expected[0]).abs().max() > 1e-3
    assert torch.equal(forward(model), expected[0])


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
@pytest.mark.parametrize("kind", ["gpt2", "bert", *ROTARY])
def test_generation_with_padding_and_with_each_cache(kind, kernel):
    changes = {"mistral": {"sliding_window": 9}, "bert": {"is_decoder": True}}.get(kind, {})
    model = tiny(kind, transformers.AutoModelForCausalLM, **changes).float()
    model.set_attn_implementation(kernel)
    copy = both_layers(model)

    def logits(model, rows, **options):
        fixed = {"eos_token_id": None, "pad_token_id": 0, "output_logits": True}
        inputs = {"input_ids": IDS[rows], "attention_mask": MASK[rows], "max_new_tokens": 6}
        return model.generate(**inputs | fixed | options, return_dict_in_generate=True).logits

    for rows in (slice(None), slice(1, 2)):
        expected = logits(model, rows)
        for options in ({}, {"use_cache": False}, {"cache_implementation": "static"}):
            torch.testing.assert_close(logits(copy, rows, **options), expected, rtol=0, atol=1e-5)


def test_a_recovery_goes_into_a_host_in_half_precision():
    model = tiny("gpt2")
    result = recover(from_torch(model.h[0].attn, dtype="float64"), rng=0)
    found = forward(substitute(model.bfloat16(), result))
    torch.testing.assert_close(found, forward(model), rtol=0, atol=0.05)


def test_a_norm_before_without_the_residual():
    model = tiny("gpt2").double()
    inner = replace(unwrap(truth(model, part="sublayer")), skip=np.zeros((16, 16)))
    assert_close(forward(substitute(model, wrap(inner))), forward(model))


def test_a_blocks_half_fits_only_a_host_without_an_offset():
    model = tiny("mistral").double()
    assert_close(forward(substitute(model, truth(model, part="block"))), forward(model))
    for model in map(tiny, ["gpt2", "qwen2"]):
        with pytest.raises(ValueError, match="lacks the attention's constant offset"):
            substitute(model, truth(model, part="block"))


@pytest.mark.parametrize(
    ("host", "source", "options", "message"),
    [
        ("llama", "llama", {"positions": "zero"}, "holds at position 0"),
        ("gpt2", "llama", {}, "the host has none"),
        ("bert", "gpt2", {"part": "sublayer"}, "norm before the attention, and the host"),
        ("gpt2", "gpt2", {"readout": np.ones(16)}, "maps 16 to 1"),
        ("qwen3", "llama", {}, "Qwen3 normalises"),
    ],
)
def test_a_model_that_does_not_fit_is_refused(host, source, options, message):
    with pytest.raises(ValueError, match=message):
        substitute(tiny(host), truth(tiny(source), **options))


def test_bad_arguments():
    model = tiny("gpt2")
    with pytest.raises(ValueError, match="layers 0 to 1, not 2"):
        substitute(model, truth(model), layer=2)
    with pytest.raises(TypeError, match="expected a Hugging Face model"):
        substitute(model.h[0], truth(model))
    with pytest.raises(TypeError, match=r"expected a headwise\.Attention"):
        substitute(model, "layer.safetensors")
    with pytest.raises(ValueError, match="only another sublayer"):
        substitute(substitute(model, truth(model, part="sublayer")), truth(model))


def decoder(kind="llama", **changes):
    return tiny(kind, transformers.AutoModelForCausalLM, **changes)


@torch.no_grad()
def assert_same_logits(model, layer=0, ids=IDS[1:], **inputs):
    found = substitute(model, truth(model, layer), layer)(ids, **inputs).logits
    torch.testing.assert_close(found, model(ids, **inputs).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_decoder_that_is_made_bidirectional(kind):
    assert_same_logits(decoder(kind, is_causal=False))
    assert_same_logits(decoder(kind), is_causal=False)


def test_a_layer_keeps_its_own_cache_when_an_earlier_one_was_removed():
    model = decoder(num_hidden_layers=3)
    del model.model.layers[0]
    assert_same_logits(model, layer=1)


def test_masks_are_added_and_must_be_the_same_for_every_head():
    model, steps = decoder(), torch.arange(6.0)
    mask = -0.3 * (steps[:, None] - steps).abs().expand(1, 4, 6, 6)
    assert_same_logits(model, attention_mask=mask)
    with pytest.raises(ValueError, match="mask that differs by head"):
        assert_same_logits(model, attention_mask=mask * steps[:4, None, None])


def test_a_host_whose_angles_have_changed_is_refused():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rope |= {"factor": 4.0, "short_factor": [1.0] * 3, "long_factor": [2.0] * 3}
    long, edited = decoder(max_position_embeddings=64, rope_parameters=rope), decoder()
    edited.config.rope_parameters["rope_theta"] = 10.0
    assert_same_logits(long)
    for model in (long, edited, decoder().bfloat16().float()):
        with pytest.raises(ValueError, match="rotary angles are not those"):
            assert_same_logits(model, ids=IDS[1:].repeat(1, 4))


def test_a_rotary_host_that_was_loaded_in_half_precision(tmp_path):
    decoder().save_pretrained(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path, dtype="bfloat16")
    ids = IDS[1:].repeat(1, 100)
    found = substitute(model, truth(model))(ids)[0]
    torch.testing.assert_close(found, model(ids)[0], rtol=0, atol=0.05)


def test_a_static_cache_that_is_laid_out_ahead():
    model, options = decoder(), {"cache_implementation": "static", "prefill_chunk_size": 4}
    texts = [x.generate(IDS[1:], max_new_tokens=4, **options) for x in (model, both_layers(model))]
    assert torch.equal(*texts)


def test_attention_weights_are_refused():
    with pytest.raises(ValueError, match="output_attentions"):
        assert_same_logits(decoder(attn_implementation="eager"), output_attentions=True)


def test_attention_weights_are_refused_by_the_copys_own_config():
    model = decoder(attn_implementation="eager")
    copy = substitute(model, truth(model))
    copy.config.output_attentions = True
    with pytest.raises(ValueError, match="output_attentions"):
        copy(IDS)
