"""Recovery from labels alone. An argument sets the runs for each row, or 100."""

import sys

import numpy as np
from harness import Table, attempt, broken_promises, in_parallel, plain_attention, random_weights

import headwise


def trial(dim, heads, seed):
    """The largest parameter error, labels a parameter, and promises broken; None if it raised."""
    rng = np.random.default_rng([dim, heads, seed])
    W, v = random_weights(dim, heads, rng)
    output, truth = (
        plain_attention(W, v, float),
        headwise.Attention(W, v / np.linalg.norm(v.sum(0))),
    )
    result = attempt(headwise.recover_from_labels, lambda X: output(X) > 0, dim, rng=rng)
    return result and (
        headwise.distance(result.model, truth),
        result.queries / (W.size + v.size),
        broken_promises(result, headwise.compare(result.model, truth)),
    )


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 100
    table = Table(
        "(d,H)", "Returned", "Worst error", "Labels a parameter, median", "Most", "Broken promises"
    )
    for size in [(3, 2), (4, 3), (8, 4)]:
        found = list(filter(None, in_parallel(trial, [(*size, seed) for seed in range(runs)])))
        errors, labels, broken = zip(*found, strict=True)
        met = len(found) >= 0.95 * runs and max(errors) <= 1e-6 and not any(broken)
        cells = max(errors), round(np.median(labels)), round(max(labels)), sum(broken)
        table.row(
            size,
            f"{len(found)} of {runs}",
            *cells,
            met=met and (size != (8, 4) or max(labels) <= 400),
        )
    sys.exit(Table.missed)
