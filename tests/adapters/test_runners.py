"""Sublayers and whole blocks, against what the same block computes inside its model."""

import pickle

import numpy as np
import pytest
import torch
from hosts import KINDS, POST_NORM, ROTARY, block_in, forward, saved, tiny, watch
from safetensors.torch import load_file, save_file
from torch import nn

from headwise import from_pretrained, from_torch, read_weights

X = np.random.default_rng(0).normal(size=(3, 5, 16))
# The post-norm families' first norms, whose output is the sublayer's.
NORMS = dict.fromkeys(POST_NORM, "attention.output.LayerNorm") | {"distilbert": "sa_layer_norm"}


def assert_close(found, expected, tolerance=1e-11):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", KINDS)
def test_each_part_is_the_one_inside_the_model(kind, tmp_path):
    model = saved(kind, tmp_path)
    place = f"{KINDS[kind].blocks}.1.{KINDS[kind].attention}"
    module = model.get_submodule(place.rpartition(".")[0])
    block, inner = watch(module), watch(model.get_submodule(place))
    after = watch(module.get_submodule(NORMS[kind])) if kind in NORMS else None
    forward(model)
    x = block["x"]
    sublayer = after["y"] if after else x[:, -1] + inner["y"]
    tolerance = 1e-6 if kind in ROTARY else 1e-11  # the model's own angles are in float32

    for part, expected in [("block", block["y"]), ("sublayer", sublayer)]:
        oracle = from_pretrained(tmp_path, 1, part=part, dtype="float64")
        assert_close(oracle(x), expected, tolerance)
    truth = read_weights(tmp_path, 1, part="sublayer")
    assert_close(truth(x), sublayer, tolerance)
    assert truth.norm.where == ("after" if after else "before")
    if after:
        with pytest.raises(ValueError, match='part="sublayer"'):
            read_weights(tmp_path, 1, part="block")
    else:
        half = read_weights(tmp_path, 1, part="block")
        assert_close(half(x) + truth.offset, sublayer, tolerance)


def encoder_layer(**options):
    torch.manual_seed(0)
    module = nn.TransformerEncoderLayer(16, 2, 8, dropout=0.5, **options)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.4)
    return module


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("norm_first", [False, True])
def test_torchs_encoder_layer(batch_first, norm_first):
    module = encoder_layer(batch_first=batch_first, norm_first=norm_first, bias=batch_first)
    oracle = pickle.loads(pickle.dumps(from_torch(module, dtype="float64")))
    parts = (
        from_torch(module, part="sublayer", dtype="float64"),
        read_weights(module, part="sublayer"),
    )
    module.double().eval().requires_grad_(False)

    def sublayer(x):
        z = module.norm1(x) if norm_first else x
        y = x + module.self_attn(z, z, z)[0]
        return y if norm_first else module.norm1(y)

    assert_close(oracle(X), [module(x)[-1] for x in torch.tensor(X)])
    for part in parts:
        assert_close(part(X), [sublayer(x)[-1] for x in torch.tensor(X)])


@pytest.mark.parametrize("kind", ["gpt2", "llama", "whisper"])
@pytest.mark.parametrize(("dtype", "size"), [("float32", 2.0**30), ("float16", 2.0**14)])
def test_huge_and_tiny_tokens_pass_through_a_block(kind, dtype, size):
    block = block_in(tiny(kind), 0)
    tokens = X * np.array([1, 1e-7, 1, 1, 0])[:, None]
    tokens[:, -1, :2] = size, -size
    found, expected = (from_torch(block, dtype=x)(tokens) for x in (dtype, "float64"))
    assert_close(found[:, 2:], expected[:, 2:], 30 * np.finfo(dtype).eps)


def test_a_changed_block_is_run_whole_and_has_no_sublayer():
    block = tiny("gpt2").h[0].double().requires_grad_(False)
    block.mlp.register_forward_pre_hook(lambda _, x: x[0].cumsum(1))
    assert_close(from_torch(block)(X), block(torch.tensor(X))[:, -1])
    block.register_forward_pre_hook(lambda _, x: 2 * x[0])
    assert_close(from_torch(block)(X), block(torch.tensor(X))[:, -1])
    with pytest.raises(ValueError, match="a hook or a patched `forward` on the block"):
        read_weights(block, part="block")


class Masked(nn.Module):
    """A block as nanoGPT writes it, but for the mask that may be passed."""

    def __init__(self):
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(16), nn.LayerNorm(16)
        self.c_attn, self.c_proj = nn.Linear(16, 48), nn.Linear(16, 16)
        self.mlp = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16), nn.Dropout())

    def forward(self, x, scale=None):
        q, k, v = self.c_attn(self.ln_1(x)).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        y = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        x = x + self.c_proj(y.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


def test_a_block_of_the_users_own_and_a_call():
    module = Masked()
    plain = from_torch(module, dtype="float64")
    called = from_torch(module, dtype="float64", call=lambda copy, x: copy(x, scale=2.0))
    assert plain.dim == called.dim == 16
    module.double().eval().requires_grad_(False)
    assert_close(plain(X), module(torch.tensor(X))[:, -1])
    assert_close(called(X), module(torch.tensor(X), 2.0)[:, -1])


def test_a_call_runs_a_hugging_face_module():
    module = tiny("whisper").encoder.layers[0].self_attn.double().requires_grad_(False)
    oracle = from_torch(module, call=lambda copy, x: copy(2 * x))
    assert_close(oracle(X), module(2 * torch.tensor(X))[0][:, -1])


@pytest.mark.parametrize(
    ("key", "value", "harmless", "refused", "message"),
    [
        ("h.0.ln_1.bias", None, "attention", "sublayer", "lacks weights for h.0.ln_1.bias"),
        ("h.0.mlp.c_fc.bias", None, "sublayer", "block", "lacks weights for h.0.mlp.c_fc.bias"),
        ("h.0.mlp.c_fc.lora_A", torch.ones(2), "sublayer", "block", "leave out: .*lora_A"),
        ("h.0.mlp.c_proj.bias", torch.ones(16).char(), "sublayer", "block", "quantised"),
    ],
)
def test_a_part_is_loaded_as_saved(tmp_path, key, value, harmless, refused, message):
    saved("gpt2", tmp_path)
    file = tmp_path / "model.safetensors"
    tensors = {k: x.clone() for k, x in (load_file(file) | {key: value}).items() if x is not None}
    save_file(tensors, file, {"format": "pt"})
    assert from_pretrained(tmp_path, part=harmless).dim == 16
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path, part=refused)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: from_pretrained("absent", part="mlp"), "part must be one of"),
        (lambda: read_weights(encoder_layer().self_attn, part="block"), "pass the block"),
        (lambda: from_torch(Masked(), part="sublayer"), "`part` goes with"),
        (lambda: from_torch(Masked(), call="forward"), "call must be a function"),
        (lambda: from_torch(tiny("whisper").decoder.layers[0].encoder_attn), "cross-attention"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
