"""Models with norms and rotary positions, against torch's and Hugging Face's own code."""

import numpy as np
import pytest
import torch
from mpmath import mpf
from torch import nn
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

from headwise import Attention, Norm


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.double().parameters():
        nn.init.normal_(parameter, std=0.5)
    return module.requires_grad_(False)


@pytest.mark.parametrize("residual", [False, True])
@pytest.mark.parametrize("where", ["before", "after"])
@pytest.mark.parametrize("kind", ["layer", "rms"])
def test_a_sublayer_equals_torchs(kind, where, residual):
    norm = (nn.LayerNorm if kind == "layer" else nn.RMSNorm)(6, eps=1e-3)
    norm, attention = randomised(
        nn.ModuleList([norm, nn.MultiheadAttention(6, 2, batch_first=True)])
    )
    q_bias, k_bias, v_bias = attention.in_proj_bias.chunk(3)
    model = Attention.from_qkv(
        *attention.in_proj_weight.chunk(3),
        attention.out_proj.weight,
        heads=2,
        q_bias=q_bias,
        k_bias=k_bias,
        v_bias=v_bias,
        o_bias=attention.out_proj.bias,
        norm=Norm(kind, where, norm.eps, norm.weight, getattr(norm, "bias", None)),
        residual=residual,
    )
    x = torch.randn(4, 5, 6).double() * torch.tensor([1e-3, 0.03, 1, 1e3])[:, None, None]
    seen = norm(x) if where == "before" else x
    y = attention(seen, seen, seen)[0] + residual * x
    expected = (norm(y) if where == "after" else y)[:, -1]
    np.testing.assert_allclose(model(x), expected, rtol=1e-9, atol=1e-11)
    assert (model.norm.kind, model.norm.where) == (kind, where)
    if where == "before":
        assert (model.norm.gain == 1).all()
        assert not model.norm.bias.any()
    if residual:
        centre = (kind, where) == ("layer", "after")
        np.testing.assert_allclose(model.skip, np.eye(6) - centre / 6, atol=1e-14)


@pytest.mark.parametrize("pairing", ["halves", "adjacent"])
@pytest.mark.parametrize(("width", "planes"), [(4, 2), (7, 2), (6, 1)])
def test_rotary_positions_equal_hugging_faces(width, planes, pairing):
    sizes = [(8, 4 * width), (8, 2 * width), (8, 2 * 3), (4 * 3, 5)]
    q, k, v, o = linears = randomised(nn.ModuleList(nn.Linear(*size) for size in sizes))
    angles, x = 100.0 ** -(torch.arange(planes).double() / planes), torch.randn(3, 40, 8).double()
    turns = (torch.arange(7, 47)[:, None] * angles).repeat(1, 2)[None]
    Q, K, V = (f(x).unflatten(2, (n, -1)).transpose(1, 2) for f, n in ((q, 4), (k, 2), (v, 2)))
    if pairing == "adjacent":
        order = [*range(0, 2 * planes, 2), *range(1, 2 * planes, 2), *range(2 * planes, width)]
        Q, K = Q[..., order], K[..., order]
    Q, K = apply_rotary_pos_emb(Q, K, turns.cos(), turns.sin())
    mixed = nn.functional.scaled_dot_product_attention(Q, K, V, scale=0.3, enable_gqa=True)
    model = Attention.from_qkv(
        *(f.weight for f in linears),
        heads=4,
        scale=0.3,
        angles=angles,
        pairing=pairing,
        **{f"{name}_bias": f.bias for name, f in zip("qkvo", linears, strict=True)},
    )
    np.testing.assert_allclose(model(x), o(mixed[:, :, -1].flatten(1)), atol=1e-12)
    assert len(model.angles) == 4
    np.testing.assert_array_equal(np.trim_zeros(model.angles[3]), angles)


def test_at_distance_turns_the_scores_and_keeps_the_norm():
    eye = np.eye(2)
    model = Attention.from_qkv(eye, eye, eye, eye, 1, scale=1, angles=[0.1], norm=Norm("rms"))
    far, c, s = model.at_distance(7), np.cos(0.7), np.sin(0.7)
    np.testing.assert_allclose(far.W[0], [[c, -s], [s, c]])
    np.testing.assert_array_equal(model.at_distance(0).W, model.W)
    assert far.angles is None
    assert far.norm is model.norm
    assert repr(model) == (
        "Attention(dim=2, heads=1, outputs=2, "
        "RMSNorm before the attention (eps 1e-05), rotary positions)"
    )
    with pytest.raises(ValueError, match="k must be at least 0"):
        model.at_distance(-1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones(6)}, "q must be a matrix"),
        ({"heads": 4}, "6 rows of q cannot be split among 4"),
        ({"k": np.ones((6, 5))}, "equal columns"),
        ({"k": np.ones((3, 6))}, r"k must have shape \(2, 6\)"),
        ({"k": np.ones((4, 6))}, "3 heads cannot share 2"),
        ({"kv_heads": 1}, r"k must have shape \(2, 6\)"),
        ({"v": np.ones((5, 6))}, "5 rows of v"),
        ({"o": np.ones((6, 4))}, r"o must have shape \(outputs, 6\)"),
        ({"o": np.ones((4, 6)), "residual": True}, "a residual needs"),
        ({"k_bias": np.ones(5)}, r"k_bias must have shape \(6,\)"),
        ({"scale": [1, 2]}, "one number"),
        ({"angles": [1, 2]}, "p at most 1"),
        ({"angles": np.ones((2, 1))}, r"\(3, p\)"),
        ({"pairing": "odd"}, "pairing must be"),
        ({"norm": Norm("rms", gain=np.ones(5))}, "6 entries, not 5"),
    ],
)
def test_bad_weights_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        Attention.from_qkv(**dict.fromkeys("qkvo", np.eye(6)) | {"heads": 3} | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("batch",), "kind must be"),
        (("rms", "inside"), "where must be"),
        (("rms", "after", -1), "not negative"),
        (("rms", "after", np.nan), "NaN"),
        (("rms", "after", 0, np.eye(2)), "gain must be a vector"),
        (("rms", "after", 0, [1, 2], [1]), "2 entries, but the bias has 1"),
    ],
)
def test_a_bad_norm_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Norm(*arguments)


def test_high_precision_takes_no_norm_and_no_positions():
    eye = np.eye(2)
    for extra in {"norm": Norm("rms")}, {"angles": [1]}:
        with pytest.raises(ValueError, match="cannot answer at high precision"):
            Attention.from_qkv(eye, eye, eye, eye, 1, **extra).oracle()
    with pytest.raises(ValueError, match="cannot have a norm"):
        Attention([[[mpf(1)]]], [[1]], norm=Norm("rms"))
    with pytest.raises(TypeError, match=r"headwise\.Norm, not LayerNorm"):
        Attention([[[1]]], [[1]], norm=nn.LayerNorm(1))
