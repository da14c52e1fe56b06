"""The probe for any oracle: plain attention first, and then what may surround it."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headwise.errors import BudgetExceeded, HeadwiseError, RecoveryError, Setback
from headwise.oracle.access import Access
from headwise.oracle.views import norm_undone, without_gain
from headwise.probing import blocks, measure, norm_after, norm_before, probe
from headwise.probing.diagnose import NotLinear, NotPlain
from headwise.probing.findings import COARSEST, Findings
from headwise.probing.structure import Structure

BLOCK = (
    "The oracle acts as a whole pre-norm block: it has a residual connection, a norm before its "
    "attention, and a further part that is not linear. If that part is a feed-forward network, use "
    "headwise.recover_from_block, or --block, to recover the attention half."
)
IF_BLOCK = "If the oracle is a whole block, it limits its inputs, and so cannot be recovered."


class Survey(NamedTuple):
    access: Access  # for the learner. A norm before the attention is undone in it.
    findings: Findings
    structure: Structure = Structure()


def survey(access: Access, rng: np.random.Generator) -> Survey:
    try:
        plain = Survey(*probe(access, rng, rotary=True))
    except NotLinear as bend:
        try:
            if found := _with_norm_before(access, rng) or _with_norm_after(access, rng):
                return found
            _refuse_blocks(access, bend, rng)
        except BudgetExceeded as error:
            raise BudgetExceeded(f"{error} It was looking for a norm.\n{bend}") from None
        raise
    # A residual can hide a faint attention's bend in the noise. Tiny tokens still show a norm.
    if plain.findings.precision > COARSEST:
        return _with_norm_before(access, rng.spawn(1)[0]) or plain
    return plain


def survey_block(access: Access, rng: np.random.Generator) -> Survey:
    size = blocks.find_spike(access, rng)
    with suppress(NotPlain):  # the probe still finds dropout, and rows that affect each other
        probe(access, rng)
    structure = blocks.find_structure(access, size, rng)
    assert structure.norm
    findings = blocks.measure_block(blocks.inside_block(access, structure.norm, size), rng)
    return Survey(replace(access, outputs=access.dim), findings, structure)


def _with_norm_before(access: Access, rng: np.random.Generator) -> Survey | None:
    if not (before := norm_before.find_norm(access, rng)):
        return None
    if (skip := norm_before.read_skip(access, before)) is None:
        return None
    try:
        view, findings = probe(norm_undone(access, before, skip), rng, rotary=True)
    except NotLinear:
        return None
    return Survey(view, findings, Structure(before, skip=skip))


def _with_norm_after(access: Access, rng: np.random.Generator) -> Survey | None:
    X = access.domain.sample(measure.SAMPLES, 3, 1, rng)
    access = replace(access, outputs=access.ask(X[:1]).shape[1])
    if not (found := norm_after.find_norm_after(access, rng)):
        return None
    after, linear, offset = found
    findings = measure.findings_at_fixed_last(
        without_gain(access, after), X, np.sqrt(access.dim), rng
    )
    return Survey(
        access, replace(findings, offset=offset, floor=0), Structure(after, linear=linear)
    )


def _refuse_blocks(access: Access, bend: NotLinear, rng: np.random.Generator) -> None:
    try:
        blocks.find_structure(access, blocks.find_spike(access, rng), rng)
    except blocks.OtherBlock as error:
        raise error from None
    except blocks.Limited:
        X = access.domain.sample(measure.SAMPLES, 1, 1, rng)
        if np.vdot(X, access.ask(X)) > np.vdot(X, X) / 2:  # it has a residual connection
            bend.args = (f"{bend} {IF_BLOCK}",)
        return
    except BudgetExceeded:
        raise
    except (HeadwiseError, Setback):
        return
    raise RecoveryError(BLOCK) from None
