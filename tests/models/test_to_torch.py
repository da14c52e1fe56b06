import numpy as np
import pytest
import torch
from oracles import multihead, oracle, weights

from headwise import Attention, equivalent, from_torch, read_weights, recover

x = torch.tensor(np.random.default_rng(0).normal(size=(3, 5, 8)))


@pytest.mark.parametrize("causal", [False, True])
def test_it_stands_in_for_multihead_attention(causal):
    module = multihead(8, 2, batch_first=True)
    mask = torch.ones(5, 5, dtype=torch.bool).triu(1) if causal else None
    copy = read_weights(module).to_torch(causal=causal)
    torch.testing.assert_close(copy(x), module(x, x, x, attn_mask=mask)[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("outputs", [None, 1, 3])
@pytest.mark.parametrize("heads", [0, 2])
def test_each_position_is_the_model_on_its_prefix(heads, outputs):
    parts = weights(8, heads, 0, outputs, extras=True)
    expected = torch.stack([oracle(parts)(x[:, :n].numpy()) for n in range(1, 6)], dim=1)
    copy = Attention(**parts).to_torch()
    torch.testing.assert_close(copy(x), expected, rtol=0, atol=1e-12)
    torch.testing.assert_close(copy(x.float()), expected.float())
    assert equivalent(recover(from_torch(copy), rng=0).model, Attention(**parts))


class LastOnly(torch.nn.Module):
    """No parameters, no declared dimension, and an output as wide as the first queries are long."""

    def forward(self, x):
        return x.mean(dim=1)[:, :3], "and something else"


def test_a_plain_module_that_returns_the_last_output_alone():
    model = recover(from_torch(LastOnly(), dtype="float64"), 4, rng=0).model
    assert equivalent(model, Attention(np.zeros((1, 4, 4)), [np.eye(4, 3)]))


def test_a_subclass_runs_its_own_forward():
    class Doubled(torch.nn.MultiheadAttention):
        def forward(self, x):
            return 2 * super().forward(x, x, x)[0]

    module = Doubled(8, 2, batch_first=True, dtype=torch.float64)
    np.testing.assert_allclose(from_torch(module)(x.numpy()), module(x)[:, -1].detach(), atol=1e-12)
    with pytest.raises(TypeError, match="cannot be read"):
        read_weights(module)


class HandWritten(torch.nn.Module):
    """Its one Linear does not take the tokens, and it keeps its last attention weights."""

    def __init__(self):
        super().__init__()
        self.inner = torch.nn.Parameter(torch.randn(8, 3).double() / 3)
        self.outer = torch.nn.Linear(3, 8, dtype=torch.float64)

    def forward(self, x):
        z = x @ self.inner
        self.kept = (z @ z.mT).softmax(-1)
        return self.outer(self.kept @ z)


def test_a_hand_written_module_that_has_been_run():
    torch.manual_seed(0)
    module = HandWritten()
    expected = module(x)[:, -1].detach()
    assert from_torch(module).dim is None
    model = recover(from_torch(module, dim=8), rng=0).model
    np.testing.assert_allclose(model(x.numpy()), expected, atol=1e-10)
