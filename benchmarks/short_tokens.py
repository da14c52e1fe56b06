"""`nn.MultiheadAttention` from tokens no longer than √d, and how the queries grow with d.

Arguments choose among "float32", "half" and "growth". With none, all of them run.
"""

import sys
import time

import numpy as np
import torch
from harness import Table, attempt, broken_promises, in_parallel
from trained_layers import train

import headwise

SIZES = [(16, 4), (32, 4), (64, 8), (128, 16)]
RUNS, HALF_RUNS, STEPS = 20, 5, 300


def layer(dim, heads, trained, seed):
    torch.set_num_threads(1)
    task = ("nearest", "marked")[seed % 2]
    return train(task, dim, "AdamW", 0.01, STEPS * trained, heads, seed=500 + seed)


def trial(dim, heads, trained, dtype, seed):
    """The worst head's error, the output error over the layer's own, the queries and the seconds.

    It is None if the run raised.
    """
    module = layer(dim, heads, trained, seed).to(getattr(torch, dtype))
    oracle, truth, start = headwise.from_torch(module), headwise.read_weights(module), time.time()
    if not (result := attempt(headwise.recover, oracle, dim, max_norm=dim**0.5, rng=seed)):
        return None
    seconds, found = time.time() - start, headwise.compare(result.model, truth)
    wrong = broken_promises(result, found) or found.unmatched
    X = np.random.default_rng(seed).standard_normal((500, 8, dim))
    X *= np.minimum(1, dim**0.5 / np.linalg.norm(X, axis=2, keepdims=True))
    ratio = np.linalg.norm(result.model(X) - truth(X)) / np.linalg.norm(oracle(X) - truth(X))
    return np.inf if wrong else max(m.error for m in found.matched), ratio, result.queries, seconds


def rows(sizes, dtypes, runs, column, limit):
    name = ("Worst head", "Output error over the layer's own")[column]
    table = Table("(d,H)", "Trained", "Type", "Returned", name, "Median queries", "Most seconds")
    for size, trained, dtype in [(a, b, c) for a in sizes for b in (False, True) for c in dtypes]:
        found = in_parallel(trial, [(*size, trained, dtype, seed) for seed in range(runs)])
        found = np.array([x for x in found if x] or [[np.inf, np.inf, 0, 0]])
        worst, queries, seconds = found[:, column].max(), np.median(found[:, 2]), found[:, 3].max()
        met = len(found) >= 0.95 * runs and worst <= limit and seconds < 60
        cells = [f"{len(found)} of {runs}", worst, int(queries), f"{seconds:.0f}"]
        table.row(size, "yes" if trained else "no", dtype, *cells, met=met)


def queries_at(dim, heads=6, rank=16):
    Q, K, V, O = np.random.default_rng(dim).normal(0, dim**-0.5, (4, heads, dim, rank))  # noqa: E741
    module = torch.nn.Linear(dim, 3 * heads * rank, bias=False)
    module.weight.data = torch.tensor(np.vstack([*Q.mT, *K.mT, *V.mT])).float()
    output = torch.tensor(np.vstack(O.mT)).float()

    @torch.no_grad()
    def oracle(X):
        x = module(torch.tensor(X).float()).unflatten(2, (3, heads, rank))
        q, k, v = x.permute(2, 0, 3, 1, 4)
        return (
            torch.nn.functional.scaled_dot_product_attention(q[:, :, -1:], k, v).flatten(1) @ output
        )

    return headwise.recover(oracle, dim, max_norm=dim**0.5, rng=0, progress=False).queries


def growth():
    table, dims = Table("d, with 6 heads of rank 16", "Queries", "Over d"), [96, 192, 384, 768]
    counts = np.array(in_parallel(queries_at, [(dim,) for dim in dims]))
    for dim, count in zip(dims, counts.tolist(), strict=True):
        table.row(dim, count, f"{count / dim:.1f}", met=count / dim <= counts[0] / dims[0])


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["float32", "half", "growth"]
    if "float32" in chosen:
        rows(SIZES, ["float32"], RUNS, 0, 1e-3)
    if "half" in chosen:
        rows([(32, 4)], ["float16", "bfloat16"], HALF_RUNS, 1, 3)
    if "growth" in chosen:
        growth()
    sys.exit(Table.missed)
