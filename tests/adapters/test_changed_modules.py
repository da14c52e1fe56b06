"""Modules that were patched, hooked, pruned or compiled, and settings made around a call."""

import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
import transformers
from oracles import multihead
from torch import nn
from torch.backends import mha
from torch.nn.utils import parametrizations, parametrize, prune

from headwise import from_torch, read_weights

# torch warns that its older weight_norm, quantisation and TorchScript are deprecated.
pytestmark = pytest.mark.filterwarnings("ignore")

X = np.random.default_rng(0).normal(size=(3, 6, 8))
SIZE = {"hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 4}


def layer():
    """In float32 and in training mode, so that a copy which calls it goes wrong."""
    return multihead(8, 2, batch_first=True, dropout=0.5).float()


def tiny(kind, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, vocab_size=4, **SIZE | changes)
    model = transformers.AutoModel.from_config(config, attn_implementation="eager")
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model


def bert():
    return tiny("bert").encoder.layer[0].attention


def run_multihead(module, X=X):
    x = torch.tensor(X)
    return module.double().eval()(x, x, x)[0][:, -1].detach()


def run_bert(module):
    mixed = module.double().eval().self(torch.tensor(X))[0]
    return module.output.dense(mixed)[:, -1].detach()


def assert_close(found, expected, tolerance=1e-12):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def patch_by_closure(module):
    original = module.forward
    module.forward = lambda q, k, v, **named: original(2 * q, k, v, **named)


def patch_by_default(module):
    module.forward = lambda q, k, v, f=module.forward, **named: f(2 * q, k, v, **named)


def patch_by_global(module):
    code = "lambda q, k, v, **named: kept['forward'](2 * q, k, v, **named)"
    module.forward = eval(code, {"kept": {"forward": module.forward}})


def patch_by_partial(module):
    module.forward = partial(lambda f, q, k, v, **named: f(2 * q, k, v, **named), module.forward)


def patch_by_decorator(module):
    module.forward = torch.no_grad()(module.forward)


def hook_that_calls_the_original(module):
    module.register_forward_hook(lambda _, x, y: (y[0] + module.out_proj(x[0]), None))


def hook_that_sees_every_query(module):
    module.register_forward_pre_hook(lambda _, x: (x[0].cumsum(1), *x[1:]))


def hook_that_knows_its_module(module):
    scales = {module: 3}
    module.register_forward_hook(lambda part, _, y: (scales.get(part, 1) * y[0], None))


@pytest.mark.parametrize(
    "change",
    [
        patch_by_closure,
        patch_by_default,
        patch_by_global,
        patch_by_partial,
        patch_by_decorator,
        hook_that_calls_the_original,
        hook_that_knows_its_module,
        hook_that_sees_every_query,
    ],
)
def test_functions_that_refer_to_the_original_follow_the_copy(change):
    change(module := layer())
    oracle = from_torch(module, dtype="float64")
    assert module.training
    assert module.in_proj_weight.dtype == torch.float32
    expected = run_multihead(module)
    nn.init.zeros_(module.out_proj.weight)
    assert_close(oracle(X), expected)


def test_a_copy_that_cannot_be_parted_from_the_original():
    module = layer()
    hidden = weakref.ref(module)
    module.forward = lambda *x, **named: nn.MultiheadAttention.forward(hidden(), *x, **named)
    with pytest.raises(ValueError, match=r"`forward`.*training mode"):
        from_torch(module)
    with pytest.raises(ValueError, match="the original's tensors"):
        from_torch(module.eval(), dtype="float64")
    assert_close(from_torch(module)(X), run_multihead(module), 1e-5)


def test_a_copy_that_differs_or_cannot_be_made():
    module = layer()
    scales = {id(module): 3}
    module.register_forward_hook(lambda part, _, y: (scales.get(id(part), 1) * y[0], None))
    with pytest.raises(ValueError, match=r"other outputs.*hook"):
        from_torch(module)
    module.lock = threading.Lock()
    with pytest.raises(ValueError, match="cannot be copied"):
        from_torch(module)
    with pytest.raises(ValueError, match="meta device"):
        from_torch(layer().to("meta"))


class Plain(nn.Module):
    def __init__(self, finish=lambda y: y):
        super().__init__()
        self.attention, self.finish = layer(), finish

    def forward(self, x):
        return self.finish(self.attention(x, x, x)[0])


def test_the_trial_runs_leave_no_trace():
    class Stateful(Plain):
        def forward(self, x):
            self.calls += 1
            self.history.append(x)
            return self.norm(super().forward(x).mT).mT

    module = Stateful()
    module.calls, module.history, module.norm = 0, [], nn.BatchNorm1d(8)
    state = torch.get_rng_state()
    from_torch(module)
    assert (module.calls, module.history) == (0, [])
    assert not module.norm.running_mean.any()
    assert torch.equal(state, torch.get_rng_state())


def test_a_module_with_noise_of_its_own_is_accepted():
    rng = np.random.default_rng(0)
    module = Plain(lambda y: y + 1e-4 * torch.tensor(rng.normal(size=y.shape)))
    assert_close(from_torch(module)(X), run_multihead(layer()), 1e-3)


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: y.float().type_as(y),
        lambda y: y.to(dtype=torch.float32),
        lambda y: y @ torch.eye(8),
        partial(lambda matrix, y: y @ matrix, torch.eye(8)),
    ],
)
def test_the_copy_computes_in_the_type_asked_for(finish):
    assert_close(from_torch(Plain(finish), dtype="float64")(X), run_multihead(layer()))
    assert torch.get_default_dtype() == torch.float32


def test_a_module_that_insists_on_a_coarser_type():
    module = Plain(lambda y: y.half().float())
    with pytest.raises(ValueError, match=r"cannot compute in torch\.float64.*float16"):
        from_torch(module, dtype="float64")
    assert_close(from_torch(module)(X), run_multihead(layer()), 2e-3)


def test_a_complex_buffer_keeps_its_imaginary_part():
    module = Plain(lambda y: (y * module.turn).imag)
    module.register_buffer("turn", torch.tensor(1j))
    assert_close(from_torch(module, dtype="float64")(X), run_multihead(layer()))


@contextmanager
def changed(get, put, value):
    before = get()
    put(value)
    try:
        yield
        assert get() == value
    finally:
        put(before)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        torch.inference_mode,
        lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float16),
        lambda: changed(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
        ),
    ],
)
def test_settings_around_the_call_have_no_effect(setting):
    def finish(y):
        # Most processors have no reduced products, so their outputs would not show this setting.
        assert torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")
        return y @ torch.eye(8)

    module, attention = Plain(finish), layer()
    # The fused kernel rounds differently, and torch skips it under a `dtype` or a default device.
    with changed(mha.get_fastpath_enabled, mha.set_fastpath_enabled, False):
        early = from_torch(module)
        expected = early(X)
        with setting():
            np.testing.assert_array_equal(early(X), expected)
            np.testing.assert_array_equal(from_torch(module, dtype="float32")(X), expected)
            truth = read_weights(attention)
    assert_close(truth(X), run_multihead(attention))


def test_threads_leave_the_default_type_as_it_was():
    oracle = from_torch(Plain(lambda y: y @ torch.eye(8)), dtype="float64")
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(oracle, [X] * 40)], [run_multihead(layer())] * 40)
    assert torch.get_default_dtype() == torch.float32


def test_cached_parametrizations_are_not_shared_with_the_original():
    module = parametrizations.weight_norm(layer(), "in_proj_weight")
    with parametrize.cached():
        assert module.in_proj_weight.dtype == torch.float32
        found = from_torch(module, dtype="float64")(X)
    assert_close(found, run_multihead(module))


def never(*_):
    raise AssertionError("the queries must not be compiled")


def test_compiled_modules():
    expected = run_multihead(layer())
    wrapped, in_place, method = torch.compile(layer(), backend=never), layer(), layer()
    in_place.compile(backend=never)
    method.forward = torch.compile(method.forward, backend=never)
    for module in (wrapped, in_place, method):
        assert_close(from_torch(module, dtype="float64")(X), expected)
        assert_close(read_weights(module)(X), expected)
    oracle = from_torch(torch.compile(Plain(), backend=never), dtype="float64")
    assert_close(cloudpickle.loads(cloudpickle.dumps(oracle))(X), expected)
    wrapped.register_forward_hook(lambda _, x, y: (2 * y[0], None))
    assert_close(from_torch(wrapped, dtype="float64")(X), 2 * expected)
    assert_close(read_weights(torch.compile(bert(), backend=never))(X), run_bert(bert()))


def test_a_scripted_module():
    module = torch.jit.script(nn.Linear(8, 2))
    assert_close(
        from_torch(module, dtype="float64")(X), module.double()(torch.tensor(X))[:, -1].data
    )


class LowRank(nn.Module):
    """An unmerged adapter. `weight` is the base's alone."""

    def __init__(self, base):
        super().__init__()
        self.base, self.weight, self.bias = base, base.weight, base.bias
        self.extra = nn.Sequential(nn.Dropout(), nn.Linear(8, 2), nn.Linear(2, 8))

    def forward(self, x):
        return self.base(x) + self.extra(x)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: setattr(part, "query", LowRank(part.query)),
        lambda part: part.value.register_forward_hook(lambda _, x, y: 2 * y + 1),
        lambda part: part.key.register_forward_pre_hook(lambda _, x: x[0].flip(-1)),
        lambda part: part.register_forward_hook(lambda *_: None),
        lambda part: parametrizations.orthogonal(part.query),
        lambda part: parametrizations.spectral_norm(part.query),
        # These two leave `weight` stale until the next forward pass.
        lambda part: nn.utils.weight_norm(part.key).weight_g.data.mul_(2),
        lambda part: prune.l1_unstructured(part.value, "weight", 0.5).weight_orig.data.mul_(2),
    ],
)
def test_weights_are_read_as_they_act(change):
    module = bert()
    change(module.self)
    found = read_weights(module)(X), from_torch(module, dtype="float64")(X)
    assert_close(found, [run_bert(module)] * 2)


def test_torchs_quantizable_attention():
    module, x = torch.ao.nn.quantizable.MultiheadAttention(8, 2), torch.tensor(X).transpose(0, 1)
    assert_close(read_weights(module)(X), module.double()(x, x, x)[0][-1].data)
    # With the batch first, torch mixes up this layer's heads and positions.
    module.batch_first = True
    assert_close(from_torch(module)(X), run_multihead(module))
    with pytest.raises(ValueError, match="do not give its outputs"):
        read_weights(module)


@pytest.mark.parametrize(
    "change",
    [
        lambda part: part.query.register_forward_hook(lambda _, x, y: y.clamp(-8, 8)),
        lambda part: part.register_forward_hook(lambda _, x, y: (1.0001 * y[0], None)),
        lambda part: torch.ao.quantization.quantize_dynamic(part, inplace=True),
    ],
)
def test_weights_that_do_not_give_the_outputs_are_refused(change):
    module = bert()
    change(module.self)
    with pytest.raises(ValueError, match=r"quantis"):
        read_weights(module)
    assert from_torch(module)(X).shape == (3, 8)


def test_a_hook_on_the_part_of_bert_that_is_left_out():
    module = bert()
    module.register_forward_pre_hook(lambda *_: None)
    assert_close(from_torch(module, dtype="float64")(X), run_bert(bert()))
    module.register_forward_pre_hook(lambda _, x: 2 * x[0])
    for function in (from_torch, read_weights):
        with pytest.raises(ValueError, match="left out with the LayerNorm"):
            function(module)


def test_an_eager_softmax_runs_in_float64():
    module = tiny("llama").layers[0].self_attn
    found = from_torch(module, dtype="float64", positions="zero")(X)
    module.config._attn_implementation = "sdpa"
    ones = torch.ones(1, 6, 4).double()
    assert_close(found, module.double()(torch.tensor(X), (ones, 0 * ones))[0][:, -1].data)


@pytest.mark.parametrize("kind", ["mistral", "qwen2"])
def test_a_sliding_window_is_applied_as_in_the_model(kind):
    window = {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0}
    model, seen = tiny(kind, num_key_value_heads=1, **window), {}
    module = model.layers[0].self_attn
    oracle = from_torch(module, positions="zero")
    module.register_forward_hook(
        lambda _, x, named, y: seen.update(x=named["hidden_states"].data, y=y[0].data),
        with_kwargs=True,
    )
    zeros = torch.zeros(3, 6, dtype=torch.long)
    model(inputs_embeds=torch.tensor(X).float(), position_ids=zeros, attention_mask=zeros + 1)
    assert_close(oracle(seen["x"].numpy()), seen["y"][:, -1], 1e-5)


def test_gpt2_that_upcasts_its_scores_is_read_and_runs_in_float64():
    module = tiny("gpt2", reorder_and_upcast_attn=True).h[0].attn.eval()
    expected = module(torch.tensor(X).float())[0][:, -1].detach()
    assert_close(found := from_torch(module, dtype="float64")(X), expected, 1e-5)
    assert_close(read_weights(module)(X), found)
    assert module.reorder_and_upcast_attn


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_large_half_precision_products_round_as_torchs_own_do(dtype):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Linear(400, 400), torch.nn.Linear(400, 400, bias=False))
    X = torch.randn(8, 2, 400, dtype=torch.float64)
    answers = from_torch(module, dtype=dtype)(X.numpy())
    with torch.no_grad():
        own = module.to(dtype)(X.to(dtype))[:, -1].double().numpy()
        unrounded = module.double()(X.to(dtype).double())[:, -1].numpy()
    assert np.linalg.norm(answers - own) < 0.3 * np.linalg.norm(unrounded - own)


@pytest.mark.parametrize("norm_first", [True, False])
def test_an_overridden_part_is_not_skipped_by_the_fused_kernel(norm_first):
    class Halved(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return super()._ff_block(x) / 2

    layer = Halved(8, 2, 8, 0.0, batch_first=True, norm_first=norm_first).eval()
    x = torch.randn(2, 5, 8)
    wanted = layer(x).detach().numpy()[:, -1]  # with gradients on, torch takes the slow path
    for module in (layer, nn.Sequential(layer)):
        assert from_torch(module, dim=8)(x.numpy()) == pytest.approx(wanted, abs=1e-5)


@pytest.mark.filterwarnings("ignore:TF32")
def test_an_inherited_precision_does_not_outlive_its_parent():
    oracle, mkldnn = from_torch(nn.MultiheadAttention(8, 2)), torch.backends.mkldnn
    mkldnn.matmul.fp32_precision = "none"  # torch's default, which is to inherit
    before = mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision
    with mkldnn.flags(enabled=True, fp32_precision="bf16"):
        oracle(np.ones((1, 2, 8)))
        assert mkldnn.matmul.fp32_precision == "bf16"
    assert (mkldnn.matmul.fp32_precision, mkldnn.conv.fp32_precision) == before
