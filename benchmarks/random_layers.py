"""Isolation on random layers: accuracy, queries, and how queries and memory grow."""

import sys
import tracemalloc

import numpy as np
from harness import Meter, Table, plain_attention, random_weights

import headwise

SMALL = [(3, 2), (3, 4), (3, 8), (8, 4), (8, 6)]


def trial(dim, heads, dtype, seed):
    """The largest parameter error, None if the run raised, and the queries."""
    hiding, learning = np.random.default_rng([dim, heads, seed]).spawn(2)
    W, v = random_weights(dim, heads, hiding)
    meter = Meter(plain_attention(W, v, dtype))
    try:
        model = headwise.recover(meter, dim, rng=learning, progress=False).model
    except headwise.RecoveryError:
        return None, meter.queries
    return headwise.distance(model, headwise.Attention(W, v)), meter.queries


def accuracy(table, dim, heads, dtype, runs, needed, limit, affordable):
    errors, queries = zip(*(trial(dim, heads, dtype, seed) for seed in range(runs)), strict=True)
    errors = [error for error in errors if error is not None]
    table.row(
        f"({dim},{heads})",
        dtype,
        f"{len(errors)} of {runs}",
        max(errors),
        int(np.median(queries)),
        max(queries),
        met=len(errors) >= needed and max(errors) <= limit and affordable(queries),
    )


def cost(dim):
    tracemalloc.start()
    queries = trial(dim, 8, "float64", 0)[1]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return np.array([8 * dim * (dim + 1), queries, peak])


if __name__ == "__main__":
    table = Table("(d,H)", "Oracle", "Returned", "Worst error", "Median queries", "Most queries")
    for size in SMALL:
        for dtype, needed, limit in (("float64", 100, 1e-12), ("float32", 98, 1e-4)):
            accuracy(table, *size, dtype, 100, needed, limit, lambda q: np.median(q) <= 2_500)
    for dtype, limit in (("float64", 1e-10), ("float32", 1e-3)):
        accuracy(table, 128, 8, dtype, 10, 10, limit, lambda q: max(q) <= 152_000)

    growth = cost(128) / cost(40)
    table = Table("From d=40 to d=128", "Parameters", "Queries", "Peak memory")
    table.row("H=8", *(f"×{x:.1f}" for x in growth), met=growth.argmax() == 0)
    sys.exit(Table.missed)
