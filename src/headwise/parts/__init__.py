"""The parts that may surround the attention, and the search for the one that does."""

import numpy as np

from headwise.errors import BudgetExceeded, RecoveryError
from headwise.oracle.access import Access
from headwise.parts.block import PreNormBlock
from headwise.parts.norm_after import NormAfter
from headwise.parts.norm_before import NormBefore
from headwise.parts.part import Part, Survey
from headwise.probing import diagnose, probe

PARTS: list[type[Part]] = [NormBefore, NormAfter, PreNormBlock]


def survey(access: Access, rng: np.random.Generator) -> Survey:
    """Probe for bare attention, and then for each part in turn."""
    try:
        bare = Survey(Part(), *probe(access, rng, rotary=True))
    except RecoveryError as error:
        if not diagnose.bends_alone(error):
            raise
        refusal = error
    else:
        # A residual can hide a faint attention's bend in the noise. Tiny tokens still show a norm.
        return (bare.findings.coarse and NormBefore.detect(access, rng.spawn(1)[0])) or bare
    try:
        for part in PARTS:
            if isinstance(found := part.detect(access, rng), Survey):
                return found
            refusal.add(*filter(None, [found]))
    except BudgetExceeded as error:
        raise error.add("It was looking for a norm.", *refusal.reasons) from None
    raise refusal
