"""One-layer ReLU Transformers, H and m not given. An argument sets the runs a row, or 100."""

import sys

import numpy as np
import torch
from harness import Table, attempt, in_parallel

import headwise

SIZES = [(3, 2, 4), (4, 3, 8), (8, 4, 16), (16, 4, 32), (3, 2, 16), "trained"]


def random_transformer(dim, heads, units, dtype, rng):
    shapes = (heads, dim, dim), (units, heads, dim), (units,)
    W, B, w = (rng.normal(0, shape[-1] ** -0.5, shape).astype(dtype) for shape in shapes)

    def answer(X):
        X = X.astype(dtype)
        scores = (X[:, -1] @ W.mT).transpose(1, 0, 2) @ X.mT
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        means = weights / weights.sum(axis=-1, keepdims=True) @ X
        return np.maximum(means.reshape(len(X), -1) @ B.reshape(units, -1).T, 0) @ w

    return answer


class Block(torch.nn.Module):
    """torch's own modules, with a residual connection round the attention."""

    def __init__(self, dim=8, heads=2, units=12, bias=False, activation=torch.nn.ReLU):
        super().__init__()
        self.attention = torch.nn.MultiheadAttention(dim, heads, bias=False, batch_first=True)
        layers = torch.nn.Linear(dim, units, bias), activation(), torch.nn.Linear(units, 1, bias)
        self.network = torch.nn.Sequential(*layers)

    def forward(self, x):
        q = x[:, -1:]
        return self.network(q + self.attention(q, x, x, need_weights=False)[0])[:, 0, 0]


def trained_transformer(dtype, seed):
    """It learns the size of entry 0 of the token that is most like the last."""
    torch.manual_seed(seed)
    block = Block()
    adam = torch.optim.Adam(block.parameters(), 1e-2)
    for _ in range(200):
        x = torch.randn(64, 6, 8)
        nearest = (x[:, :-1] * x[:, -1:]).sum(2).argmax(1)
        adam.zero_grad()
        torch.nn.functional.mse_loss(block(x), x[torch.arange(64), nearest, 0].abs()).backward()
        adam.step()
    return headwise.from_torch(block, dtype=dtype, dim=8)


def trial(size, dtype, seed):
    """The output error at the worst length from 1 to 30, and the queries; None if it raised."""
    rng = np.random.default_rng([6, seed])
    trained = size == "trained"
    oracle = trained_transformer(dtype, seed) if trained else random_transformer(*size, dtype, rng)
    dim = 8 if trained else size[0]
    if (result := attempt(headwise.recover_transformer, oracle, dim, rng=rng)) is None:
        return None
    fresh = [rng.standard_normal((60, n, dim)) for n in range(1, 31)]
    errors = [
        np.linalg.norm(result.model(X) - oracle(X)) / np.linalg.norm(oracle(X)) for X in fresh
    ]
    return max(errors), result.queries


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    table = Table("(d,H,m)", "Type", "Returned", "Worst error", "Median queries", "Most queries")
    for dtype, runs in (("float64", count), ("float32", max(count // 10, 1))):
        for size in SIZES:
            found = list(filter(None, in_parallel(trial, [(size, dtype, s) for s in range(runs)])))
            errors, queries = zip(*found or [(np.nan, 0)], strict=True)
            met = len(found) >= 0.98 * runs and max(errors) <= 1e-8 and max(queries) <= 12_000
            cells = f"{len(found)} of {runs}", max(errors), int(np.median(queries)), max(queries)
            table.row(size, dtype, *cells, met=met if dtype == "float64" else None)
    sys.exit(Table.missed)
