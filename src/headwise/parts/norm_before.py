"""A norm before the attention, which single tokens show and a view undoes.

The answer to one token x is x @ skip + normalised(x) @ Σv + offset, which is linear but for eps.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.optimize import least_squares

from headwise.arrays import Array, lengths, norm, rms
from headwise.checking import check_attention
from headwise.checking.faint import unless_heads_are_missed
from headwise.checking.verdict import Check, Verdict
from headwise.errors import RecoveryError
from headwise.learners.protocol import Problem
from headwise.models.attention import unwrap, wrap
from headwise.models.base import Model
from headwise.models.folding import with_norm
from headwise.models.layer import Layer
from headwise.models.norms import Kind, Norm
from headwise.oracle.access import Access
from headwise.parts.norm_after.detection import noise_on_ellipsoid
from headwise.parts.normed import Normed, error_on_raw_tokens, norm_undone
from headwise.parts.part import Survey
from headwise.probing import causes, diagnose, inner_norms, measure, probe
from headwise.reasons import Reason

SIZES = 2.0 ** np.arange(-32, 7, 0.5)  # of entries, around the root of any eps in use
GUESSES = np.log(SIZES[2::2] ** 2)  # for eps
EXPLAINED = 0.1  # of what a linear function leaves, the most that the norm may leave
HUGE = 2.0**40, 2.0**14  # entries beside which the attention is nothing; the second fits float16
KINDS: tuple[Kind, ...] = ("layer", "rms")


@dataclass(frozen=True, eq=False)
class NormBefore(Normed):
    skip: Array  # past the norm, from the raw last token

    @classmethod
    def detect(cls, access: Access, rng: np.random.Generator) -> Survey | None:
        if not (before := _find_norm(access, rng)) or (skip := _read_skip(access, before)) is None:
            return None
        if norm(skip) < 1:  # with no residual in sight, it may be a norm after faint heads
            X = access.domain.sample(measure.SAMPLES, 1, 1, own := rng.spawn(1)[0])
            if noise_on_ellipsoid(access, X, own) is not None:
                return None
        try:
            return Survey(cls(before, skip), *probe(norm_undone(access, before, skip), rng, True))
        except RecoveryError as error:
            if not diagnose.bends_alone(error):
                raise
            return None

    def around(self, model: Model) -> Model:
        if (layer := unwrap(model)).norm:
            return model
        return wrap(with_norm(replace(layer.rounded, skip=self.skip), self.norm))

    def check_beneath(self, layer: Layer, own: Norm, check: Check) -> Verdict:
        inner = replace(layer, norm=None, skip=np.zeros(layer.skip.shape))
        found = check_attention(inner, check.on(norm_undone(check.access, own, layer.skip)))
        found = replace(found, input_limit=None)  # it is one on the normalised tokens
        if not found.objection:
            found = found.with_error(error_on_raw_tokens(layer, check))
        return unless_heads_are_missed(layer, found, check)

    def explain(self, problem: Problem) -> Reason | None:
        subject = diagnose.subject_of(problem.access, problem.findings, problem.rng)
        residual = partial(causes.inner_residual, length=diagnose.SHORT)
        return diagnose.first_cause(subject, residual, inner_norms.on_keys) or super().explain(
            problem
        )


def _find_norm(access: Access, rng: np.random.Generator) -> Norm | None:
    """The norm that best explains the answers on a plane of tokens, if one explains most."""
    plane = rng.standard_normal((2, access.dim)) + np.array([[1], [-0.3]])  # means tell the kind
    coordinates = SIZES[:, None] * rng.standard_normal((len(SIZES), 2))
    allowed = [access.domain.contains(x[None]) for x in coordinates @ plane]
    coordinates = coordinates[allowed]
    answers = access.ask_unchecked((X := coordinates @ plane)[:, None])
    if not np.isfinite(answers).all() or not answers.any():
        return None
    weights = (
        1 / (lengths(answers) + (rms(answers[SIZES[allowed] <= 1]) or rms(answers)) / 100)[:, None]
    )

    def residual(*features: Array) -> Array:
        design = weights * np.hstack([np.ones((len(X), 1)), coordinates, *features])
        span = np.linalg.qr(design)[0]
        return np.ravel(weights * answers - span @ (span.T @ (weights * answers)))

    def missed(kind: Kind, log_eps: Array) -> Array:
        squares = np.mean(Norm(kind).centred(X) ** 2, axis=1, keepdims=True)
        return residual(coordinates / np.sqrt(squares + np.exp(log_eps)))

    fits = {}
    for kind in KINDS[access.dim < 3 :]:  # a narrower LayerNorm leaves at most one dimension
        start = min(GUESSES, key=lambda guess: norm(missed(kind, guess)))
        bounds = GUESSES[0] - 1, GUESSES[-1] + 1
        fits[kind] = least_squares(
            partial(missed, kind), start, "3-point", bounds, ftol=None, xtol=1e-15, gtol=None
        )
    kind = min(fits, key=lambda kind: fits[kind].cost)
    if norm(fits[kind].fun) >= EXPLAINED * norm(residual()):
        return None
    return Norm.plain(kind, "before", np.exp(fits[kind].x[0]), access.dim)


def _read_skip(access: Access, before: Norm) -> Array | None:
    """The part of the answer that grows with the last token. It is None if that overflows."""
    d, domain = access.dim, access.domain
    for size in HUGE:
        X = domain.shrink(size * np.eye(d))
        if np.isfinite(access.ask_unchecked(X[:1, None])).all():
            zero = access.ask(np.zeros((1, 1, d)))
            far, near = (access.ask_unchecked(x[:, None]) - zero for x in (X, X / 2))
            # The heads' part cancels, since the two tokens are normalised to one direction.
            ratio = norm(before.normalised(X[0])) / norm(before.normalised(X[0] / 2))
            skip = (far - ratio * near) / (X[0, 0] * (1 - ratio / 2))
            return np.asarray(skip) if np.isfinite(skip).all() else None
    return None
