"""The time of a GPT-2 layer's recovery here, over that in the checkout given as an argument."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import GPT2, Table

RUN = f"""
import sys, time, headwise
oracle = headwise.from_pretrained("{GPT2}", int(sys.argv[1]))
start = time.perf_counter()
headwise.recover(oracle, rng=0, progress=False)
print(time.perf_counter() - start)
"""


def seconds(checkout, layer):
    environment = os.environ | {"PYTHONPATH": str(Path(checkout, "src"))}
    command = [sys.executable, "-c", RUN, str(layer)]
    return float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


if __name__ == "__main__":
    table, ratios = Table("Layer", "Seconds here", "Seconds there", "Ratio"), []
    for layer in (0, 5, 11):
        here, there = seconds(Path(__file__).parent.parent, layer), seconds(sys.argv[1], layer)
        table.row(layer, f"{here:.1f}", f"{there:.1f}", f"{here / there:.2f}")
        ratios.append(here / there)
    table.row("Median", "", "", f"{np.median(ratios):.2f}", met=np.median(ratios) <= 1)
    sys.exit(Table.missed)
