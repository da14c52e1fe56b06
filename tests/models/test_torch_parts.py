"""`to_torch` with norms, rotary positions, padding and a cache."""

import numpy as np
import pytest
import torch
from oracles import NORMS, changed, deployed

from headwise import Attention
from headwise.models.attention import unwrap

X = torch.tensor(np.random.default_rng(0).normal(size=(3, 9, 8)))


def by_prefix(model, x):
    return np.stack([model(x[:, : i + 1]) for i in range(x.shape[1])], axis=1)


@pytest.mark.parametrize("rotary", [False, True])
@pytest.mark.parametrize("norm", NORMS)
def test_every_position_equals_the_model(norm, rotary):
    model = deployed(1, norm, rotary)
    np.testing.assert_allclose(model.to_torch()(X).detach(), by_prefix(model, X), atol=1e-11)


@pytest.mark.parametrize("rank", [None, 1, 2])
def test_plain_heads_may_stand_beside_rotary_ones(rank):
    rotating, plain = deployed(), deployed(1, rotary=False, heads=8 // (rank or 4))
    if rank is None:
        plain = Attention(plain.W, plain.v, query_bias=plain.query_bias)
    model = changed(rotating, heads=unwrap(rotating).heads + unwrap(plain).heads)
    np.testing.assert_allclose(model.to_torch()(X).detach(), by_prefix(model, X), atol=1e-11)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("rotary", [False, True])
def test_padding_changes_nothing(rotary, causal):
    module = deployed(2, ("rms", "before"), rotary).to_torch(causal)
    mask = torch.tensor([[0] * 4 + [1] * 5, [1] * 6 + [0] * 3, [1, 0, 1] * 3])
    assert module(X, mask).isfinite().all()
    padded = module(X.where(mask.bool()[..., None], torch.nan), mask)
    for x, y, real in zip(X, padded, mask.bool(), strict=True):
        torch.testing.assert_close(y[real], module(x[None, real])[0])


def test_positions_set_the_distances():
    model = deployed(3, k_bias=None)
    module, far = model.to_torch(), 10**6 + torch.arange(9)[None]
    torch.testing.assert_close(module(X, positions=far), module(X))
    still = module(X, positions=torch.zeros(3, 9)).detach()
    np.testing.assert_allclose(still, by_prefix(model.at_distance(0), X), atol=1e-11)
    # A narrower type must not round the angles.
    narrow = model.to_torch().bfloat16().float()
    torch.testing.assert_close(narrow(X, positions=far), narrow(X), atol=1e-4, rtol=1e-4)
    assert (narrow(X, positions=far - 10**6) - module(X)).norm() < 0.03 * module(X).norm()


def test_decoding_with_a_cache_equals_one_pass():
    module, positions = deployed(4, ("layer", "before")).to_torch(), torch.arange(9)[None]
    cache = module.keys_and_values(X[:, :6], positions[:, :6])
    new = module.keys_and_values(X[:, 6:], positions[:, 6:])
    keys, values = (torch.cat(pair, dim=2) for pair in zip(cache, new, strict=True))
    allowed = torch.ones(3, 9, dtype=torch.bool).tril(6)
    found = module.attend(X[:, 6:], positions[:, 6:], keys, values, allowed)
    torch.testing.assert_close(found, module(X)[:, 6:])


def test_a_plain_models_state_is_its_six_arrays():
    state = deployed(rotary=False).to_torch().state_dict()
    assert list(state) == ["key", "query", "value", "output", "skip", "offset"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"mask": torch.ones(9, 9)}, r"mask must have shape \(3, 9\)"),
        ({"positions": torch.arange(9)}, "positions must have shape"),
        ({"mask": torch.full((3, 9), -torch.inf)}, "true or 1 for real tokens"),
    ],
)
def test_bad_masks_and_positions_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        deployed().to_torch()(X, **given)
