"""The check on a Transformer: short and long sequences, and sequences on each unit's kink."""

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative
from headwise.checking.check import Verdict, verdict
from headwise.models.network import Network, on_kinks, token_size
from headwise.oracle.gateway import Gateway
from headwise.oracle.probe import Findings

LENGTHS = (1, 2, 3, 8, 30)
PLAIN = 20  # queries at each length and scale
ON_KINK = 4  # for each unit: two that were merged differ from their sum only near there


def check_network(
    network: Network,
    gateway: Gateway,
    findings: Findings,
    tol: float | None,
    spread: Array,
    rng: np.random.Generator,
) -> Verdict:
    """`spread` is the heads' uncertainty, from the check on the odd part."""
    d, size = gateway.dim, token_size(network.layer)
    gateway.expect(2 * PLAIN * len(LENGTHS) + ON_KINK * len(network.w))
    sizes = np.repeat([1, size], PLAIN)[:, None, None]
    groups = [
        gateway.bounds.clamp(sizes * rng.standard_normal((len(sizes), length, d)))
        for length in sorted({min(n, gateway.max_length or n) for n in LENGTHS})
    ]
    ends = size * rng.standard_normal((2, ON_KINK * len(network.w), 3, d))
    groups.append(on_kinks(network, *gateway.bounds.clamp(2 * ends) / 2))

    error = EPSILON
    for X in groups:
        answers = gateway.ask(X, extreme=True)[:, 0]
        # Sizes differ within a group, and each sequence counts alike.
        weights = 1 / np.abs(X).max(axis=(1, 2))
        error = max(
            error, relative(norm(weights * (answers - network(X))), norm(weights * answers))
        )
    return verdict(error, np.maximum(spread, EPSILON), findings.noise, tol)
