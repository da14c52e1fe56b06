"""The check on a Transformer: short and long sequences, and sequences on each unit's kink."""

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative, rms
from headwise.checking.verdict import Verdict, verdict
from headwise.models.layer import Layer
from headwise.models.network import Network, on_kinks, token_size
from headwise.oracle.access import Access
from headwise.probing.findings import Findings

LENGTHS = (1, 2, 3, 8, 30)
PLAIN = 40  # queries at each length and scale
ON_KINK = 4  # for each unit: two that were merged differ from their sum only near there


def check_network(
    network: Network,
    odd: Layer,
    access: Access,
    findings: Findings,
    tol: float | None,
    uncertainties: Array,
    seen: list[tuple[Array, Array]],
    rng: np.random.Generator,
) -> Verdict:
    """`uncertainties` are those of `odd`, whose values the network's units give a second time.

    `seen` gathers every check's answers, so that a retry cannot pass by missing a rare fault.
    """
    d, size = access.dim, token_size(network.layer)
    access.ledger.expect(2 * PLAIN * len(LENGTHS) + ON_KINK * len(network.w))
    scales = np.repeat([1, size], PLAIN)[:, None, None]
    groups = [
        access.domain.project(scales * rng.standard_normal((len(scales), length, d)))
        for length in sorted({access.domain.length(n) for n in LENGTHS})
    ]
    ends = size * rng.standard_normal((2, ON_KINK * len(network.w), 3, d))
    groups.append(on_kinks(network, *access.domain.project(2 * ends) / 2))

    missed, sizes = [], []
    seen += [(X, access.ask(X, extreme=True)[:, 0]) for X in groups]
    for X, answers in seen:
        # Sizes differ within a group, and each sequence counts alike.
        weights = 1 / np.abs(X).max(axis=(1, 2))
        missed.append(rms(weights * (answers - network(X))))
        sizes.append(rms(weights * answers))
    # On the kinks of a small network the answers are zero, so they are no measure of size.
    error = max(EPSILON, *map(relative, missed, np.maximum(sizes, np.median(sizes))))
    values = network.layer.projected(network.w[:, None]).heads
    moved = [
        norm(a.v.dense() - b.v.dense()) / b.v.norm for a, b in zip(values, odd.heads, strict=True)
    ]
    return verdict(error, uncertainties + moved, findings.noise, tol)
