"""Whole blocks with their networks, and the blocks that must be refused."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from commands import run, run_json
from hosts import block_in, forward, tiny
from oracles import QUICK, TORCH_NORMS, Sublayer, gap, oracle_of, randomised, spoiled, tokens
from torch import nn
from torch.nn import functional

import headwise
from headwise import Block, BudgetExceeded, RecoveryError, recover_whole_block, verify
from headwise.parts.block.whole.wiring import _differences

D, UNITS = 24, 40
ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda t: functional.gelu(t, approximate="tanh"),
    "quick_gelu": lambda t: t * torch.sigmoid(1.702 * t),
    "silu": functional.silu,
    "relu": functional.relu,
    "tanh": torch.tanh,
    "leaky": functional.leaky_relu,
}


class Network(nn.Module):
    def __init__(self, activation="gelu", gated=False, kind="layer", eps=1e-5, units=UNITS, seed=1):
        super().__init__()
        self.norm, self.activation = TORCH_NORMS[kind](D, eps=eps), ACTIVATIONS[activation]
        self.up, self.down = nn.Linear(D, units), nn.Linear(units, D)
        self.gate = nn.Linear(D, units) if gated else None
        randomised(self, seed)

    def forward(self, x):
        t = self.up(z := self.norm(x))
        return self.down(self.activation(self.gate(z)) * t if self.gate else self.activation(t))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.other = Network(), Network(seed=2)

    def forward(self, x):
        return torch.where(self.one.up(self.one.norm(x))[..., :1] > 0, self.one(x), self.other(x))


class Whole(nn.Module):
    def __init__(self, network, parallel=False):
        super().__init__()
        self.first, self.network, self.parallel = Sublayer(d=D), network, parallel

    def forward(self, x):
        h = self.first(x)
        return h + self.network(x if self.parallel else h)


def assert_same_function(model, module, tol=1e-3):
    for X in (tokens(D, size, length) for size in (1e-3, 1, 30) for length in (1, 20)):
        assert gap(model(X) - X[:, -1], oracle_of(module, torch.float64)(X) - X[:, -1]) < tol


@pytest.fixture(scope="module")
def recovered():
    return recover_whole_block(oracle_of(Whole(Network())), D, **QUICK)


def test_a_block_comes_back_whole(recovered):
    model, true = recovered.model, Network()
    assert_same_function(model, Whole(true))
    assert (model.heads, model.network.units, model.network.activation) == (2, UNITS, "gelu")
    assert (model.parallel, model.network.gates, model.caveats) == (False, None, ())
    outputs = true.down.weight.detach().double().numpy().T
    gaps = np.linalg.norm(model.network.outputs[:, None] - outputs, axis=2)
    errors = (gaps / np.linalg.norm(outputs, axis=1)).min(axis=1)
    assert (errors < 10 * recovered.unit_uncertainty).all()
    assert recovered.unit_uncertainty.max() < 1e-2
    assert sum(recovered.queries_by_stage.values()) == recovered.queries
    assert recovered.queries_by_stage["units"] > 0
    assert f"2 heads and {UNITS} units" in repr(recovered)


@pytest.mark.parametrize(
    ("options", "parallel"),
    [
        ({"activation": "relu", "eps": 1e-6}, False),
        ({"activation": "gelu_tanh", "kind": "rms"}, True),
        ({"activation": "silu", "gated": True, "kind": "rms", "eps": 1e-4}, False),
        ({"activation": "gelu", "units": 10}, False),
    ],
)
def test_the_network_is_found_unasked(options, parallel):
    module = Whole(true := Network(**options), parallel)
    dtype = torch.float64 if parallel else torch.float32
    model = recover_whole_block(oracle_of(module, dtype), D, **QUICK).model
    assert_same_function(model, module)
    network = model.network
    assert (network.activation, network.units) == (options["activation"], true.up.out_features)
    assert (model.parallel, network.gates is None) == (parallel, true.gate is None)
    assert network.norm.kind == options.get("kind", "layer")
    assert network.norm.eps == pytest.approx(true.norm.eps, rel=0.02)


def test_quick_gelu_keeps_its_name_if_it_is_given():
    module = Whole(Network("quick_gelu"))

    def oracle(X):
        return module(torch.tensor(X).float())[:, -1].numpy()  # which needs the caller's mode

    with torch.inference_mode():
        result = recover_whole_block(oracle, D, activation="quick_gelu", **QUICK)
    assert result.model.network.activation == "quick_gelu"
    assert_same_function(result.model, module)


def test_a_rotary_block_goes_back_into_its_host():
    host = tiny("gpt_neox", hidden_size=24, intermediate_size=32)
    result = recover_whole_block(headwise.from_torch(block_in(host, 1)), **QUICK)
    blank = tiny("gpt_neox", hidden_size=24, intermediate_size=32)
    for x in block_in(blank, 1).parameters():
        nn.init.normal_(x)
    assert gap(forward(headwise.substitute(blank, result, 1)), forward(host)) < 1e-3
    found = headwise.compare(result.model, headwise.read_weights(block_in(host, 1), part="whole"))
    assert all(x.error < 10 * result.uncertainty[x.a] for x in found.matched)
    assert all(x.error < 10 * result.unit_uncertainty[x.a] for x in found.units)


def without_units(model, count):
    kept = {name: getattr(model.network, name)[count:] for name in ("inputs", "outputs", "bias")}
    return replace(model, network=replace(model.network, **kept))


def test_verify_counts_the_missing_units(recovered):
    oracle = oracle_of(Whole(Network()))
    assert verify(recovered.model, oracle, **QUICK).verified
    with pytest.raises(RecoveryError, match="at least 3 of the network's units are") as caught:
        verify(without_units(recovered.model, 3), oracle, **QUICK)
    assert (caught.value.partial.verified, caught.value.partial.model.network.units) == (False, 37)


def with_a_rare_unit():
    """It is on for one token in 300."""
    network = Network("relu")
    with torch.no_grad():
        network.norm.reset_parameters()
        network.up.weight[0] -= network.up.weight[0].mean()
        network.up.bias[0] = -2.6 * network.up.weight[0].norm()
    return Whole(network)


def test_a_rare_unit_is_found_and_a_model_without_it_is_refused():
    model = recover_whole_block(oracle := oracle_of(with_a_rare_unit()), D, **QUICK).model
    assert model.network.units == UNITS
    common = np.argsort(model.network.bias)
    assert model.network.bias[common[0]] < -0.4
    arrays = {name: getattr(model.network, name)[common] for name in ("inputs", "outputs", "bias")}
    lacking = without_units(replace(model, network=replace(model.network, **arrays)), 1)
    with pytest.raises(RecoveryError, match="at least 1 of the network's units is"):
        verify(lacking, oracle, **QUICK)


@pytest.mark.parametrize(("bias", "cause"), [(30, "at least 1 of"), (1e5, "could hide a unit")])
def test_a_large_bias_does_not_hide_a_faint_unit(bias, cause):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0, "gelu", batch_first=True, norm_first=True)
    layer.linear2.bias.data[3] += bias
    layer.linear2.weight.data[:, 0] *= 0.01
    oracle, truth = headwise.from_torch(layer), headwise.read_weights(layer, part="whole")
    assert bias > 30 or verify(truth, oracle, **QUICK).verified
    layer.linear2.weight.data[:, 0] = 0
    with pytest.raises(RecoveryError, match=cause):
        verify(headwise.read_weights(layer, part="whole"), oracle, **QUICK)


@pytest.mark.parametrize("fault", ["W", "gain", "parallel", "eps", "activation"])
def test_verify_refuses_another_block(recovered, fault):
    changes = {"eps": {"eps": 1e-2}, "activation": {"activation": "silu"}}.get(fault, {})
    module = Whole(Network(**changes), parallel=fault == "parallel")
    if fault in ("W", "gain"):
        module.first = spoiled(module.first, fault)
    with pytest.raises(RecoveryError, match="does not pass"):
        verify(recovered.model, oracle_of(module), **QUICK)


@pytest.mark.parametrize(
    ("module", "cause"),
    [
        (lambda: Whole(Experts()), "mixture of experts"),
        (lambda: Whole(Network("tanh")), "activation"),
        (lambda: Whole(Network("leaky")), "leaky activation"),
        (lambda: nn.Sequential(Whole(Network()), Whole(Network(seed=2))), "stack"),
        (
            lambda: randomised(nn.TransformerEncoderLayer(D, 2, 32, 0, batch_first=True)),
            "post-norm",
        ),
        (lambda: Sublayer(d=D), "use `recover`"),
    ],
)
def test_another_kind_of_block_is_refused_with_its_cause(module, cause):
    with pytest.raises(RecoveryError, match=cause):
        recover_whole_block(oracle_of(module()), D, **QUICK)


def test_a_bound_on_the_units_is_kept():
    with pytest.raises(RecoveryError, match="max_units=30"):
        recover_whole_block(oracle_of(Whole(Network())), D, max_units=30, **QUICK)


@pytest.mark.parametrize(
    "bad",
    [{"max_units": 0}, {"activation": "tanh"}, {"device": "abacus"}, {"method": headwise.Fit()}],
)
def test_a_bad_argument_is_refused_before_any_query(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        recover_whole_block(pytest.fail, D, **bad)


def test_a_run_resumes_and_its_observer_sees_every_query(recovered, tmp_path):
    oracle, asked, seen = oracle_of(Whole(Network())), [], []
    options = QUICK | {"checkpoint": tmp_path / "answers"}
    with pytest.raises(BudgetExceeded):
        recover_whole_block(oracle, D, max_queries=recovered.queries * 3 // 4, **options)
    resumed = recover_whole_block(
        lambda X: asked.append(len(X)) or oracle(X),
        D,
        observer=lambda _, X, __: seen.append(len(X)),
        **options,
    )
    assert 0 < sum(asked) < recovered.queries / 2
    assert sum(seen) == resumed.queries
    assert headwise.distance(resumed.model, recovered.model) == 0


def test_the_plot_has_a_row_for_the_units(recovered):
    titles = [axes.get_title() for axes in recovered.plot(without_units(recovered.model, 1)).axes]
    assert {"Units", "Units' errors", "Head 1: W"} <= set(titles)


def test_the_command_recovers_and_compares(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"hidden_size": 24, "num_attention_heads": 2, "n_inner": 32}
    tiny("gpt2", **sizes, scale_attn_weights=False).save_pretrained("host")
    found = run_json("recover host --layer 1 --whole-block --seed 0 -o block.safetensors")
    assert (found["model"]["units"], len(found["unit_uncertainty"])) == (32, 32)
    assert isinstance(headwise.load("block.safetensors"), Block)
    assert "32 units match" in run("compare block.safetensors host").stdout
    run("compare block.safetensors host --layer 0", status=1)
    assert "--whole-block" in run("recover host --max-units 5", status=2).stderr


def test_an_audit_reports_the_units():
    layer = nn.TransformerEncoderLayer(D, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    found = headwise.audit(randomised(layer), max_queries=[100], steps=0, rng=0, tell=len)
    plain, budget = found.rows
    assert (plain.finding, plain.method, plain.units, plain.heads) == (
        "leaks",
        "whole block",
        32,
        2,
    )
    assert plain.copy_error < 1e-3
    assert budget.units is None


def test_an_unknown_that_is_held_gets_no_slope_from_rounding():
    """BLAS may round equal rows unequally, and a step would follow that slope without limit."""
    rng = np.random.default_rng(0)
    slopes = _differences(lambda x: rng.normal(3 * x, 1e-15), np.array([0, 0.1]), np.ones(2))
    assert not slopes[0].any()
    assert slopes[1] == pytest.approx([0, 3])
