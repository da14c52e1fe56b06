"""What the parts with a norm share: the view that undoes one, and the check of the norm itself."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product

import numpy as np

from headwise.arrays import Array, dots, floats, norm, relative, unit
from headwise.checking.verdict import LENGTHS, Check, Verdict
from headwise.learners.protocol import Problem
from headwise.models.attention import unwrap
from headwise.models.base import Model
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.oracle.access import Access, Ask
from headwise.oracle.calls import not_finite
from headwise.oracle.domain import Domain
from headwise.parts.part import Part

INTERIOR = 0.995  # of √d. Nearer the surface, tokens grow until their residual drowns the heads.
ROWS = 16  # sequences at each size and length
SIZES = 1e-4, 1e-2, 1, 100


@dataclass(frozen=True, eq=False)
class Normed(Part):
    norm: Norm

    def check(self, model: Model, check: Check, problem: Problem) -> Verdict:
        own, seen = (layer := unwrap(model).rounded).norm, self.norm
        if not own or (own.kind, own.where) != (seen.kind, seen.where):
            has = f"a norm, {own}" if own else "no norm"
            return check.mismatch(layer, f"the oracle has a norm, {seen}, and the model has {has}")
        if own.where == "before" and not own.eps:
            objection = "the model's norm has an eps of zero, and the oracle's does not"
            return check.mismatch(layer, objection)
        return self.check_beneath(layer, own, check)

    def check_beneath(self, layer: Layer, own: Norm, check: Check) -> Verdict:
        """With the model's `own` norm undone, which leaves a plain layer to check."""
        raise NotImplementedError


@dataclass(frozen=True)
class SurfaceDomain(Domain):
    """Normalised sequences whose last token lies on the surface of their ball."""

    under: Norm = field(kw_only=True)

    def as_last(self, q: Array) -> Array:
        return np.asarray(np.sqrt(self.dim) * unit(self.under.centred(q)))

    def project(self, X: Array) -> Array:
        X = super().project(X)
        return np.hstack([X[:, :-1], self.as_last(X[:, -1:])]) if X.ndim == 3 else X


def norm_undone(
    access: Access, before: Norm, skip: Array | None = None, largest: float = np.inf
) -> Access:
    """What follows a norm, on normalised tokens z. Those fill the ball of radius √d.

    The norm turns z · √(eps / (1 − |z|²/d)) into z. For a z on the surface, that is cut to entries
    of about `largest`. The raw last token's `skip` is taken out of the answers.
    """
    d, limit = access.dim, access.domain.norm

    def answers(ask: Ask, Z: Array) -> Array:
        seen = before.centred(Z)
        room = np.maximum(1 - dots(seen, seen) / d, before.eps * (8 / largest) ** 2)
        Z *= np.sqrt(before.eps / room)[..., None]
        residual = 0 if skip is None else Z[:, -1] @ skip
        return floats(ask(Z)) - residual

    radius = INTERIOR / np.sqrt(1 / d + before.eps / limit**2)
    return access.through(answers, Domain(d, radius, max_length=access.domain.max_length))


def error_on_raw_tokens(
    layer: Layer, check: Check, last: Callable[[Array], Array] = lambda q: q
) -> float:
    """Ordinary, tiny and large tokens are sent as they are, and so judge the norm itself."""
    access, rng, errors = check.access, check.rng, []
    for size, length in product(SIZES, map(access.domain.length, LENGTHS)):
        X = rng.standard_normal((ROWS, length, layer.dim))
        X += rng.normal(0, 0.5, (ROWS, length, 1))  # a mean tells a LayerNorm from an RMSNorm
        X = access.domain.project(size * X)
        X[:, -1] = last(X[:, -1])
        answers = access.ask(X) if size == 1 else access.ask_unchecked(X)
        finite = ~not_finite(answers)
        errors.append(relative(norm((answers - layer(X))[finite]), norm(answers[finite])))
    return float(np.max(errors))
