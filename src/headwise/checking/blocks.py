"""What a model of a block claims beyond its spikes: the residual, and ordinary last tokens."""

import numpy as np

from headwise.arrays import Array, lengths, norm, relative, unit
from headwise.checking.verdict import LENGTHS, Verdict
from headwise.models.agreement import PROMISE
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.oracle.spikes import spanning_spikes, spike_width

ROWS = 16
ROUNDS, SOLVED = 60, 1e-9  # of the search for a token, and the relative gap at which it is found


def residual_gap(access: Access, spike: float) -> float:
    """The worst coordinate's error in the residual, which the model takes to be the identity.

    Halving a spike changes nothing behind the norms, so the answers differ by the residual alone.
    """
    signs = spanning_spikes(access.dim, False, np.random.default_rng(0))
    signs = signs[: -(-access.dim // spike_width(access.dim, False))]
    whole, half = (access.ask(size * signs[:, None]) for size in (spike, spike / 2))
    return float(np.abs((whole - half) / (spike / 2) - signs).max())


def ordinary_gap(
    layer: Layer, access: Access, found: Verdict, rng: np.random.Generator
) -> tuple[float, float]:
    """The error beside ordinary last tokens, over the output and over what earlier tokens add.

    It is zero if the model's known error explains it. The unknown network reads either the last
    token, or the model's output h. In the first case it cancels against that token's own answer,
    and in the second against the answer to a single token that has the same h.
    """
    X, twins = _with_twins(layer, access.domain.sample(ROWS, LENGTHS[0], 1, rng))
    added = layer(X) - layer(X[:, -1:])
    answers, alone, same = (access.ask(x) for x in (X, X[:, -1:], twins))
    missed = min(norm(answers - alone - added), norm(answers - same))
    # The network can magnify an error in h, or a rounding, so the effect of one is measured.
    doubt = found.uncertainty.max(initial=found.error) * lengths(layer(X) - X[:, -1])
    nudges = (doubt + found.noise * lengths(answers))[:, None, None]
    nudged = access.ask(twins + nudges * unit(rng.standard_normal(twins.shape)))
    missed *= not missed <= PROMISE * norm(nudged - same)
    return relative(missed, norm(layer(X))), relative(missed, norm(added))


def _with_twins(layer: Layer, X: Array) -> tuple[Array, Array]:
    """X, and single tokens with the same outputs. X is doubled until iteration finds them."""
    while True:
        wanted, twins = layer(X), X[:, -1:]
        for _ in range(ROUNDS):
            twins = twins + (step := wanted - layer(twins))[:, None]
        if not norm(step) > SOLVED * norm(wanted):
            return X, twins
        X = 2 * X
