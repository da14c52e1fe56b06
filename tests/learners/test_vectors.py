import numpy as np
import pytest
import torch
from oracles import assert_promises, multihead, oracle, weights

from headwise import Attention, RecoveryError, distance, from_torch, read_weights, recover


def recovered(parts, dtype=torch.float64, error=1e-10, **options):
    result = recover(oracle(parts, dtype), parts["W"].shape[1], rng=0, **options)
    assert distance(result.model, Attention(**parts)) <= error
    assert_promises(result, Attention(**parts))
    return result


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-10), (torch.float32, 1e-3)])
@pytest.mark.parametrize(("dim", "outputs"), [(4, 2), (3, 40), (21, 2), (21, 9), (37, 64)])
def test_any_width_of_output(dim, outputs, dtype, error):
    recovered(weights(dim, 3, 0, outputs, extras=True), dtype, error)


def test_wide_outputs_take_far_fewer_queries_than_parameters():
    parts = weights(64, 4, 0, 64, extras=True)
    assert recovered(parts).queries < parts["W"].size / 5


@pytest.mark.parametrize("overlap", ["equal", "one output direction", "multiples"])
def test_value_maps_that_overlap(overlap):
    parts = weights(20, 3, 0, 32, extras=True)
    v = parts["v"]
    parts["v"] = {
        "equal": v[[0, 0, 2]],
        "one output direction": v[:, :, :1] * v[0, 0],
        "multiples": v[0] * np.array([1, -2, 3])[:, None, None],
    }[overlap]
    recovered(parts)


@pytest.mark.parametrize("sizes", [[1, 1e-2, 1e-4], [1e3, 1, 1], [1, 0, 1]])
@pytest.mark.parametrize("extras", [False, True])
def test_heads_of_very_different_sizes(sizes, extras):
    parts = weights(32, 3, 0, 64, extras=extras)
    parts["W"] *= np.array(sizes)[:, None, None]
    recovered(parts, error=1e-8)


def test_a_large_bias_in_float32():
    parts = weights(32, 3, 0, 64, rank=8, extras=True)
    parts["query_bias"] *= 100
    assert recovered(parts, torch.float32, 1).error < 1e-3


@pytest.mark.parametrize(("dim", "heads"), [(8, 2), (64, 4)])
def test_the_fast_svd_may_fail_to_converge(dim, heads, monkeypatch):
    def failing(x, *args, compute_uv=True):
        if compute_uv:
            raise np.linalg.LinAlgError("SVD did not converge")
        return svd(x, compute_uv=False)

    svd, module = np.linalg.svd, multihead(dim, heads)
    monkeypatch.setattr(np.linalg, "svd", failing)
    assert distance(recover(from_torch(module), rng=0).model, read_weights(module)) < 1e-10


def test_a_limit_on_length():
    recovered(weights(20, 2, 0, 64, extras=True), max_length=3)


def test_a_torch_layer_is_kept_and_stored_as_factors(tmp_path):
    module = multihead(128, 8)
    result = recover(from_torch(module), rng=0)
    assert distance(result.model, read_weights(module)) < 1e-10
    result.model.save(tmp_path / "model")
    assert (tmp_path / "model").stat().st_size < (result.model.W.nbytes + result.model.v.nbytes) / 2
    with pytest.raises(RecoveryError, match="but rank=8"):
        recover(from_torch(module), rng=0, rank=8)


class Block(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.attention, self.run = multihead(8, 2, batch_first=True), run

    def forward(self, x):
        return self.run(lambda x: self.attention(x, x, x)[0], x)


def test_a_residual_connection_is_the_skip():
    block = Block(lambda attend, x: x + attend(x))
    model, inner = recover(from_torch(block), rng=0).model, read_weights(block.attention)
    np.testing.assert_allclose(model.skip, np.eye(8), atol=1e-12)
    bare = Attention(model.W, model.v, query_bias=model.query_bias, offset=model.offset)
    assert distance(bare, inner) < 1e-12


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda attend, x: attend(x) + attend(x).relu(), "feed-forward"),
        (lambda attend, x: torch.nn.functional.gelu(attend(x)), "feed-forward"),
        (lambda attend, x: attend(x + torch.arange(x.shape[1]).sin()[:, None]), "Additive"),
    ],
)
def test_layers_outside_the_model_get_their_reason(run, reason, dtype):
    with pytest.raises(RecoveryError, match=reason):
        recover(from_torch(Block(run), dtype=dtype), rng=0, max_queries=600)
