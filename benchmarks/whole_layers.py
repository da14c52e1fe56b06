"""Whole pretrained layers from their vector outputs, and GPT-2 run on the copies."""

import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import torch
import transformers
from harness import MINILM, Meter, Table, alone, peak_gigabytes, worst_errors

import headwise

GPT2 = "openai-community/gpt2"
# The name, the layers, the type, and the limits on error, queries and tokens.
CASES = [
    (GPT2, range(12), "float32", 1e-3, 100_000, 500_000),
    (GPT2, [0, 1, 11], "float64", 1e-10, 80_000, 500_000),
    (MINILM, range(6), "float32", 1e-3, 50_000, None),
    ("google/vit-base-patch16-224", [0], "float32", 1e-3, 200_000, None),
    ("distilbert/distilbert-base-uncased", [0], "float32", 1e-3, 200_000, None),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", [0], "float32", 1e-3, 200_000, None),
]


def trial(name, layer, dtype, path):
    oracle = headwise.from_pretrained(name, layer, dtype=dtype, positions="zero")
    meter = Meter(oracle)
    model = headwise.recover(meter, oracle.dim, rng=100 + layer, progress=False).model
    outside, memory = 1 - meter.inside / meter.elapsed(), peak_gigabytes()
    model.save(path)
    errors = worst_errors(model, headwise.read_weights(name, layer))
    return errors, meter.queries, meter.tokens, outside, memory


class StandIn(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.copy = model.to_torch()

    def forward(self, x, **_):
        return self.copy(x), None


@torch.no_grad()
def unchanged_choices(paths):
    """On Python's own reference text, with every attention layer replaced at once."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    text = " ".join(" ".join(topics.values()).split()[:20_000])
    ids = torch.tensor(transformers.AutoTokenizer.from_pretrained(GPT2)(text).input_ids[:10_240])

    def choices():
        return torch.cat([model(x[None]).logits[0].argmax(-1) for x in ids.split(512)])

    before = choices()
    for block, path in zip(model.transformer.h, paths, strict=True):
        block.attn = StandIn(headwise.load(path))
    return int((choices() == before).sum()), len(ids)


if __name__ == "__main__":
    header = ["W", "v", "Query bias", "Queries", "Tokens", "Memory", "Outside oracle"]
    table = Table("Model", "Layer", "Type", *header)
    with TemporaryDirectory() as folder:
        for case, (name, layers, dtype, limit, most, most_tokens) in enumerate(CASES):
            for layer in layers:
                path = Path(folder, f"{case}-{layer}")
                errors, queries, tokens, outside, memory = alone(trial, name, layer, dtype, path)
                met = max(errors) <= limit and queries <= most and tokens <= (most_tokens or tokens)
                cells = [*errors, queries, tokens, f"{memory:.2f} GB", f"{outside:.0%}"]
                met = met and memory < 3 and outside <= 0.3
                table.row(name.partition("/")[2], layer, dtype, *cells, met=met)
        same, count = unchanged_choices([Path(folder, f"0-{layer}") for layer in range(12)])
    table = Table("GPT-2 on 12 copies", "Next-token choices unchanged")
    table.row("float32", f"{same:,} of {count:,}", met=same >= 0.999 * count)
    sys.exit(Table.missed)
