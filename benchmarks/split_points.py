"""Small torch modules of the shapes that owners deploy, for the audit's benchmarks."""

import torch
from torch import nn


def block(dim=32, heads=4, activation="gelu", norm_first=True):
    options = {"batch_first": True, "norm_first": norm_first}
    return nn.TransformerEncoderLayer(dim, heads, 2 * dim, 0.0, activation, **options)


class Positions(nn.Module):
    def __init__(self, dim=32):
        super().__init__()
        self.table = nn.Parameter(0.3 * torch.randn(512, dim))

    def forward(self, x):
        return x + self.table[: x.shape[1]]


class Causal(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1]))


class Bare(nn.MultiheadAttention):
    def forward(self, x):
        return super().forward(x, x, x, need_weights=False)[0]


MODULES = {
    "A pre-norm block": block,
    "A post-norm layer": lambda: block(norm_first=False),
    "Two blocks": lambda: nn.Sequential(block(), block()),
    "Learned positions and a block": lambda: nn.Sequential(Positions(), block()),
    "A block, a norm and a linear head": lambda: nn.Sequential(
        block(), nn.LayerNorm(32), nn.Linear(32, 50)
    ),
    "A causal block": lambda: Causal(block()),
    "A ReLU block with two heads": lambda: block(heads=2, activation="relu"),
    "Attention alone": lambda: Bare(32, 4, batch_first=True),
}


def drawn(name, seed):
    torch.manual_seed(seed)
    return MODULES[name]().eval()


def in_function(module):
    return torch.no_grad()(lambda X: module(torch.tensor(X).float()))
