"""How accurate a reading should be, and how many queries that is worth."""

import math

from headwise.probing.findings import Findings

GOOD = 4e-4  # a relative error in the weights below which more queries are not spent
SMALLEST_BUDGET = 20_000  # queries, which take a small layer only moments
EACH_DIMENSION = 90  # queries, so that the cost grows no faster than d


def goal(findings: Findings) -> float:
    """The relative error to aim for. Half of the answers' digits is what a run can afford."""
    return max(GOOD, math.sqrt(findings.precision) / 3)


def budget(dim: int) -> int:
    """The most queries that reading the scores may spend on averaging."""
    return max(SMALLEST_BUDGET, EACH_DIMENSION * dim)
