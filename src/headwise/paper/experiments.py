"""The paper's experiments, on our guess at its models: entries N(0, 1/d)."""

from dataclasses import dataclass

import numpy as np

from headwise.errors import RecoveryError
from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.learners.protocol import Learner
from headwise.models.attention import Attention
from headwise.models.comparison import compare, distance
from headwise.oracle.calls import Oracle
from headwise.recovery import recover

# From arXiv 2608.03294: successes of 100 with binary64 answers, standard and direct.
PAPER_BINARY64 = {(3, 2): (99, 100), (3, 4): (1, 31), (3, 8): (0, 0), (8, 4): (0, 0)}
PAPER_LARGEST = (128, 8), 9.97e-110  # its largest size, and the error there
SIZES = [(3, 2), (3, 4), (3, 8), (8, 4), (8, 8)]
SUCCESS = {"exact": 1e-100, "binary64": 1e-2}  # the paper's limits on the parameter error


@dataclass(frozen=True)
class Outcome:
    """A method's runs on models of one size."""

    runs: int
    successes: int  # by the paper's rule, which has no check: a rejected model can count
    returned: int
    broken_promises: int  # returned with a head missing, or off by over ten times its uncertainty
    worst_error: float  # among the successes
    learning_queries: int


def exact(size: tuple[int, int], runs: int, seed: int) -> Outcome:
    """Algorithm 1 on answers of 180 digits."""
    return _run(size, runs, seed, Interpolation(digits=180, t=1), "exact")


def binary64(size: tuple[int, int], runs: int, seed: int) -> dict[str, Outcome]:
    """Each method on the same models, with answers rounded to binary64."""
    methods: dict[str, Learner] = {
        "standard": Interpolation(t=1),
        "direct": Interpolation(t=1, direct=True),
        "isolation": Isolation(),
    }
    return {name: _run(size, runs, seed, method, "binary64") for name, method in methods.items()}


def _run(size: tuple[int, int], runs: int, seed: int, method: Learner, answers: str) -> Outcome:
    errors, returned, broken, queries = [], 0, 0, 0
    for run in range(runs):
        hiding, learning = np.random.default_rng([seed, *size, run]).spawn(2)
        hidden = Attention.random(*size, rng=hiding)
        oracle = hidden.oracle(180) if answers == "exact" else _rounded(hidden)
        try:
            result = recover(
                oracle, size[0], heads=size[1], method=method, rng=learning, progress=False
            )
        except RecoveryError as error:
            if error.partial is None:
                continue
            result = error.partial
        errors.append(distance(result.model, hidden))
        queries = max(queries, result.queries_by_stage["learn"])
        if result.verified:
            found = compare(result.model, hidden)
            wrong = any(m.error > 10 * result.uncertainty[m.a] for m in found.matched)
            returned, broken = returned + 1, broken + (wrong or bool(found.unmatched))
    good = [error for error in errors if error < SUCCESS[answers]]
    return Outcome(runs, len(good), returned, broken, max(good, default=np.nan), queries)


def _rounded(hidden: Attention) -> Oracle:
    precise = hidden.oracle(30)
    return lambda X: precise(X).astype(np.float64)
