"""Runs that mix kinds, sizes and precisions. An argument sets how many; the default is 5,000."""

import sys

import numpy as np
from harness import Table, attempt, broken_promises, in_parallel
from kinds import KINDS, coarsened, hard_layer

import headwise

SIZES = [(1, 2), (2, 2), (2, 3), (3, 2), (4, 2), (4, 3), (3, 4), (8, 4), (12, 3)]
FITTED = ("W2", "naive", "clips", "heads", "offset", "bias")  # kinds that often need Fit
PRECISIONS = {"float64": 0.4, "float32": 0.4, "6 decimals": 0.08, "noise": 0.06, "float16": 0.06}
FIRST = 30_000  # the tests hold some earlier seeds, so those would flatter the figures


def trial(seed):
    rng = np.random.default_rng([seed, 5000])
    kind, precision = (
        rng.choice(list(KINDS)),
        rng.choice(list(PRECISIONS), p=[*PRECISIONS.values()]),
    )
    coarse = precision in ("noise", "float16") or kind.startswith(FITTED)
    dim, heads = SIZES[rng.integers(len(SIZES) - 4 * coarse)]  # Fit is slow on the last four
    if (dim < heads and kind == "disjoint coordinates") or (dim == 1 and kind == "rank 1"):
        kind = "random"
    exact, truth = hard_layer(kind, dim, heads, "float32" if precision == "float32" else float, rng)
    oracle = coarsened(exact, precision, rng)
    if (result := attempt(headwise.recover, oracle, dim, rng=rng.spawn(1)[0])) is None:
        return precision, None, []
    found = headwise.compare(result.model, truth)
    if broken := broken_promises(result, found):
        print(f"Seed {seed} breaks a promise: {kind}, {precision}, {dim, heads}", file=sys.stderr)
    return precision, broken, [result.uncertainty[m.a] / m.error for m in found.matched if m.error]


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 5000
    runs = in_parallel(trial, [(FIRST + index,) for index in range(count)])
    table = Table("Answers", "Runs", "Returned", "Broken promises", "Median uncertainty over error")
    for name in [*PRECISIONS, "all"]:
        own = [run for run in runs if name in ("all", run[0])]
        returned = [broken for _, broken, _ in own if broken is not None]
        ratio = np.median([ratio for *_, ratios in own for ratio in ratios])
        met = not sum(returned) and (ratio <= 30 or name != "all")
        table.row(name, len(own), len(returned), sum(returned), f"×{ratio:.1f}", met=met)
    sys.exit(Table.missed)
