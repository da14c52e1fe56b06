"""Every layer of MiniLM through a scalar read-out, in float64."""

import sys

import numpy as np
from harness import MINILM, Meter, Table, alone, peak_gigabytes, worst_errors

import headwise


def trial(layer):
    readout = np.random.default_rng(layer).standard_normal(384)
    meter = Meter(headwise.from_pretrained(MINILM, layer, readout=readout, dtype="float64"))
    result = headwise.recover(meter, 384, rng=layer, progress=False)
    outside, memory = 1 - meter.inside / meter.elapsed(), peak_gigabytes()
    errors = worst_errors(result.model, headwise.read_weights(MINILM, layer, readout))
    return result.model.heads, errors, meter.queries, outside, memory


if __name__ == "__main__":
    table = Table("Layer", "Heads", "W", "v", "Query bias", "Queries", "Outside oracle", "Memory")
    for layer in range(6):
        heads, errors, queries, outside, memory = alone(trial, layer)
        right = heads == 12 and max(errors) <= 1e-9
        cheap = queries <= 420_000 and outside <= 0.2 and memory < 2
        cells = [*errors, queries, f"{outside:.0%}", f"{memory:.2f} GB"]
        table.row(layer, heads, *cells, met=right and cheap)
    sys.exit(Table.missed)
