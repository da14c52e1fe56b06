"""`Block` and `FeedForward`, against the torch modules that they are read from."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hosts import KINDS, POST_NORM, block_in, forward, tiny
from oracles import DATA, encoder_layer, gap, oracle_of, tokens
from torch import nn

import headwise
from headwise import Block, FeedForward, Norm, compare, distance, equivalent, load, read_weights

PRE_NORM = sorted(KINDS.keys() - set(POST_NORM))


@pytest.fixture(scope="module")
def block():
    return read_weights(encoder_layer(), part="whole")


def with_network(block, **changes):
    return replace(block, network=replace(block.network, **changes))


def test_a_block_is_its_torch_layer_at_every_position(block):
    layer, X = encoder_layer().double(), tokens(32)
    assert gap(block(X), oracle_of(layer, torch.float64)(X)) < 1e-12
    with torch.no_grad():
        x, future = torch.tensor(X), nn.Transformer.generate_square_subsequent_mask(6).double()
        assert gap(block.to_torch(causal=False)(x), layer(x)) < 1e-12
        assert gap(block.to_torch()(x), layer(x, future)) < 1e-12


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "quick_gelu", "silu", "relu"])
def test_each_activation_is_read_and_run(name):
    layer = block_in(host := tiny("llama", hidden_act=name).double(), 0)
    block, X = read_weights(layer, part="whole"), tokens(host.config.hidden_size)
    assert block.network.activation == name.replace("new", "tanh")
    expected = headwise.from_torch(layer)(X)
    assert gap(block(X), expected) < 1e-12
    assert gap(block.to_torch()(torch.tensor(X))[:, -1].detach().numpy(), expected) < 1e-12


def test_another_activation_or_a_post_norm_block_is_not_read():
    with pytest.raises(ValueError, match="another activation"):
        read_weights(block_in(tiny("llama", hidden_act="mish"), 0), part="whole")
    with pytest.raises(ValueError, match="norms after"):
        read_weights(encoder_layer(norm_first=False), part="whole")


@pytest.mark.parametrize("kind", PRE_NORM)
def test_a_block_replaces_all_of_a_hosts_block(kind, tmp_path):
    host, other = tiny(kind), tiny(kind)
    for x in block_in(other, 1).parameters():
        nn.init.uniform_(x, 0.5, 1)
    assert gap(forward(other), forward(host)) > 0.01
    twin = headwise.substitute(other, read_weights(block_in(host, 1), part="whole"), 1)
    twin.save_pretrained(tmp_path)
    assert gap(forward(type(host).from_pretrained(tmp_path)), forward(host)) < 1e-4


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 4}, "8 units"),
        ({"hidden_act": "relu"}, "activation"),
        ({"use_parallel_residual": False}, "the block's input to read"),
    ],
)
def test_a_block_that_does_not_fit_its_host_is_refused(changes, cause):
    block = read_weights(block_in(tiny("gpt_neox"), 0), part="whole")
    with pytest.raises(ValueError, match=cause):
        headwise.substitute(tiny("gpt_neox", **changes), block)


def test_a_host_without_biases_refuses_a_network_that_has_them():
    block = read_weights(block_in(tiny("llama", mlp_bias=True), 0), part="whole")
    with pytest.raises(ValueError, match="its network's outputs would change"):
        headwise.substitute(tiny("llama"), block)


@pytest.mark.parametrize("kind", ["llama", "gpt_neox"])
def test_a_file_keeps_every_number(kind, tmp_path):
    block = read_weights(block_in(tiny(kind), 0), part="whole")
    block.save(path := tmp_path / "block.safetensors")
    loaded = load(path)
    assert (loaded.parallel, repr(loaded)) == (kind == "gpt_neox", repr(block))
    np.testing.assert_equal(loaded.network._arrays(), block.network._arrays())
    assert gap(loaded(tokens(16)), block(tokens(16))) < 1e-14


def test_version_1_opens():
    block = load(DATA / "block-v1.safetensors")
    assert (block.heads, block.parallel, block.network.activation) == (1, True, "relu")
    assert (block.network.gates.tolist(), block.network.bias.tolist()) == ([[1, 0]], [0.5])
    # The head adds the mean token, and the unit adds relu(1) · 1.5 · [0, 2] and its offset.
    np.testing.assert_allclose(block([[[1.0, -1], [1, 1]]]), [[1 + 1 + 3, 1 + 0 + 3 + 4]])


def test_order_and_free_scales_make_no_difference(block):
    network, sizes = block.network, np.linspace(0.5, 2, block.network.units)[:, None]
    other = with_network(
        block,
        inputs=(sizes * network.inputs)[::-1],
        bias=(sizes[:, 0] * network.bias)[::-1],
        outputs=(network.outputs / sizes)[::-1],
    )
    assert equivalent(other, block)
    assert distance(other, block) < 1e-12
    assert [x.b for x in compare(other, block).units] == [*range(network.units)][::-1]


def test_a_comparison_shows_each_difference_in_the_network(block):
    outputs = block.network.outputs.copy()
    outputs[7] *= 1.01
    found = compare(other := with_network(block, outputs=outputs), block)
    assert [(x.a, round(x.error, 6)) for x in found.units if x.error > 1e-9] == [(7, 0.01)]
    kept = {name: getattr(block.network, name)[2:] for name in ("inputs", "outputs", "bias")}
    assert compare(fewer := with_network(block, **kept), block).spare_units == (0, 2)
    kinds = [replace(block, parallel=True), with_network(block, activation="gelu")]
    kinds += [with_network(block, norm=Norm("rms"))]
    assert all(compare(x, block).differences and distance(x, block) == np.inf for x in kinds)
    eps = with_network(block, norm=Norm("layer", eps=1e-2))
    assert compare(eps, block).norm > 1
    assert not any(equivalent(x, block, 1e-6) for x in (other, fewer, eps, *kinds))
    with pytest.raises(TypeError, match=r"\.attention"):
        compare(block, block.attention)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"outputs": np.ones((3, 2))}, "outputs"),
        ({"bias": np.ones(3)}, "bias"),
        ({"gate_bias": np.ones(2)}, "gates"),
        ({"activation": "tanh"}, "activation"),
        ({"inputs": [[np.nan, 0], [0, 1]]}, "inputs"),
    ],
)
def test_a_bad_network_is_refused(changes, cause):
    fields = {"inputs": np.eye(2), "outputs": np.eye(2), "activation": "relu", "norm": Norm("rms")}
    with pytest.raises(ValueError, match=cause):
        FeedForward(**fields | changes)


def test_a_block_needs_the_attentions_offset(block):
    with pytest.raises(ValueError, match="offset"):
        Block(read_weights(encoder_layer(), part="block"), block.network)
