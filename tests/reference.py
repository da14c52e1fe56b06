"""Targets for the tests. They run on torch's own attention, and share no code with headwise."""

import numpy as np
import torch

import headwise

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def weights(dim, heads, seed, outputs=None, rank=None, extras=False):
    """The keyword arguments of a random `Attention`."""
    rng = np.random.default_rng(seed)
    tail = () if outputs is None else (outputs,)

    def draw(*shape):
        return rng.normal(0, dim**-0.5, shape)

    W = draw(heads, dim, dim)
    if rank:
        W = draw(heads, dim, rank) @ rng.normal(0, rank**-0.5, (heads, rank, dim))
    return {
        "W": W,
        "v": draw(heads, dim, *tail),
        "query_bias": extras * draw(heads, dim),
        "skip": extras * draw(dim, *tail),
        "offset": extras * draw(*tail),
    }


def oracle(parts, dtype=torch.float64):
    W, v, bias, skip, offset = (
        torch.tensor(parts[name], dtype=dtype)
        for name in ("W", "v", "query_bias", "skip", "offset")
    )

    def answer(X):
        x = torch.tensor(X, dtype=dtype)
        output = x[:, -1] @ skip + offset
        for h in range(len(W)):
            query = (x[:, -1] @ W[h].T + bias[h])[:, None]
            mean = torch.nn.functional.scaled_dot_product_attention(query, x, x, scale=1.0)
            output = output + mean[:, 0] @ v[h]
        return output

    return answer


def multihead(dim, heads, seed=0, **options):
    """A float64 `nn.MultiheadAttention` with biases that are not zero. It is in train mode."""
    torch.manual_seed(seed)
    module = torch.nn.MultiheadAttention(dim, heads, dtype=torch.float64, **options)
    for name, parameter in module.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter, std=0.3)
    return module


class Counted:
    def __init__(self, function):
        self.function = function
        self.queries = self.tokens = self.largest_batch = self.longest = self.largest_norm = 0

    def __call__(self, X):
        self.queries += len(X)
        self.tokens += X.shape[0] * X.shape[1]
        self.largest_batch = max(self.largest_batch, len(X))
        self.longest = max(self.longest, X.shape[1])
        self.largest_norm = max(self.largest_norm, np.linalg.norm(X, axis=2).max())
        return self.function(X)


def assert_promises(result, truth):
    """What every returned `Recovery` promises, against the true `Attention`."""
    found = headwise.compare(result.model, truth)
    assert result.verified
    assert result.error <= min(result.noise ** (1 / 3), 0.1)
    assert all(match.error <= 10 * result.uncertainty[match.a] for match in found.matched)
    assert all(head.effect <= 10 * result.error for head in found.unmatched)
