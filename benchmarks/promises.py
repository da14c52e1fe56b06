"""Runs that mix kinds, sizes and precisions.

They have scalar outputs; vectors and limits; norms, rotary positions and blocks; and traps.
Four arguments set how many of each, and the defaults are in `COUNTS`.
"""

import sys
from functools import partial

import numpy as np
from deployed_kinds import deployed_layer
from harness import Table, attempt, broken_promises, in_parallel
from kinds import KINDS, coarsened, hard_layer
from traps import is_misled, trap

import headwise

SIZES = [(1, 2), (2, 2), (2, 3), (3, 2), (4, 2), (4, 3), (3, 4), (8, 4), (12, 3)]
FITTED = ("W2", "naive", "clips", "heads", "offset", "bias")  # kinds that often need Fit
PRECISIONS = {"float64": 0.4, "float32": 0.4, "6 decimals": 0.08, "noise": 0.06, "float16": 0.06}
VECTOR_SIZES = [(20, 1), (20, 2), (20, 3), (24, 4), (32, 2), (40, 3)]  # all too large for Fit
LIMITS = [0.5, 1, 1, 2, np.inf]  # on a token's norm, over √d
COUNTS = 5000, 1000, 200, 300
FIRST = 60_000  # faults were found and fixed on earlier seeds, which would flatter the figures


def trial(seed, vectors=False):
    rng = np.random.default_rng([seed, 5000])
    kind, precision = (
        rng.choice(list(KINDS)),
        rng.choice(list(PRECISIONS), p=[*PRECISIONS.values()]),
    )
    coarse = precision in ("noise", "float16") or kind.startswith(FITTED)
    dim, heads = SIZES[rng.integers(len(SIZES) - 4 * coarse)]  # Fit is slow on the last four
    if (dim < heads and kind == "disjoint coordinates") or (dim == 1 and kind == "rank 1"):
        kind = "random"
    outputs, options = None, {}
    if vectors:
        dim, heads = VECTOR_SIZES[rng.integers(len(VECTOR_SIZES))]
        heads = max(heads, 2 * (kind != "random"))
        outputs, limit = dim * int(rng.integers(1, 3)), rng.choice(LIMITS) * dim**0.5
        # Without a limit the default is mostly Isolation, which the scalar runs cover.
        options = {"max_norm": limit} if limit < np.inf else {"method": headwise.Separation()}
    dtype = "float32" if precision == "float32" else float
    exact, truth = hard_layer(kind, dim, heads, dtype, rng, outputs)
    oracle = coarsened(exact, precision, rng)
    result = attempt(headwise.recover, oracle, dim, rng=rng.spawn(1)[0], **options)
    return judged(result, truth, precision, f"{seed}: {kind}, {dim, heads}")


def deployed_trial(seed):
    rng = np.random.default_rng([seed, 6000])
    precision = rng.choice(list(PRECISIONS), p=[*PRECISIONS.values()])
    name, exact, truth = deployed_layer("float32" if precision == "float32" else float, rng)
    recover = headwise.recover_from_block if name.startswith("block") else headwise.recover
    oracle, seeded = coarsened(exact, precision, rng), rng.spawn(1)[0]
    result = attempt(recover, oracle, truth.dim, rng=seeded, check_length=64, max_queries=60_000)
    return judged(result, truth, precision, f"{seed}: {name}")


def trap_trial(seed):
    rng = np.random.default_rng([seed, 7000])
    precision = rng.choice(list(PRECISIONS), p=[*PRECISIONS.values()])
    name, dim, recover, exact, right = trap("float32" if precision == "float32" else float, rng)
    oracle, seeded = coarsened(exact, precision, rng), rng.spawn(1)[0]
    result = attempt(recover, oracle, dim, rng=seeded, check_length=64, max_queries=60_000)
    if broken := result and is_misled(result, right, rng):
        print(f"A promise is broken in {precision} by the seed {seed}: {name}", file=sys.stderr)
    return precision, broken, []


def judged(result, truth, precision, name):
    if result is None:
        return precision, None, []
    found = headwise.compare(result.model, truth, max_distance=result.checked_length - 1)
    if broken := broken_promises(result, found):
        print(f"A promise is broken in {precision} by the seed {name}", file=sys.stderr)
    return precision, broken, [result.uncertainty[m.a] / m.error for m in found.matched if m.error]


def report(title, function, count):
    runs = in_parallel(function, [(FIRST + index,) for index in range(count)])
    table = Table(
        title,
        "Runs",
        "Returned",
        "Broken promises",
        "Median uncertainty over error",
    )
    for name in [*PRECISIONS, "all"]:
        own = [run for run in runs if name in ("all", run[0])]
        returned = [broken for _, broken, _ in own if broken is not None]
        ratio = np.median([ratio for *_, ratios in own for ratio in ratios] or 0)
        met = not sum(returned) and (name != "all" or (bool(returned) and ratio <= 30))
        shown = f"×{ratio:.1f}" if ratio else ""
        table.row(name, len(own), len(returned), sum(returned), shown, met=met)


if __name__ == "__main__":
    trials = {"Scalar": trial, "Vector": partial(trial, vectors=True)}
    trials |= {"Deployed": deployed_trial, "Traps": trap_trial}
    for (title, function), count in zip(trials.items(), sys.argv[1:] or COUNTS, strict=True):
        if int(count):
            report(title, function, int(count))
    sys.exit(Table.missed)
