"""Default audits of a small block and of a MiniLM layer, and a shorter one of a GPT-2 block.

The first argument names a folder for the reports. Any others choose among the three by name.
"""

import json
import sys
import time
from pathlib import Path

import torch
from harness import GPT2, MINILM, Table

import headwise

FINDINGS = "leaks", "stopped", "no conclusion"
# A GPT-2 block takes about a minute from float32, and up to five from each narrower type. Rounding
# and noise would take minutes each too, so they are left out. The limits end a run early.
SHORTER = {"dtypes": ["float16", "bfloat16"], "max_norm": [110, 28], "max_queries": [10_000]}


def encoder_block():
    torch.manual_seed(0)
    return headwise.from_torch(torch.nn.TransformerEncoderLayer(32, 4, norm_first=True))


# The title, the oracle, the keywords, and the target in seconds.
AUDITS = {
    "small": ("TransformerEncoderLayer(32, 4, norm_first=True)", encoder_block, {}, 180),
    "minilm": (f"{MINILM}, layer 0", lambda: headwise.from_pretrained(MINILM), {}, 900),
    "gpt2": (
        f"{GPT2}, layer 0, the block",
        lambda: headwise.from_pretrained(GPT2, part="block"),
        {"block": True, **SHORTER},
        None,
    ),
}

if __name__ == "__main__":
    if sys.argv[1:]:
        Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    table = Table("Layer", "Verdict", "Queries", "CPU seconds", *map(str.capitalize, FINDINGS))
    for key in sys.argv[2:] or AUDITS:
        name, make, options, target = AUDITS[key]
        oracle, started = make(), time.process_time()
        found = headwise.audit(oracle, name=name, rng=0, progress=False, **options)
        seconds = round(time.process_time() - started)
        counts = [sum(row.finding == finding for row in found.rows) for finding in FINDINGS]
        attempted = all(row.outcome != "not attempted" for row in found.rows)
        met = target and attempted and seconds < target
        table.row(name, found.verdict, found.queries, seconds, *counts, met=met)
        if sys.argv[1:]:
            Path(sys.argv[1], f"{key}.json").write_text(json.dumps(found.to_dict(), indent=1))
            found.save(Path(sys.argv[1], f"{key}.html"))
    sys.exit(Table.missed)
