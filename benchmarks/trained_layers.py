"""`nn.MultiheadAttention` layers trained on two small tasks, up to decay that kills heads."""

import sys
from itertools import product

import numpy as np
import torch
from harness import Table, attempt, broken_promises, in_parallel

import headwise

HEADS, LENGTH = 4, 8
STEPS = (150, 400, 1000)  # under strong decay, these leave heads at different stages of dying
OPTIMISERS = [("Adam", 0), ("Adam", 1e-4), ("Adam", 1e-2), ("AdamW", 0.1), ("AdamW", 1)]
LIMITS = {"float64": 1e-9, "float32": 1e-4}


def examples(task, count, dim):
    """The target is the token that is most like the last, or the one with the largest entry 0."""
    x = torch.randn(count, LENGTH, dim)
    scores = (x[:, :-1] * x[:, -1:]).sum(2) if task == "nearest" else x[:, :, 0]
    return x, x[torch.arange(count), scores.argmax(1)]


def train(task, dim, optimiser, decay, count, heads=HEADS, seed=None):
    torch.manual_seed(count if seed is None else seed)
    layer = torch.nn.MultiheadAttention(dim, heads, batch_first=True)
    steps = getattr(torch.optim, optimiser)(layer.parameters(), 1e-2, weight_decay=decay)
    for _ in range(count):
        x, y = examples(task, 64, dim)
        steps.zero_grad()
        predicted = layer(x[:, -1:], x, x, need_weights=False)[0][:, 0]
        torch.nn.functional.mse_loss(predicted, y).backward()
        steps.step()
    return layer.eval()


@torch.no_grad()
def outcome(layer, task, dtype, readout, seed):
    """The output error on the task's inputs, and the promises broken; None if the run raised."""
    oracle = headwise.from_torch(layer, dtype=dtype, readout=readout)
    if (result := attempt(headwise.recover, oracle, oracle.dim, rng=seed)) is None:
        return None
    x = examples(task, 256, oracle.dim)[0].double()
    wanted = layer.double()(x[:, -1:], x, x)[0][:, 0].numpy()
    wanted = wanted if readout is None else wanted @ readout
    found = headwise.compare(result.model, headwise.read_weights(layer, readout=readout))
    error = np.linalg.norm(result.model(x) - wanted) / np.linalg.norm(wanted)
    return error, broken_promises(result, found)


def trial(optimiser, decay, task, dim, count):
    torch.set_num_threads(1)
    layer = train(task, dim, optimiser, decay, count)
    readouts = [None, np.random.default_rng(count).standard_normal(dim)]
    return [outcome(layer, task, t, readout, count) for readout in readouts for t in LIMITS]


if __name__ == "__main__":
    columns = [f"{kind}, {dtype}" for kind in ("Whole", "Scalar") for dtype in LIMITS]
    table = Table("Optimiser", "Decay", *columns, "Broken promises")

    def show(*names, runs, judged=False):
        good = [
            sum(x[0] <= limit for x in column if x)
            for column, limit in zip(zip(*runs, strict=True), 2 * [*LIMITS.values()], strict=True)
        ]
        broken = sum(x[1] for run in runs for x in run if x)
        met = min(good) >= 0.95 * len(runs) and not broken if judged else None
        table.row(*names, *(f"{n} of {len(runs)}" for n in good), broken, met=met)

    every = []
    for optimiser, decay in OPTIMISERS:
        cases = product([optimiser], [decay], ["nearest", "marked"], [16, 32], STEPS)
        runs = in_parallel(trial, list(cases))
        show(optimiser, f"{decay:g}", runs=runs)
        every += runs
    show("All", "", runs=every, judged=True)
    sys.exit(Table.missed)
