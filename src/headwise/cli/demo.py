"""`headwise demo`."""

import numpy as np

from headwise.cli.compare import report_agreement
from headwise.cli.output import AsJson, Seed, reporting
from headwise.models.agreement import agreement
from headwise.models.attention import Attention
from headwise.recovery import recover
from headwise.recovery.result import stored_with_notes

DIM, HEADS = 12, 4


def demo(seed: Seed = None, as_json: AsJson = False) -> None:
    """Hide a random layer, recover it from float32 answers, and print the comparison."""
    with reporting(as_json) as report:
        hiding, learning = np.random.default_rng(seed).spawn(2)
        hidden = Attention.random(DIM, HEADS, rng=hiding)
        report.lines.append(
            f"Hid a random layer with {HEADS} heads. The learner is told its dimension, {DIM},\n"
            "and sees only its answers, rounded to float32.\n"
        )
        result = recover(lambda X: hidden(X).astype(np.float32), DIM, rng=learning)
        report.recovery(result)
        report.lines.append("\nAgainst the hidden weights:")
        report_agreement(report, agreement(stored_with_notes(result), hidden._stored()))
