"""The check of a block's attention half: its residual, spikes, and ordinary last tokens."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, floats, lengths, norm, relative, unit
from headwise.checking import check_by_steps
from headwise.checking.verdict import LENGTHS, UNKNOWN, Check, Verdict
from headwise.models.agreement import PROMISE
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.parts.block.spikes import (
    normalised,
    spanning_spikes,
    spike_signs,
    spike_width,
    spiked,
)
from headwise.parts.normed import error_on_raw_tokens

ROWS = 16
ROUNDS, SOLVED = 60, 1e-9  # of the search for a token, and the relative gap at which it is found


def check_block(layer: Layer, before: Norm, spike: float, check: Check) -> Verdict:
    def refused(error: float, objection: str) -> Verdict:
        return replace(check.unconfirmed(len(layer.heads), objection, error), final=True)

    def attention(ask: Ask, X: Array) -> Array:
        """The lost outputs, and the answer to the spike alone, are the model's."""
        X[:, -1] = spike * (signs := spike_signs(X[:, -1]))
        predicted, alone = heads(X), heads(X[:, -1:]) - floats(ask(X[:, -1:].copy()))
        return np.where(signs, predicted, floats(ask(X)) + alone)

    if not np.allclose(layer.skip, np.eye(layer.dim), atol=1e-6):
        objection = "the oracle has a residual connection, and the model has another skip"
        return check.mismatch(layer, objection)
    if check.verdict(gap := residual_gap(check.access, spike), np.zeros(0)).objection:
        return refused(gap, f"the block's residual is not the identity, but off by {gap:.1e}")
    heads = replace(layer, skip=np.zeros(layer.skip.shape))
    beside = spiked(check.access, spike).through(attention)
    found = check_by_steps(replace(heads, norm=None), check.on(normalised(beside, before, spike)))
    if not found.objection:
        raw = error_on_raw_tokens(heads, check.on(beside), lambda q: spike * spike_signs(q))
        found = found.with_error(max(raw, gap))
    if found.objection:
        return found
    error, share = _ordinary_gap(layer, check.access, found, check.rng)
    if (found := found.with_error(error)).objection or share > max(UNKNOWN, check.tol or 0):
        return refused(
            error,
            f"it fits beside spikes, but beside ordinary last tokens it misses {share:.2%} of what "
            "the other tokens add. More than one attention and one network act there, as in two "
            "blocks that share their keys and values",
        )
    return found


def residual_gap(access: Access, spike: float) -> float:
    """The worst coordinate's error in the residual, which the model takes to be the identity.

    Halving a spike changes nothing behind the norms, so the answers differ by the residual alone.
    """
    signs = spanning_spikes(access.dim, False, np.random.default_rng(0))
    signs = signs[: -(-access.dim // spike_width(access.dim, False))]
    whole, half = (access.ask(size * signs[:, None]) for size in (spike, spike / 2))
    return float(np.abs((whole - half) / (spike / 2) - signs).max())


def _ordinary_gap(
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
