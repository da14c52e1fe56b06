"""The check on a Transformer: short and long sequences, and sequences on each unit's kink."""

import numpy as np

from headwise.arrays import EPSILON, Array, floats, norm, relative, rms
from headwise.checking.long_sequences import with_ties_and_long
from headwise.checking.sampling import Sample
from headwise.checking.verdict import Check, Verdict
from headwise.models.layer import Layer
from headwise.models.network import Network, on_kinks, token_size

LENGTHS = (1, 2, 3, 8)
MEDIUM = 30  # one more length with as many queries, once the oracle is known to answer it
PLAIN = 40  # queries at each length and scale
ON_KINK = 4  # for each unit: two that were merged differ from their sum only near there


def check_network(
    network: Network,
    odd: Layer,
    check: Check,
    uncertainties: Array,
    seen: list[tuple[Array, Array]],
) -> Verdict:
    """`uncertainties` are those of `odd`, whose values the network's units give a second time.

    `seen` gathers every check's answers, so that a retry cannot pass by missing a rare fault.
    """
    access, domain, rng, size = check.access, check.domain, check.rng, token_size(network.layer)
    access.ledger.expect(2 * PLAIN * (len(LENGTHS) + 1) + ON_KINK * len(network.w))

    def plain(length: int) -> Array:
        return domain.sample(2 * PLAIN, length, np.repeat([1, size], PLAIN)[:, None, None], rng)

    def error_with(*groups: Array) -> float:
        seen.extend((X, access.ask(X, extreme=True)[:, 0]) for X in groups)
        return _error(network, seen)

    def sample(X: Array, answers: Array) -> Sample:
        return Sample(X, floats(answers), floats(answers) - network(X)[:, None])

    lengths = sorted({domain.length(n) for n in LENGTHS})
    groups = [plain(length) for length in lengths]
    ends = size * rng.standard_normal((2, ON_KINK * len(network.w), 3, domain.dim))
    error = error_with(*groups, on_kinks(network, *domain.project(2 * ends) / 2))
    values = network.layer.projected(network.w[:, None]).heads
    moved = [
        norm(a.v.dense() - b.v.dense()) / b.v.norm for a, b in zip(values, odd.heads, strict=True)
    ]
    weighted = network.layer.projected(np.diag(network.w))  # each unit as the output feels it
    found = with_ties_and_long(weighted, check.verdict(error, uncertainties + moved), check, sample)
    if found.objection or found.length == lengths[-1]:
        return found
    return found.with_error(error_with(plain(min(MEDIUM, found.length))))


def _error(network: Network, seen: list[tuple[Array, Array]]) -> float:
    missed, sizes = [], []
    for X, answers in seen:
        # Sizes differ within a group, and each sequence counts alike.
        weights = 1 / np.abs(X).max(axis=(1, 2))
        missed.append(rms(weights * (answers - network(X))))
        sizes.append(rms(weights * answers))
    # On the kinks of a small network the answers are zero, so they are no measure of size.
    return max(EPSILON, *map(relative, missed, np.maximum(sizes, np.median(sizes))))
