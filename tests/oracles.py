"""Targets that the tests share. The oracles run on torch or mpmath, and use none of headwise."""

from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from mpmath import mp
from torch import nn

import headwise
from headwise import (
    Attention,
    BudgetExceeded,
    Fit,
    Norm,
    Transformer,
    recover,
    recover_from_labels,
    recover_transformer,
)
from headwise.models.attention import unwrap, wrap

DATA = Path(__file__).parent / "data"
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


def mp_oracle(parts, digits):
    def one(x):
        q, output = x[-1], mp.fdot(x[-1], parts["skip"]) + parts["offset"][()]
        for W, v, bias in zip(parts["W"], parts["v"], parts["query_bias"], strict=True):
            key = [mp.fdot(row, q) + b for row, b in zip(W, bias, strict=True)]
            weights = [mp.exp(mp.fdot(token, key)) for token in x]
            output += mp.fdot(weights, [mp.fdot(token, v) for token in x]) / mp.fsum(weights)
        return output

    def answer(X):
        with mp.workdps(digits):
            return [one(x) for x in np.asarray(X).tolist()]

    return answer


def long_twins(parts, apart, digits):
    """Make the second head's W differ from the first's by a tiny amount."""
    W = parts["W"].astype(object)
    with mp.workdps(digits):
        W[1] = W[0] + W[1] * mp.mpf(apart)
    return parts | {"W": W}


NORMS = [None, *((kind, where) for kind in ("layer", "rms") for where in ("before", "after"))]


def arguments(seed=0, norm=None, rotary=True, d=8):
    """For `Attention.from_qkv`: two heads with every bias, and a residual."""
    rng = np.random.default_rng(seed)
    return {
        **{name: rng.normal(0, 0.5, (d, d)) for name in "qkvo"},
        **{f"{name}_bias": rng.normal(0, 0.5, d) for name in "qkvo"},
        "heads": 2,
        "residual": True,
        "norm": norm and Norm(*norm, 1e-3, rng.uniform(0.5, 2, d), rng.normal(size=d)),
        "angles": np.array([0.7, 0.01]) if rotary else None,
    }


def deployed(seed=0, norm=None, rotary=True, **changes):
    return Attention.from_qkv(**arguments(seed, norm, rotary) | changes)


def changed(model, **fields):
    return wrap(replace(unwrap(model), **fields))


TORCH_NORMS = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}


QUICK = {"rng": 0, "check_length": 32}


def randomised(module, seed=0):
    """With weights of ordinary size, gains that are not one, and biases that are not zero."""
    torch.manual_seed(seed)
    for part in module.modules():
        for name, x in part.named_parameters(recurse=False):
            if isinstance(part, tuple(TORCH_NORMS.values())) and name == "weight":
                nn.init.uniform_(x, 0.6, 1.4)
            else:
                nn.init.normal_(x, std=x.shape[1] ** -0.5 if x.ndim == 2 else 0.2)
    return module.eval()


class Sublayer(nn.Module):
    def __init__(self, kind="layer", where="before", eps=1e-5, residual=True, d=24, heads=2):
        super().__init__()
        self.kind, self.where, self.residual = kind, where, residual
        self.norm = TORCH_NORMS[kind](d, eps=eps)
        self.attention = nn.MultiheadAttention(d, heads, batch_first=True)
        randomised(self)

    def forward(self, x):
        y = self.norm(x) if self.where == "before" else x
        y = self.attention(y, y, y, need_weights=False)[0] + self.residual * x
        return y if self.where == "before" else self.norm(y)

    def truth(self):
        def array(x):
            return None if x is None else x.detach().double().numpy()

        inner, norm = self.attention, self.norm
        biases = np.split(array(inner.in_proj_bias), 3)
        gain, bias = array(norm.weight), array(getattr(norm, "bias", None))
        return Attention.from_qkv(
            *np.split(array(inner.in_proj_weight), 3),
            array(inner.out_proj.weight),
            inner.num_heads,
            **dict(zip(["q_bias", "k_bias", "v_bias"], biases, strict=True)),
            o_bias=array(inner.out_proj.bias),
            norm=Norm(self.kind, self.where, norm.eps, gain, bias),
            residual=self.residual,
        )


def oracle_of(module, dtype=torch.float32):
    module = deepcopy(module).to(dtype)

    @torch.no_grad()
    def oracle(X):
        return module(torch.tensor(X).to(dtype))[:, -1].double().numpy()

    return oracle


def tokens(d, size=1.0, length=6):
    return size * np.random.default_rng(5).normal(0.3, 1, (20, length, d))


def gap(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def spoiled(module, fault):
    module = deepcopy(module)
    if fault == "W":
        module.attention.in_proj_weight.data[:4] *= 1.5
    elif fault == "gain":
        module.norm.weight.data[3] *= 1.5
    else:
        module.norm.eps *= 3 if module.where == "before" else 1000
    return module


class Knows:
    def __init__(self, model):
        self.model = model

    def learn(self, problem):
        return self.model


def assert_resumes(function, oracle, dim, path):
    asked = []

    def counted(X):
        asked.append(len(X))
        return oracle(X)

    whole = function(oracle, dim, **QUICK)
    with suppress(BudgetExceeded):
        function(oracle, dim, checkpoint=path, max_queries=whole.queries * 3 // 4, **QUICK)
    resumed = function(counted, dim, checkpoint=path, **QUICK)
    assert 0 < sum(asked) < 0.7 * whole.queries
    np.testing.assert_array_equal(resumed.model.W, whole.model.W)


def encoder_layer(norm_first=True, seed=0):
    layer = nn.TransformerEncoderLayer(32, 2, 64, 0, batch_first=True, norm_first=norm_first)
    return randomised(layer, seed)


def transformer_weights(dim, heads, units, seed=0, skip=False):
    rng = np.random.default_rng(seed)
    shapes = {"W": (heads, dim, dim), "B": (units, heads, dim), "w": (units,), "skip": (units, dim)}
    drawn = {name: rng.normal(0, dim**-0.5, shape) for name, shape in shapes.items()}
    return drawn | {"skip": skip * drawn["skip"]}


def low_rank(heads, rank, seed, dim=24):
    rng = np.random.default_rng(seed)
    parts = weights(dim, heads, seed, dim, rank, extras=True)
    left, right = rng.normal(0, dim**-0.5, (2, heads, dim, rank))
    return parts | {"v": left @ right.mT, "W": parts["W"] / 2}


HIDDEN = Attention.random(3, 2, rng=0)


PROBLEMS = {
    "isolation": (recover, HIDDEN, {}),
    "interpolation": (recover, HIDDEN.oracle(60), {}),
    "fit": (recover, HIDDEN, {"method": Fit()}),
    "limited fit": (recover, HIDDEN, {"max_norm": 4}),
    "transformer": (recover_transformer, Transformer(**transformer_weights(3, 2, 3)), {}),
    "labels": (recover_from_labels, lambda X: HIDDEN(X) > 0, {}),
}
