"""The check of a whole block: its residual, its heads, its units, and ordinary sequences."""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr

from headwise.arrays import Array, floats, lengths, norm, relative, rms
from headwise.checking import check_near, with_far_scores
from headwise.checking.units import unit_uncertainty
from headwise.checking.verdict import UNKNOWN_IF_COARSE, Check, Verdict
from headwise.models.attention import unwrap
from headwise.models.block import Block
from headwise.models.feed_forward import ACTIVATIONS, after_norm
from headwise.models.sphere import Sphere
from headwise.oracle.access import Access, Ask
from headwise.parts.block.checks import residual_gap
from headwise.parts.block.whole.reach import ROWS, Reach
from headwise.parts.block.whole.undone import DIGITS, findings_of, network_undone
from headwise.parts.block.whole.wiring import noise_of
from headwise.reasons import Cause

CLEAR = 30  # times the noise: a residual that is longer shows a unit
FINEST = 1e-5  # of the spread of what the block adds: the least noise that is assumed
LOUDEST = 0.02  # of the spread of the network's output: the longest residual that may be allowed
EFFORT = 3  # times the usual queries at far distances
SIZES = 1e-4, 1e-2, 1


class _Search(NamedTuple):
    missing: int  # the fewest units that would explain the residuals
    bent: int  # the same, without their linear part
    rare: bool  # whether most points show nothing
    drowned: bool  # whether the noise could hide an ordinary unit
    uncertainty: Array


def allowed_residual(access: Access, reach: Reach, sphere: Sphere) -> float:
    x = reach.tokens(sphere.random(ROWS))
    added = _spread(access.ask(x[:, None]) - x)
    return CLEAR * max(noise_of(access, reach, sphere), FINEST * added)


def _spread(rows: Array) -> float:
    """A large bias must not make the units look small."""
    return rms(rows - rows.mean(axis=0))


def check_whole_block(block: Block, spike: float, check: Check) -> Verdict:
    check = replace(check, findings=check.findings.limited_to(DIGITS))
    access, reach = check.access, Reach.into(block)
    error = _error_on_sequences(block, check, (1, *check.lengths))
    found = check.unconfirmed(block.heads, "", error)
    found = replace(found, unit_uncertainty=np.full(block.network.units, np.inf))
    if check.verdict(gap := residual_gap(access, spike), np.zeros(0)).objection:
        objection = f"the block's residual is not the identity, but off by {gap:.1e}"
        return found.refused(objection, final=True)
    search = _search_for_units(block, reach, check)
    if search.missing:
        count = search.bent or search.missing
        units = f"{count:,} of the network's units {'are' if count > 1 else 'is'}"
        why = (
            Cause.POOR_NETWORK(known=", ".join(ACTIVATIONS)) if search.bent else Cause.LINEAR_TERM()
        )
        advice = (why,) * (not search.rare) + (Cause.PARTIAL_BLOCK(),)
        # Other scores would not help, and another check might miss a rare unit.
        found = found.refused(f"at least {units} missing or wrong", final=True)
        return replace(found, advice=advice, unit_uncertainty=search.uncertainty)
    if search.drowned:
        objection = "the answers' noise could hide a unit, as the rounding of a very large bias can"
        return found.refused(objection, final=True)
    found = replace(_check_heads(block, reach, check), unit_uncertainty=search.uncertainty)
    found = found.with_error(error)
    if found.objection:
        return found
    return found.with_error(_error_on_sequences(block, check, (found.length,)))


def _error_on_sequences(block: Block, check: Check, lengths: tuple[int, ...]) -> float:
    """On tokens as they are, relative to what the block adds. Tiny ones judge the norms."""
    errors = []
    for size, length in product(SIZES, lengths):
        X = check.rng.standard_normal((ROWS, length, block.dim))
        X = size * (X + check.rng.normal(0, 0.5, (ROWS, length, 1)))  # a mean tells the norms apart
        answers = check.access.ask(X)
        errors.append(relative(norm(answers - block(X)), norm(answers - X[:, -1])))
    return float(np.max(errors))


def _search_for_units(block: Block, reach: Reach, check: Check) -> _Search:
    network, d = block.network, block.dim
    sphere = Sphere(d, network.norm.kind == "layer", check.rng)
    allowed = allowed_residual(check.access, reach, sphere)
    spread = _spread(after_norm(network, sphere.random(ROWS)))
    drowned = allowed > max(LOUDEST, check.tol or 0) * spread
    allowed = max(allowed, (check.tol or 0) * spread)

    def residual(Z: Array) -> Array:
        return np.asarray(reach.answers(check.access, Z) - after_norm(network, Z))

    check.access.ledger.expect(len(Z := sphere.searching(network, 2)))
    every, left = sphere.climbed(residual, Z)
    R = left[: len(Z)]
    bent = left - every @ np.linalg.lstsq(Z, R, 1e-9)[0]
    missing, rare = _directions(left, allowed), bool(np.median(lengths(R)) < allowed)
    uncertainty = unit_uncertainty(network, Z, R)
    return _Search(missing, missing and _directions(bent, allowed), rare, drowned, uncertainty)


def _directions(rows: Array, allowed: float) -> int:
    """How many must be taken out of the rows, one by one, until none is longer than this."""
    large = rows[lengths(rows) > allowed]
    return int(np.sum(np.abs(qr(large.T, mode="r", pivoting=True)[0].diagonal()) > allowed))


def _check_heads(block: Block, reach: Reach, check: Check) -> Verdict:
    heads = replace(unwrap(block.attention), norm=None, offset=np.zeros(block.dim))
    heads = replace(heads, skip=np.zeros(heads.skip.shape))
    view = network_undone(check.access, reach, block.network, check.rng)
    findings = findings_of(view, check.rng)[0]

    def beside_alone(ask: Ask, X: Array) -> Array:
        """The answer to the last token alone is the model's, since it holds the network's error."""
        X[:, -1] = view.domain.as_last(X[:, -1])
        return np.asarray(heads(X[:, -1:]) - floats(ask(X[:, -1:].copy())) + floats(ask(X)))

    found, check = check_near(
        heads, replace(check.on(view.through(beside_alone)), findings=findings)
    )
    if found.objection:
        return found
    # A head that attends only nearby barely shows its far scores, which then barely matter.
    return with_far_scores(heads, replace(found, unknown=UNKNOWN_IF_COARSE), check, EFFORT)
