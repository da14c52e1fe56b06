"""The check of a model with a norm, or of a block's attention half.

The model's own norm is undone, which leaves a plain layer to check. Ordinary, tiny and large tokens
are then sent as they are, and judge the norm itself.
"""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, dots, floats, norm, relative
from headwise.checking import check_attention, check_by_steps
from headwise.checking.blocks import ordinary_gap, residual_gap
from headwise.checking.verdict import LENGTHS, UNKNOWN, Verdict, error_limit, unconfirmed
from headwise.models.agreement import PROMISE
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.oracle.calls import not_finite
from headwise.oracle.spikes import SpikeDomain, spike_signs, spiked
from headwise.oracle.views import norm_undone, without_gain
from headwise.probing.findings import Findings
from headwise.probing.structure import Structure

ROWS = 16  # sequences at each size and length
SIZES = 1e-4, 1e-2, 1, 100


def check_with_norm(
    layer: Layer,
    access: Access,
    findings: Findings,
    structure: Structure,
    tol: float | None,
    rng: np.random.Generator,
) -> Verdict:
    """`access` is the oracle as it is. The model, the oracle or both have a norm."""
    layer, own, spike = layer.rounded, layer.norm, structure.spike
    if mismatch := _mismatch(layer, structure):
        error = _error_on_raw_tokens(layer, access, 0, rng)
        return unconfirmed(len(layer.heads), error, findings.noise, mismatch)
    assert own
    inner = replace(layer, norm=None)
    if own.where == "after":
        verdict = check_by_steps(inner, _rescaled(access, own, inner), findings, tol, rng)
        gap = _eps_gap(layer, own.eps, structure)
        if gap > PROMISE * verdict.uncertainty.max(initial=verdict.error) and not verdict.objection:
            return replace(
                verdict, objection=f"its eps is off by {gap:.1e}, as compare measures it"
            )
    elif spike:
        return _check_block(layer, access, findings, spike, tol, rng)
    else:
        inner = replace(inner, skip=np.zeros(layer.skip.shape))
        verdict = check_attention(inner, norm_undone(access, own, layer.skip), findings, tol, rng)
    if verdict.objection:
        return verdict
    return verdict.with_error(_error_on_raw_tokens(layer, access, 0, rng), tol)


def _check_block(
    layer: Layer,
    access: Access,
    findings: Findings,
    spike: float,
    tol: float | None,
    rng: np.random.Generator,
) -> Verdict:
    def refused(gap: float, objection: str) -> Verdict:
        return replace(unconfirmed(len(layer.heads), gap, findings.noise, objection), final=True)

    assert layer.norm
    if not (gap := residual_gap(access, spike)) <= error_limit(findings.noise, tol):
        return refused(gap, f"the block's residual is not the identity, but off by {gap:.1e}")
    heads = replace(layer, skip=np.zeros(layer.skip.shape))
    beside = _attention_in_block(spiked(access, spike), heads, spike)
    view = norm_undone(beside, layer.norm, largest=spike)
    view = view.within(SpikeDomain.of(access.domain, layer.norm))
    verdict = check_by_steps(replace(heads, norm=None), view, findings, tol, rng)
    if not verdict.objection:
        verdict = verdict.with_error(max(_error_on_raw_tokens(heads, beside, spike, rng), gap), tol)
    if verdict.objection:
        return verdict
    error, share = ordinary_gap(layer, access, verdict, rng)
    verdict = verdict.with_error(error, tol)
    if verdict.objection or share > max(UNKNOWN, tol or 0):
        return refused(
            error,
            f"it fits beside spikes, but beside ordinary last tokens it misses {share:.2%} of what "
            "the other tokens add. More than one attention and one network act there, as in two "
            "blocks that share their keys and values",
        )
    return verdict


def _mismatch(layer: Layer, structure: Structure) -> str | None:
    own, seen = layer.norm, structure.norm
    if not own or not seen or (own.kind, own.where) != (seen.kind, seen.where):
        return f"the oracle has {_named(seen)}, and the model has {_named(own)}"
    if own.where == "before" and not own.eps:
        return "the model's norm has an eps of zero, and the oracle's does not"
    if structure.spike and not np.allclose(layer.skip, np.eye(layer.dim), atol=1e-6):
        return "the oracle has a residual connection, and the model has another skip"
    return None


def _eps_gap(layer: Layer, eps: float, structure: Structure) -> float:
    """The relative error in the eps of a norm after, against the probe's own measurement.

    The check's random tokens do not show that eps. Only those that the probe searched for do.
    """
    assert structure.norm
    assert structure.linear is not None
    linear = layer.skip + sum(head.v.dense() for head in layer.heads)
    measured = structure.norm.eps * (norm(linear) / norm(structure.linear)) ** 2
    doubt = abs(eps - measured) - measured / 100
    return relative(doubt, measured + float(np.mean(layer.offset**2)))


def _named(found: Norm | None) -> str:
    return f"a norm, {found}" if found else "no norm"


def _error_on_raw_tokens(
    layer: Layer, access: Access, spike: float, rng: np.random.Generator
) -> float:
    errors = [0.0]
    for size in SIZES:
        for length in map(access.domain.length, LENGTHS):
            # Each token has a mean of its own, which tells a LayerNorm from an RMSNorm.
            X = rng.standard_normal((ROWS, length, layer.dim)) + rng.normal(
                0, 0.5, (ROWS, length, 1)
            )
            X = access.domain.project(size * X)
            if spike:
                X[:, -1] = spike * spike_signs(X[:, -1])
            answers = access.ask(X) if size == 1 else access.ask_unchecked(X)
            finite = ~not_finite(answers)
            errors.append(relative(norm((answers - layer(X))[finite]), norm(answers[finite])))
    return float(np.max(errors))


def _rescaled(access: Access, after: Norm, inner: Layer) -> Access:
    """The norm's input, at the scale that is nearest the model's. Its direction is the oracle's."""

    def answers(ask: Ask, X: Array) -> Array:
        predicted, found = inner(X), ask(X)
        scale = np.abs(dots(predicted, found)) / dots(found, found).clip(min=1e-300)
        return np.asarray(scale[:, None] * found)

    return without_gain(access, after).through(answers)


def _attention_in_block(access: Access, layer: Layer, spike: float) -> Access:
    """The block's attention. The lost outputs and the answer to the spike alone are the model's."""

    def answers(ask: Ask, X: Array) -> Array:
        X[:, -1] = spike * (signs := spike_signs(X[:, -1]))
        predicted, alone = layer(X), layer(X[:, -1:]) - floats(ask(X[:, -1:].copy()))
        return np.where(signs, predicted, floats(ask(X)) + alone)

    return access.through(answers)
