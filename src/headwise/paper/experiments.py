"""The paper's experiments, on our guess at its models: entries N(0, 1/d)."""

from dataclasses import dataclass

import numpy as np

from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.learners.protocol import Learner
from headwise.sweeping import sweep

# From arXiv 2608.03294: successes of 100 with binary64 answers, standard and direct.
PAPER_BINARY64 = {(3, 2): (99, 100), (3, 4): (1, 31), (3, 8): (0, 0), (8, 4): (0, 0)}
PAPER_LARGEST = (128, 8), 9.97e-110  # its largest size, and the error there
SIZES = [(3, 2), (3, 4), (3, 8), (8, 4), (8, 8)]
SUCCESS = {"180 digits": 1e-100, "binary64": 1e-2}  # the paper's limits on the parameter error


@dataclass(frozen=True)
class Outcome:
    """A method's runs on models of one size."""

    runs: int
    successes: int  # by the paper's rule, which has no check: a rejected model can count
    returned: int
    broken_promises: int  # among the returned
    worst_error: float  # among the successes
    learning_queries: int


def exact(size: tuple[int, int], runs: int, seed: int) -> Outcome:
    """Algorithm 1 on answers of 180 digits."""
    return run(size, runs, seed, Interpolation(digits=180, t=1), "180 digits")


def binary64(size: tuple[int, int], runs: int, seed: int) -> dict[str, Outcome]:
    """Each method on the same models, with answers rounded to binary64."""
    methods: dict[str, Learner] = {
        "standard": Interpolation(t=1),
        "direct": Interpolation(t=1, direct=True),
        "isolation": Isolation(),
    }
    return {name: run(size, runs, seed, method, "binary64") for name, method in methods.items()}


def run(size: tuple[int, int], runs: int, seed: int, method: Learner, answers: str) -> Outcome:
    rows = sweep(
        method, sizes=[size], precisions=answers, trials=runs, rng=seed, progress=False
    ).rows
    good = [x.distance for x in rows if x.distance is not None and x.distance < SUCCESS[answers]]
    return Outcome(
        runs,
        successes=len(good),
        returned=sum(x.verified for x in rows),
        broken_promises=sum(x.broken_promise for x in rows),
        worst_error=max(good, default=np.nan),
        learning_queries=max(x.learning_queries for x in rows),
    )
