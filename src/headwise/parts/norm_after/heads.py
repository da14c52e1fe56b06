"""The attention under a norm after its residual, which hides each answer's scale.

Beside a long last token the scale barely moves, and so is nearly known. That gives rough values.
With the values known, the scale is one more linear unknown in each query.
"""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, dots, floats, lengths, norm, orthonormal, rms, unit
from headwise.errors import RecoveryError, Setback
from headwise.learners.protocol import Problem
from headwise.learners.scores.differences import Differences
from headwise.learners.scores.opposed_reading import read_opposed_scores
from headwise.learners.separation.scales import soft_length
from headwise.learners.separation.sites import site, values_at
from headwise.models.folding import with_norm
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.oracle.domain import Domain
from headwise.probing import measure
from headwise.reasons import Cause

SHARE = 0.05  # of the answer: the most that a soft step should add
SITES = 3  # each one's values give the scale at the next
ROUGH = 10  # the error in the values, over the noise that they were read with
MARGIN = 10  # by which a head's scores must exceed what that error leaks into them
REACH = 8  # the longest step, in soft ones
CAUTION = 30  # the share shrinks by this if the values were rougher than they seemed
ROUNDS = 6  # of lengthening the last token


class UnderNorm(Differences):
    def alone(self, q: Array) -> Array:
        """The oracle gives the direction better than the linear map does."""
        return unit(self.ask(q[..., None, :].copy())) * lengths(super().alone(q))[..., None]

    def hidden(self, last: Array, answers: Array) -> Array:
        return answers[..., None, :]


def without_gain(access: Access, after: Norm) -> Access:
    """The output of a final norm, before its gain and bias."""
    return access.through(lambda ask, X: after.centred((floats(ask(X)) - after.bias) / after.gain))


def learn_under_norm(after: Norm, linear: Array, problem: Problem) -> Layer:
    d, findings = problem.dim, problem.findings
    basis = orthonormal(d, d, problem.rng)
    if findings.rotary:
        raise RecoveryError(
            "The oracle has a norm after its residual, and the order of its tokens matters. Rotary "
            "positions are not recovered under such a norm. Query the attention without it."
        )
    if findings.coarse:
        raise RecoveryError(Cause.COARSE_NORM(noise=findings.precision))
    access = without_gain(problem.access, after)
    g = UnderNorm(access, findings, linear, np.zeros(d), basis, problem.rng)
    # With no values yet, a narrow layer needs less, or the scale's error is fitted as extra heads.
    values, unseen, share = list[Matrix](), np.empty((0, d)), _share(g, 1, min(np.sqrt(d) / 8, 2))
    for _ in range(SITES):
        try:
            values, error, q, soft = _read_values(g, share, values, unseen)
        except Setback:
            if not values:
                raise
            values, error, q, soft = _read_values(g, share := share / CAUTION, values, unseen)
        unseen = unit(g.alone(q))[None]
        if not values or share == SHARE:
            break
        share = _share(g, error)
    length = np.sqrt(soft * norm(q))  # at which the steps are about as long as the last token
    last = length * basis.T
    heads = read_opposed_scores(g, values, last, length, problem, MARGIN * error) if values else []
    skip = linear - sum(head.v.dense() for head in heads)
    return with_norm(Layer(tuple(heads), skip, findings.offset), after)


def _share(g: UnderNorm, error: float, factor: float = 2) -> float:
    """What a soft step may add to the answer, if the values are known to this relative error.

    The scale is then off by error · share / √d, and on long steps that must stay below rounding.
    """
    root = np.sqrt(len(g.q))
    return float(min(factor * np.sqrt(g.findings.precision * root / error) / REACH, SHARE))


def _read_values(
    g: UnderNorm, share: float, values: list[Matrix], unseen: Array
) -> tuple[list[Matrix], float, Array, float]:
    """Better values from a new site; their relative error; its last token; and its soft step."""
    found, q, soft = _soft_site(g, share, values, unseen)
    return values_at(found, soft), ROUGH * found.findings.precision, q, soft


def _soft_site(
    g: UnderNorm, share: float, values: list[Matrix], unseen: Array
) -> tuple[Differences, Array, float]:
    """A site where a soft step adds this share of the answer; its last token; and that step.

    `values` are known but for the directions `unseen` of their outputs.
    """
    d = len(g.q)
    q, soft = np.sqrt(d) * unit(g.rng.standard_normal(d)), np.sqrt(d) / REACH
    for _ in range(ROUNDS):
        soft = soft_length(_site_standing_for(g, q, min(soft, norm(q) / REACH), values, unseen))
        found = _site_standing_for(g, q, soft, values, unseen)
        probes = soft * unit(g.rng.standard_normal((4, d)))
        size = rms(_site_standing_for(g, q, soft, values, unseen)(probes / 100)) * 100
        if not size or 0.5 < (excess := size / norm(g.alone(q)) / share) < 2:
            break
        q, soft = q * np.sqrt(excess), soft / np.sqrt(excess)
    noise = measure.noise(found.access, found.q + probes[:, None], g.rng)
    precision = max(noise / (size or 1), g.findings.precision)
    findings = replace(found.findings, noise=precision, precision=precision, floor=noise)
    return replace(found, findings=findings), q, soft


def _site_standing_for(
    g: UnderNorm, q: Array, soft: float, values: list[Matrix], unseen: Array
) -> Differences:
    """A site whose centre stands for q. The centre is short, so that averaging barely moves x."""
    centre, alone = soft * unit(q), g.alone(q)

    def added(ask: Ask, X: Array) -> Array:
        steps = X[:, 0] - centre
        X[:, 0] = q + steps
        answers = ask(X)
        both = np.stack(np.broadcast_arrays(answers, alone), axis=2)
        if values:
            known = [*(v.after(steps) for v in values), *np.broadcast_arrays(*unseen, answers)[:-1]]
            rows = unit(np.stack(known, axis=1))
            gram = rows @ rows.mT + 1e-14 * np.eye(len(known))
            both = both - rows.mT @ np.linalg.solve(gram, rows @ both)
        scale = dots(both[..., 1], both[..., 1]) / dots(both[..., 0], both[..., 1])
        return np.asarray(scale[:, None] * answers - alone)

    found = site(g, q, centre, added)
    return replace(found, access=found.access.within(Domain(len(q), REACH * soft)))
