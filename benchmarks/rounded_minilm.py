"""Whole MiniLM layers whose answers are coarse: rounded to 3 decimals, or in bfloat16."""

import sys

import numpy as np
from harness import MINILM, Meter, Table, attempt, broken_promises, in_parallel, worst_errors

import headwise


def trial(answers, layer):
    """The queries; and the errors, uncertainty and promises broken, or None if the run raised."""
    rounded = answers == "3 decimals"
    oracle = headwise.from_pretrained(MINILM, layer, dtype="float32" if rounded else answers)
    meter = Meter(lambda X: np.round(oracle(X), 3)) if rounded else Meter(oracle)
    if (result := attempt(headwise.recover, meter, oracle.dim, rng=200 + layer)) is None:
        return meter.queries, None
    truth = headwise.read_weights(MINILM, layer)
    broken = broken_promises(result, headwise.compare(result.model, truth))
    return meter.queries, [*worst_errors(result.model, truth), result.uncertainty.max(), broken]


if __name__ == "__main__":
    header = "W", "v", "Query bias", "Uncertainty", "Broken promises"
    table = Table("Answers", "Layer", "Queries", *header)
    cases = [(answers, layer) for answers in ("3 decimals", "bfloat16") for layer in range(6)]
    for (answers, layer), (queries, found) in zip(cases, in_parallel(trial, cases), strict=True):
        met = bool(found) and max(found[:3]) <= 1e-2 and not found[-1]
        cells = found or ["raised"] * len(header)
        table.row(answers, layer, queries, *cells, met=None if answers == "bfloat16" else met)
    sys.exit(Table.missed)
