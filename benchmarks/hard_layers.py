"""Degenerate layers and awkward oracles, of each kind in turn."""

import sys

import numpy as np
from harness import Table, attempt, broken_promises, in_parallel
from kinds import KINDS, hard_layer

import headwise

RUNS = {"float64": 20, "float32": 5}
CASES = [(kind, 8, 4) for kind in KINDS] + [("random", 1, 4), ("random", 8, 0), ("random", 16, 32)]


def trial(kind, dim, heads, dtype, seed):
    """The worst head's relative error and the promises broken, or None if the run raised."""
    rng = np.random.default_rng([dim, heads, seed])
    oracle, truth = hard_layer(kind, dim, heads, dtype, rng)
    if (result := attempt(headwise.recover, oracle, dim, rng=rng)) is None:
        return None
    found = headwise.compare(result.model, truth)
    errors = [match.error for match in found.matched] + [np.inf] * len(found.unmatched)
    return max(errors, default=0.0), broken_promises(result, found)


if __name__ == "__main__":
    table = Table("Kind", "(d,H)", "float64, to 1e-6", "float32, returned", "Broken promises")
    for case in CASES:
        double, single = (
            [x for x in in_parallel(trial, [(*case, dtype, seed) for seed in range(runs)]) if x]
            for dtype, runs in RUNS.items()
        )
        good, broken = sum(error <= 1e-6 for error, _ in double), sum(x for _, x in double + single)
        met = good >= 19 and not broken
        table.row(case[0], case[1:], f"{good} of 20", f"{len(single)} of 5", broken, met=met)
    sys.exit(Table.missed)
