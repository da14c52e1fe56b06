from contextlib import suppress

import mpmath
import numpy as np
import pytest
import torch
from commands import run, run_json
from oracles import DATA, Counted, transformer_weights
from transformer import Block, random_transformer, trained_transformer, trial

from headwise import (
    Attention,
    BudgetExceeded,
    Interpolation,
    OracleError,
    RecoveryError,
    Transformer,
    compare,
    equivalent,
    from_torch,
    load,
    recover_transformer,
)


def reference(W, B, w, skip):
    """On torch's own attention."""

    def answer(X):
        x = torch.tensor(X)
        inputs = x[:, -1] @ torch.tensor(skip).T
        for h in range(len(W)):
            query = (x[:, -1] @ torch.tensor(W[h]).T)[:, None]
            mean = torch.nn.functional.scaled_dot_product_attention(query, x, x, scale=1.0)
            inputs = inputs + mean[:, 0] @ torch.tensor(B[:, h]).T
        return inputs.relu().numpy() @ w

    return answer


def assert_same_function(model, target, limit=1e-9):
    for length in (1, 2, 5, 30):
        X = np.random.default_rng(length).standard_normal((300, length, model.dim))
        assert np.linalg.norm(model(X) - target(X)) <= limit * np.linalg.norm(target(X))


def test_the_model_and_its_torch_module_agree_with_torchs_attention():
    given = transformer_weights(4, 3, 5, skip=True)
    model, X = Transformer(**given), np.random.default_rng(0).standard_normal((6, 4, 4))
    assert_same_function(model, reference(**given), 1e-14)
    assert all(np.array_equal(getattr(model, name), array) for name, array in given.items())
    every = model.to_torch()(torch.tensor(X)).detach().numpy()
    assert np.allclose(every, np.transpose([model(X[:, : n + 1]) for n in range(4)]), 0, 1e-13)
    assert np.allclose(model.odd_part()(X), model(X) - model(-X), 0, 1e-13)
    assert isinstance((precise := model.oracle(50)(X))[0], mpmath.mpf)
    assert np.allclose(precise.astype(float), model(X), 0, 1e-13)


@pytest.mark.parametrize("name", ["W", "B", "w", "skip"])
def test_a_wrong_shape_is_named(name):
    given = transformer_weights(3, 2, 4)
    with pytest.raises(ValueError, match=f"{name} must have shape"):
        Transformer(**given | {name: given[name][None]})


def test_files(tmp_path):
    given = transformer_weights(3, 2, 4, skip=True)
    Transformer(**given).save(tmp_path / "new.safetensors")
    for path in (
        tmp_path / "new.safetensors",
        DATA / "transformer-v1.safetensors",
    ):
        assert all(np.array_equal(getattr(load(path), name), x) for name, x in given.items())


def test_equivalence_is_of_functions():
    given = transformer_weights(3, 2, 4)
    model, (W, B, w, _) = Transformer(**given), given.values()
    assert equivalent(model, Transformer(W[::-1], 3 * B[::-1, ::-1], w[::-1] / 3))
    flipped = Transformer(W, -B, -w)  # it has the same odd part
    assert equivalent(model.odd_part(), flipped.odd_part())
    assert not equivalent(model, flipped)
    with pytest.raises(TypeError, match="odd_part"):
        compare(model, Attention.random(3, 2))


@pytest.mark.parametrize("skip", [False, True])
@pytest.mark.parametrize(
    "size", [(3, 2, 4), (4, 3, 8), (3, 2, 16), (2, 3, 4), (3, 0, 3), (16, 2, 6)]
)
def test_theorem_5_3(size, skip):
    given = transformer_weights(*size, skip=skip or not size[1])
    counted = Counted(reference(**given))
    result = recover_transformer(counted, size[0], rng=0)
    assert (result.model.heads, result.model.units) == size[1:]
    assert result.model.skip.any() == given["skip"].any()
    assert_same_function(result.model, reference(**given))
    assert result.queries == sum(result.queries_by_stage.values()) == counted.queries
    found = compare(result.model, Transformer(**given))
    assert all(match.error <= 10 * result.uncertainty[match.a] for match in found.matched)


@pytest.mark.parametrize("options", [{}, {"method": Interpolation(), "heads": 2}])
def test_the_papers_count(options):
    hidden = Transformer(**transformer_weights(3, 2, 4))
    result = recover_transformer(hidden.oracle(digits=80), rng=0, **options)
    assert result.queries_by_stage["learn"] == 2 * (4 * 2 * 3**2 - 2 * 2 + 1)
    assert equivalent(result.model, hidden)


@pytest.mark.parametrize("size", [(3, 2, 1), (1, 1, 2)])
def test_a_single_kink(size):
    hidden = Transformer(**transformer_weights(*size))
    assert equivalent(recover_transformer(hidden, rng=0).model, hidden)


def test_a_bump_whose_jumps_cancel_is_found_or_refused():
    right = []
    for seed in range(5):
        W, B, w, _ = transformer_weights(3, 1, 4, seed).values()
        bump = B[2] + 0.03 * np.multiply.outer([1, 0, -1], B[3])
        hidden = Transformer(W, [*B[:2], *bump], [*w[:2], 30, -60, 30])
        with suppress(RecoveryError):
            right.append(equivalent(recover_transformer(hidden, rng=seed).model, hidden, 1e-8))
    assert len(right) >= 3
    assert all(right)


def test_the_uncertainty_covers_a_unit_that_is_too_faint_to_find():
    given = transformer_weights(3, 2, 4)
    given["w"][0] *= 1e-12
    result = recover_transformer(reference(**given), 3, rng=0)
    found = compare(result.model, Transformer(**given))
    assert all(match.error <= 10 * result.uncertainty[match.a] for match in found.matched)


def test_float32():
    target = random_transformer(4, 2, 5, "float32", np.random.default_rng(0))
    assert_same_function(recover_transformer(target, 4, rng=0).model, target, 1e-4)


def test_a_trained_block_of_torchs_own_modules():
    target = trained_transformer("float64", 0)
    assert_same_function(recover_transformer(target, rng=0).model, target)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("factor", "apart"), [(2, 0), (-1, 0), (1, 1e-3), (1, 1e-6)])
def test_parallel_opposite_and_nearby_units(factor, apart, seed):
    given = transformer_weights(4, 2, 5, seed)
    given["B"][1] = factor * given["B"][0] + apart * given["B"][1]
    result = recover_transformer(reference(**given), 4, rng=seed)
    assert equivalent(result.model, Transformer(**given), 1e-5 if apart == 1e-6 else 1e-9)


def test_a_head_with_no_effective_value_is_named():
    given = transformer_weights(3, 2, 4)
    w = given["w"]
    given["B"][:, 0] -= np.outer(w, w @ given["B"][:, 0]) / (w @ w)
    with pytest.raises(RecoveryError, match="effective value"):
        recover_transformer(reference(**given), 3, rng=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", ["biases", "GELU", "query bias"])
def test_other_networks_are_refused_by_name(fault, seed, dtype):
    torch.manual_seed(seed)
    block = Block(
        bias=fault == "biases", activation=torch.nn.GELU if fault == "GELU" else torch.nn.ReLU
    )
    if fault == "query bias":
        block.attention.in_proj_bias = torch.nn.Parameter(
            torch.cat([torch.ones(8), torch.zeros(16)])
        )
    counted = Counted(from_torch(block, dtype=dtype))
    with pytest.raises(RecoveryError, match=f"(with|such as|has a) {fault}(?! is)"):
        recover_transformer(counted, 8, rng=seed)
    assert counted.queries < 100


def test_limits_hold():
    counted = Counted(reference(**transformer_weights(3, 2, 4)))
    result = recover_transformer(counted, 3, max_norm=6, max_length=4, rng=0)
    assert counted.largest_norm <= 6
    assert counted.longest <= 4
    counted.queries = 0
    with pytest.raises(BudgetExceeded):
        recover_transformer(
            counted, 3, max_norm=6, max_length=4, rng=0, max_queries=result.queries - 1
        )
    assert counted.queries < result.queries
    with pytest.raises(OracleError, match="one output"):
        recover_transformer(lambda X: X[:, -1], 3)


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = transformer_weights(3, 2, 4)
    Transformer(**given).save("hidden.safetensors")
    Transformer(given["W"], -given["B"], -given["w"]).save("other.safetensors")
    found = run_json("recover hidden.safetensors --transformer -o copy.safetensors --seed 0")
    assert found["model"]["units"] == 4
    run("compare copy.safetensors hidden.safetensors")
    run("compare copy.safetensors other.safetensors", 1)


def test_kinks_that_nearly_coincide_cost_a_new_path_and_not_a_new_run():
    error, queries = trial((16, 4, 32), "float64", 88)
    assert error <= 1e-8
    assert queries <= 12_000
