"""Default audits of a (16,4) layer and of MiniLM. An argument names a folder for the reports."""

import sys
from pathlib import Path

import numpy as np
from harness import MINILM, Table, plain_attention, random_weights

import headwise

OUTCOMES = "recovered", "not recovered", "not attempted"

if __name__ == "__main__":
    small = plain_attention(*random_weights(16, 4, np.random.default_rng(0)), "float32")
    table = Table("Layer", "Queries", "Seconds", *map(str.capitalize, OUTCOMES))
    for oracle, dim, name in [
        (small, 16, "a random (16,4) layer"),
        (headwise.from_pretrained(MINILM), 384, f"{MINILM}, layer 0"),
    ]:
        found = headwise.audit(oracle, dim, name=name, rng=0, progress=False, tell=lambda _: None)
        counts = [sum(row.outcome == outcome for row in found.rows) for outcome in OUTCOMES]
        table.row(name, found.queries, round(found.seconds), *counts)
        if sys.argv[1:]:
            found.save(Path(sys.argv[1], f"audit-{dim}.html"))
