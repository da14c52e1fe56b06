"""A Hugging Face folder loads as it was saved, or the error names the cause."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headwise import FormatError, activations, from_pretrained, read_weights

SIZE = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2, "intermediate_size": 4}
X = np.random.default_rng(0).normal(size=(2, 4, 8))
SELF = "encoder.layer.0.attention.self"
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"


def saved(folder, fields=None, tensors=None, kind="bert", **options):
    """Save a tiny model, and then edit its files. A tensor of None is taken out."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=4, initializer_range=0.4, **SIZE)
    transformers.AutoModel.from_config(config).save_pretrained(folder, **options)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | (fields or {})))
    if tensors:
        file = folder / "model.safetensors"
        kept = {k: x.clone() for k, x in (load_file(file) | tensors).items() if x is not None}
        save_file(kept, file, {"format": "pt"})
    return folder


@pytest.mark.parametrize(
    ("fields", "tensors", "message"),
    [
        ({"position_embedding_type": "relative_key"}, {}, "position_embedding_type='relative_key'"),
        ({"attn_logit_softcapping": 30.0}, {}, "attn_logit_softcapping"),
        ({"quantization_config": {"quant_method": "mine"}}, {}, "quantised"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, {}, "code of its own"),
        ({"pruned_heads": {"0": [1]}}, {f"{SELF}.key.bias": torch.ones(4)}, "pruned heads"),
        ({"hidden_size": 12}, {}, r"does not match.*\(8,\), not \(12,\)"),
        ({"hidden_size": 100_000}, {}, "hidden size of 100,000"),
        ({"num_hidden_layers": 10**9}, {}, "1,000,000,000 layers"),
        ({"num_attention_heads": 0}, {}, "cannot be loaded"),
        ({"hidden_size": "wide"}, {}, "hidden_size"),
        ({}, {f"{SELF}.distance_embedding.weight": torch.ones(3, 4)}, "distance_embedding"),
        ({}, {f"bert.{SELF}.query.lora_A.weight": torch.ones(2, 8)}, "lora_A"),
        ({}, {"encoder.relative_attention_bias.weight": torch.ones(3, 2)}, "relative_attention"),
        ({}, {f"{SELF}.query.weight": torch.ones(8, 8, dtype=torch.int8)}, "saved as torch.int8"),
        ({}, {f"{SELF}.query.weight": None}, "lacks weights for .*query.weight"),
    ],
)
def test_what_would_not_load_as_saved_is_refused(tmp_path, fields, tensors, message):
    with pytest.raises(ValueError, match=message):
        from_pretrained(saved(tmp_path, fields, tensors))


@pytest.mark.parametrize(
    ("kind", "fields", "tensors"),
    [
        ("bert", {"position_embedding_type": "absolute", "pooler_num_attention_heads": 12}, {}),
        ("bert", {}, {"cls.predictions.bias": torch.ones(4), "pooler.dense.weight": None}),
        ("bert", {}, {"encoder.layer.1.attention.self.distance_embedding.weight": torch.ones(1)}),
        ("bert", {"dtype": "bfloat16"}, {}),  # which must not round weights saved in float32
        (
            "gpt2",
            {},
            {"h.0.attn.bias": torch.ones(1).bool(), "h.0.attn.masked_bias": torch.ones(1)},
        ),
        ("llama", {"rope_interleaved": True, "sliding_window": None}, {}),
    ],
)
def test_what_does_not_touch_the_layer_is_let_through(tmp_path, kind, fields, tensors):
    expected = read_weights(saved(tmp_path / "plain", kind=kind), positions="zero")(X)
    folder = saved(tmp_path / "edited", fields, tensors, kind)
    found = from_pretrained(folder, dtype="float64", positions="zero")(X)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_missing_weights_outside_the_block_are_not_made_up(tmp_path):
    table = {"encoder.relative_attention_bias.weight": None}
    with pytest.raises(ValueError, match=r"lacks weights for .*relative_attention_bias"):
        from_pretrained(saved(tmp_path / "a", {}, table, "mpnet"))
    with pytest.raises(ValueError, match="lacks weights for embed_tokens"):
        activations(saved(tmp_path / "b", {}, {"embed_tokens.weight": None}, "llama"), ["text"])


def test_an_attention_of_another_name_keeps_its_saved_type(tmp_path):
    exact = from_pretrained(saved(tmp_path / "a", kind="falcon"))(X)
    declared = from_pretrained(saved(tmp_path / "b", {"dtype": "bfloat16"}, kind="falcon"))
    assert np.array_equal(declared(X), exact)
    whole = {"h.0.self_attention.dense.weight": torch.ones(8, 8, dtype=torch.int8)}
    with pytest.raises(ValueError, match="is quantised"):
        from_pretrained(saved(tmp_path / "c", {}, whole, "falcon"))


def test_an_adapter_beside_the_base(tmp_path):
    (saved(tmp_path) / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    for function in (from_pretrained, read_weights):
        with pytest.raises(ValueError, match="adapter, such as LoRA"):
            function(tmp_path)


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin"])
def test_damaged_files(tmp_path, name):
    file = saved(tmp_path) / name
    if name.endswith(".bin"):
        torch.save(load_file(tmp_path / "model.safetensors"), file)
        (tmp_path / "model.safetensors").unlink()
    from_pretrained(tmp_path)
    for content, cause in [(file.read_bytes()[:-100], "cut off"), (POINTER, "Git LFS pointer")]:
        file.write_bytes(content)
        with pytest.raises(FormatError, match=f"{name} .*{cause}"):
            from_pretrained(tmp_path)


def test_shards(tmp_path):
    folder = saved(tmp_path / "shards", max_shard_size="10KB")
    with torch.device("meta"):
        found = from_pretrained(folder)(X)
    np.testing.assert_array_equal(found, from_pretrained(saved(tmp_path / "one"))(X))
    min(folder.glob("model-*")).unlink()
    with pytest.raises(OSError, match="model-00001"):
        from_pretrained(folder)


FREQUENCIES = "layers.0.self_attn.rotary_emb.inv_freq"


@pytest.mark.parametrize(
    ("harmless", "harmful", "message"),
    [
        (({"rope_interleaved": False}, {}), ({"use_rope": False}, {}), "use_rope"),
        (({"rotary_dim": None}, {}), ({"rotary_dim": 0}, {}), "rotary_dim"),
        (({"mine": {"alibi": False}}, {}), ({"mine": {"more": {"alibi": True}}}, {}), "alibi"),
        (
            ({}, {FREQUENCIES: torch.tensor([1, 0.01]).half()}),
            ({}, {FREQUENCIES: torch.tensor([1, 0.0101])}),
            "frequencies of its own",
        ),
    ],
)
def test_what_would_change_a_rotary_layer_unseen(harmless, harmful, message, tmp_path):
    def answers(name, *edits):
        return from_pretrained(saved(tmp_path / name, *edits, kind="llama"))(X)

    assert np.array_equal(answers("harmless", *harmless), answers("plain"))
    with pytest.raises(ValueError, match=message):
        answers("harmful", *harmful)


def test_a_network_that_runs_in_chunks_takes_every_length(tmp_path):
    plain, chunked = (
        from_pretrained(saved(tmp_path / str(n), {"chunk_size_feed_forward": n}), part="block")
        for n in (0, 3)
    )
    assert np.array_equal(chunked(X), plain(X))
