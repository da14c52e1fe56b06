"""Fit with tokens no longer than 2√d. An argument sets the runs for each row, or 100."""

import sys

import numpy as np
import torch
from harness import Table, attempt, in_parallel, plain_attention, random_weights

import headwise

LIMITS = {"float64": 1e-10, "noise of 2e-3": 1e-2, "bfloat16": 1e-2}


def target(kind, W, v, rng):
    """An oracle, and the model that it stands for."""
    if kind != "bfloat16":
        exact, noise = plain_attention(W, v, "float64"), 0 if kind == "float64" else 2e-3
        return lambda X: exact(X) + noise * rng.standard_normal(len(X)), headwise.Attention(W, v)
    W, v = torch.tensor(W).bfloat16(), torch.tensor(v).bfloat16()

    def answer(X):
        x = torch.tensor(X).bfloat16()
        weights = (torch.einsum("hde,be->bhd", W, x[:, -1]) @ x.mT).softmax(-1)
        return (weights * (x @ v.T).mT).sum((1, 2))

    return answer, headwise.Attention(W, v)


def trial(dim, heads, kind, seed):
    """The largest parameter error and the queries, or None if the run raised."""
    rng = np.random.default_rng([dim, heads, seed])
    oracle, truth = target(kind, *random_weights(dim, heads, rng), rng)
    result = attempt(headwise.recover, oracle, dim, max_norm=2 * dim**0.5, rng=rng.spawn(1)[0])
    return result and (headwise.distance(result.model, truth), result.queries)


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 100
    table = Table("(d,H)", "Oracle", "Within the limit", "Raised", "Worst error", "Median queries")
    for size in [(3, 4), (8, 4), (8, 6)]:
        for kind, limit in LIMITS.items():
            found = in_parallel(trial, [(*size, kind, seed) for seed in range(runs)])
            errors, queries = zip(*filter(None, found), strict=True)
            good = sum(error <= limit for error in errors)
            cells = [f"{good} of {runs}", runs - len(errors), max(errors), int(np.median(queries))]
            table.row(size, kind, *cells, met=good >= 0.95 * runs)
    sys.exit(Table.missed)
