"""A model with its own weights put back by `substitute` must be the model that it was."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from hosts import KINDS, ROTARY, attention_in, block_in, forward, tiny

from headwise import Attention, from_torch, read_weights, recover, recover_from_block, substitute
from headwise.models.attention import unwrap, wrap

IDS = torch.tensor([[0, 0, 0, 3, 4, 5], [3, 8, 4, 5, 6, 7]])
MASK = (IDS > 0).long()


def truth(model, layer=0, **options):
    block = block_in(model.base_model, layer)
    return read_weights(block, **options)


def both_layers(model):
    """One layer's attention and the other's sublayer, in a host whose own are then of no use."""
    parts = truth(model, 0), truth(model, 1, part="sublayer")
    spoiled = substitute(model, parts[0])
    for parameter in attention_in(spoiled.base_model, 1).parameters():
        parameter.data.zero_()
    return substitute(spoiled, parts[1], layer=1)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)  # hosts' angles are float32


@pytest.mark.parametrize("kind", KINDS)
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
        ("bert", "gpt2", {"part": "sublayer"}, "before the attention .* and the host has"),
        ("gpt2", "gpt2", {"readout": np.ones(16)}, "maps 16 to 1"),
        ("qwen3", "llama", {}, "QK-norm"),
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
    with pytest.raises(ValueError, match="tol must be finite"):
        substitute(model, truth(model), tol=-1)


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


@pytest.mark.parametrize("groups", [2, 4])
def test_each_head_gets_its_own_mask_and_attention_map(groups):
    model = decoder(num_key_value_heads=groups, attn_implementation="eager")
    layer, steps = unwrap(truth(model)), torch.arange(6.0)
    copy = substitute(model, wrap(replace(layer, heads=[layer.heads[h] for h in (3, 1, 2, 0)])))
    mask = -(steps[:, None] - steps).abs() * steps[None, :4, None, None]
    found, expected = (x(IDS[1:], mask, output_attentions=True) for x in (copy, model))
    torch.testing.assert_close(found.attentions, expected.attentions)
    torch.testing.assert_close(found.logits, expected.logits)


def test_a_host_keeps_its_own_angles():
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 16}
    rope |= {"factor": 4.0, "short_factor": [1.0] * 3, "long_factor": [2.0] * 3}
    long, edited = decoder(max_position_embeddings=64, rope_parameters=rope), decoder()
    edited.config.rope_parameters["rope_theta"] = 10.0
    for model in (long, edited, decoder().bfloat16().float()):
        assert_same_logits(model, ids=IDS[1:].repeat(1, 4))
        assert_same_logits(model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("part", ["attention", "sublayer"])
def test_a_copy_in_a_blank_host_is_saved_and_loaded(kind, part, tmp_path):
    model, blank = tiny(kind).double(), tiny(kind).double()
    for name, parameter in attention_in(blank, 0).named_parameters():
        if part == "sublayer" or "Norm" not in name:
            parameter.data.zero_()
    layer = unwrap(truth(model, part=part))
    order = np.roll(np.arange(len(layer.heads)), 1)
    copy = substitute(blank, wrap(replace(layer, heads=[layer.heads[h] for h in order])))
    copy.save_pretrained(tmp_path)
    assert_close(forward(transformers.AutoModel.from_pretrained(tmp_path)), forward(model))


@pytest.mark.parametrize(
    ("kind", "changes", "part"),
    [
        ("llama", {}, "attention"),
        ("mistral", {"sliding_window": None}, "block"),
        ("qwen2", {}, "sublayer"),
        ("gpt_neox", {}, "sublayer"),
        ("gpt_neox", {"attention_bias": False}, "sublayer"),
        ("bert", {}, "sublayer"),
    ],
)
def test_a_recovered_layer_goes_back(kind, changes, part):
    model = tiny(kind, hidden_size=32, **changes)
    oracle = from_torch(block_in(model, 0), part=part)
    result = (recover_from_block if part == "block" else recover)(oracle, rng=0)
    ids = IDS[1:].repeat(1, 40)
    found, expected = substitute(model, result.model)(ids)[0], model(ids)[0]
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_heads_that_were_merged_or_dropped_go_back():
    model = tiny("gpt2").double()
    model.h[0].attn.c_attn.weight.data[:, :8] = model.h[0].attn.c_attn.bias.data[:8] = 0
    model.h[0].attn.c_proj.weight.data[12:] = 0
    merged = truth(model).canonical()
    assert merged.heads == 2
    assert_close(forward(substitute(model, merged)), forward(model))


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("llama", {"head_dim": 8}, "would change by .* width of 6"),
        ("llama", {"num_key_value_heads": 4}, "2 of them share their keys"),
        ("llama", {"rope_parameters": {"rope_theta": 5e3}}, "scores .* its own rotary angles"),
        ("llama", {"num_attention_heads": 8}, "has 8 heads, and the host 4"),
        ("llama", {"rms_norm_eps": 1e-4}, "norm's eps would change"),
        ("mistral", {}, "lacks biases"),
    ],
)
def test_a_model_that_the_hosts_shapes_cannot_hold_is_refused(kind, changes, message):
    with pytest.raises(ValueError, match=message):
        substitute(tiny(kind), truth(tiny("llama", **changes), part="sublayer"))


def test_a_skip_that_the_host_lacks_is_refused_unless_it_is_within_tol():
    true = truth(model := tiny("gpt2"))
    skipping = Attention(true.W, true.v, skip=np.eye(16) / 20)
    with pytest.raises(ValueError, match="its skip would change"):
        substitute(model, skipping)
    assert not torch.equal(forward(substitute(model, skipping, tol=0.5)), forward(model))


def test_a_hook_on_a_projection_is_not_applied_twice():
    model = tiny("llama").double()
    model.layers[0].self_attn.v_proj.register_forward_hook(lambda _, x, y: 2 * y)
    assert_close(forward(substitute(model, truth(model))), forward(model))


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


def test_a_rough_recovery_does_not_excuse_another_shape():
    model = tiny("llama", num_key_value_heads=4)
    rough = SimpleNamespace(model=truth(model), uncertainty=np.full(4, 0.25))
    assert_close(forward(substitute(model, rough)), forward(model))
    with pytest.raises(ValueError, match="share their keys"):
        substitute(tiny("llama", num_key_value_heads=1), rough)


def test_a_window_that_the_host_lacks_is_refused():
    with pytest.raises(ValueError, match="past 4 tokens, and the host's does not"):
        substitute(tiny("mistral"), truth(tiny("mistral", sliding_window=4)))


@pytest.mark.parametrize(
    ("dtype", "gain", "atol"), [("float", 1e-7, 1e-5), ("bfloat16", 3e-3, 0.05)]
)
def test_a_tiny_gain_costs_no_accuracy(dtype, gain, atol):
    model = getattr(tiny("gpt2"), dtype)()
    model.h[0].ln_1.weight.data[0] = gain
    found = forward(substitute(model, truth(model, part="sublayer")))
    torch.testing.assert_close(found, forward(model), rtol=0, atol=atol)


def test_a_block_that_is_used_twice_is_refused():
    model = tiny("gpt2")
    model.h[1] = model.h[0]
    with pytest.raises(ValueError, match="used twice"):
        substitute(model, truth(model))
