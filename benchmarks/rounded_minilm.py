"""Whole MiniLM layers whose answers are rounded to 3 decimals."""

import sys

import numpy as np
from harness import MINILM, Meter, Table, attempt, broken_promises, in_parallel, worst_errors

import headwise


def trial(layer):
    """The queries; and the errors, uncertainty and promises broken, or None if the run raised."""
    oracle = headwise.from_pretrained(MINILM, layer)
    meter = Meter(lambda X: np.round(oracle(X), 3))
    if (result := attempt(headwise.recover, meter, oracle.dim, rng=200 + layer)) is None:
        return meter.queries, None
    truth = headwise.read_weights(MINILM, layer)
    broken = broken_promises(result, headwise.compare(result.model, truth))
    return meter.queries, [*worst_errors(result.model, truth), result.uncertainty.max(), broken]


if __name__ == "__main__":
    header = "W", "v", "Query bias", "Uncertainty", "Broken promises"
    table = Table("Layer", "Queries", *header)
    for layer, (queries, found) in enumerate(in_parallel(trial, [(x,) for x in range(6)])):
        met = bool(found) and max(found[:3]) <= 1e-2 and not found[-1]
        cells = found or ["raised"] * len(header)
        table.row(layer, queries, *cells, met=met)
    sys.exit(Table.missed)
