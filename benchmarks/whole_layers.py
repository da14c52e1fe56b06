"""Whole pretrained layers from their vector outputs, and whole models run on the copies.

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
from harness import GPT2, MINILM, Meter, Table, alone, broken_promises, peak_gigabytes, worst_errors

import headwise

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"
FIVE = [0, 1, 10, 20, 29]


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
    part: str = "attention"
    positions: str | None = None


CASES = {
    "gpt2": Case(GPT2, range(12), "float32", False, 1e-3, 20_000, tokens=300_000, outside=0.4),
    "minilm-short": Case(MINILM, range(6), "float32", True, 1e-3, 15_000),
    "gpt2-short": Case(GPT2, [0, 5, 11], "float32", True, 1e-3, 30_000),
    "smol-short": Case(SMOL, [0], "float32", True, 1e-3, 30_000, positions="zero"),
    "minilm-float16": Case(MINILM, range(6), "float16", False, 3e-2, 100_000),
    "minilm-bfloat16": Case(MINILM, range(6), "bfloat16", False, 0.25, 150_000, median=5e-2),
    "gpt2-bfloat16": Case(GPT2, [7], "bfloat16", False, 0.25, 150_000, median=5e-2),
    "gpt2-float64": Case(GPT2, [0, 1, 11], "float64", False, 1e-10, 80_000, tokens=500_000),
    "minilm": Case(MINILM, range(6), "float32", False, 1e-3, 50_000),
    "vit": Case(VIT, [0], "float32", False, 1e-3, 200_000),
    "distilbert": Case("distilbert/distilbert-base-uncased", [0], "float32", False, 1e-3, 200_000),
    "gpt2-blocks": Case(GPT2, range(12), "float32", False, 1e-3, 40_000, part="block"),
    "vit-block": Case(VIT, [5], "float32", False, 1e-3, 40_000, part="block"),
    "gpt2-sublayers": Case(GPT2, [0, 5, 11], "float32", False, 1e-3, 30_000, part="sublayer"),
    "gpt2-block-bfloat16": Case(GPT2, [7], "bfloat16", False, 1, 200_000, 0.1, part="block"),
    "minilm-sublayers": Case(MINILM, range(6), "float32", False, 1e-2, 50_000, part="sublayer"),
    "minilm-sublayers-float64": Case(
        MINILM, range(6), "float64", False, 1e-6, 50_000, part="sublayer"
    ),
    "smol": Case(SMOL, FIVE, "float32", False, 1e-3, 40_000),
    "smol-blocks": Case(SMOL, FIVE, "float32", False, 3e-3, 50_000, part="block"),
}
# For cases whose copies go back into their model: tokens, in pieces of a length, and the target.
SUBSTITUTED = {"gpt2": (10_240, 512, 0.999), "smol": (1024, 1024, 0.995)}


def trial(case, layer, path):
    """The cells of a row, and whether it meets its targets."""
    chosen = {"part": case.part, "positions": case.positions}
    oracle = headwise.from_pretrained(case.model, layer, dtype=case.dtype, **chosen)
    meter, limit = Meter(oracle), oracle.dim**0.5 if case.short else None
    recover = headwise.recover_from_block if case.part == "block" else headwise.recover
    try:
        result = recover(meter, oracle.dim, max_norm=limit, rng=100 + layer, progress=False)
    except headwise.RecoveryError as error:
        return [" ".join(str(error).split())], False
    seconds, memory = meter.elapsed(), peak_gigabytes()
    result.model.save(path)
    truth = headwise.read_weights(case.model, layer, **chosen)
    found = headwise.compare(result.model, truth)
    errors, outside = [match.error for match in found.matched], 1 - meter.inside / seconds
    figures = [np.median(errors), max(errors), meter.queries, meter.tokens, outside, memory]
    limits = [case.median, case.worst, case.queries, case.tokens, case.outside, 3]
    met = np.all(np.less_equal(figures, limits))
    met = met and not (found.unmatched or found.differences or broken_promises(result, found))
    far = (
        ""
        if truth.angles is None
        else max(worst_errors(result.model.at_distance(2047), truth.at_distance(2047))[:2])
    )
    rest = [result.uncertainty.max(), f"{seconds:.0f}", f"{outside:.0%}", f"{memory:.2f} GB"]
    return [*figures[:2], far, *figures[2:4], *rest], met


@torch.no_grad()
def unchanged_choices(case, paths, count, length):
    """On Python's own reference text, with all the case's layers replaced at once."""
    model = transformers.AutoModelForCausalLM.from_pretrained(case.model, dtype=torch.float32)
    text = " ".join(" ".join(topics.values()).split()[:20_000])
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(case.model)(text).input_ids[:count]
    )

    def choices():
        return torch.cat([model(x[None]).logits[0].argmax(-1) for x in ids.split(length)])

    before = choices()
    for layer, path in zip(case.layers, paths, strict=True):
        model = headwise.substitute(model, headwise.load(path), layer)
    return int((choices() == before).sum())


if __name__ == "__main__":
    header = "Median error", "Worst", "Worst at distance 2,047", "Queries", "Tokens", "Uncertainty"
    for name in sys.argv[1:] or CASES:
        case = CASES[name]
        table = Table(name, *header, "Seconds", "Outside the oracle", "Memory")
        with TemporaryDirectory() as folder:
            paths = [Path(folder, str(layer)) for layer in case.layers]
            for layer, path in zip(case.layers, paths, strict=True):
                cells, met = alone(trial, case, layer, path)
                table.row(layer, *cells, met=met)
            if name in SUBSTITUTED and all(path.exists() for path in paths):
                count, length, share = SUBSTITUTED[name]
                same = alone(unchanged_choices, case, paths, count, length)
                table = Table("Copies in place", "Next-token choices unchanged")
                table.row(len(paths), f"{same:,} of {count:,}", met=same >= share * count)
    sys.exit(Table.missed)
