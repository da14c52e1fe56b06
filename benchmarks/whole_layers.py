"""Whole pretrained layers from their vector outputs, and GPT-2 run on the copies.

Arguments choose rows of `CASES` by name. With none, all of them run.
"""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import torch
import transformers
from harness import GPT2, MINILM, Meter, Table, alone, broken_promises, peak_gigabytes

import headwise

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Case(NamedTuple):
    model: str
    layers: object
    dtype: str
    short: bool  # whether max_norm = √d
    worst: float  # the targets
    queries: int
    median: float = np.inf
    tokens: float = np.inf
    outside: float = 1.0  # the share of the time that is spent outside the oracle


CASES = {
    "gpt2": Case(GPT2, range(12), "float32", False, 1e-3, 20_000, tokens=300_000, outside=0.4),
    "minilm-short": Case(MINILM, range(6), "float32", True, 1e-3, 15_000),
    "gpt2-short": Case(GPT2, [0, 5, 11], "float32", True, 1e-3, 30_000),
    "smol-short": Case(SMOL, [0], "float32", True, 1e-3, 30_000),
    "minilm-float16": Case(MINILM, range(6), "float16", False, 3e-2, 100_000),
    "minilm-bfloat16": Case(MINILM, range(6), "bfloat16", False, 0.25, 150_000, median=5e-2),
    "gpt2-bfloat16": Case(GPT2, [7], "bfloat16", False, 0.25, 150_000, median=5e-2),
    "gpt2-float64": Case(GPT2, [0, 1, 11], "float64", False, 1e-10, 80_000, tokens=500_000),
    "minilm": Case(MINILM, range(6), "float32", False, 1e-3, 50_000),
    "vit": Case("google/vit-base-patch16-224", [0], "float32", False, 1e-3, 200_000),
    "distilbert": Case("distilbert/distilbert-base-uncased", [0], "float32", False, 1e-3, 200_000),
    "smol": Case(SMOL, [0], "float32", False, 1e-3, 200_000),
}


def trial(case, layer, path):
    """The cells of a row, and whether it meets its targets."""
    oracle = headwise.from_pretrained(case.model, layer, dtype=case.dtype, positions="zero")
    meter, limit = Meter(oracle), oracle.dim**0.5 if case.short else None
    try:
        result = headwise.recover(
            meter, oracle.dim, max_norm=limit, rng=100 + layer, progress=False
        )
    except headwise.RecoveryError as error:
        return [" ".join(str(error).split())], False
    seconds, memory = meter.elapsed(), peak_gigabytes()
    result.model.save(path)
    found = headwise.compare(result.model, headwise.read_weights(case.model, layer))
    errors, outside = [match.error for match in found.matched], 1 - meter.inside / seconds
    figures = [np.median(errors), max(errors), meter.queries, meter.tokens, outside, memory]
    limits = [case.median, case.worst, case.queries, case.tokens, case.outside, 3]
    met = np.all(np.less_equal(figures, limits))
    met = met and not found.unmatched and not broken_promises(result, found)
    rest = [result.uncertainty.max(), f"{seconds:.0f}", f"{outside:.0%}", f"{memory:.2f} GB"]
    return [type(result.method).__name__, *figures[:4], *rest], met


@torch.no_grad()
def unchanged_choices(paths):
    """On Python's own reference text, with every attention layer replaced at once."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    text = " ".join(" ".join(topics.values()).split()[:20_000])
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(GPT2)(text).input_ids[:10_240])

    def choices():
        return torch.cat([model(x[None]).logits[0].argmax(-1) for x in ids.split(512)])

    before = choices()
    for layer, path in enumerate(paths):
        model = headwise.substitute(model, headwise.load(path), layer)
    return int((choices() == before).sum()), len(ids)


if __name__ == "__main__":
    header = "Median error", "Worst", "Queries", "Tokens", "Uncertainty", "Seconds"
    table = Table("Case", "Layer", "Method", *header, "Outside the oracle", "Memory")
    with TemporaryDirectory() as folder:
        for name in (names := sys.argv[1:] or CASES):
            for layer in CASES[name].layers:
                cells, met = alone(trial, CASES[name], layer, Path(folder, f"{name}-{layer}"))
                table.row(name, layer, *cells, met=met)
        if "gpt2" in names:
            same, count = unchanged_choices([Path(folder, f"gpt2-{layer}") for layer in range(12)])
            table = Table("GPT-2 on 12 copies", "Next-token choices unchanged")
            table.row("float32", f"{same:,} of {count:,}", met=same >= 0.999 * count)
    sys.exit(Table.missed)
