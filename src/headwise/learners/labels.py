"""A layer from its labels: Fit, on sequences whose output bisection has shown to be zero."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import lengths, norm, orthonormal, rms
from headwise.errors import RecoveryError, Setback
from headwise.learners.fit import Fit
from headwise.learners.fit.growth import pruned
from headwise.learners.fit.rounds import search
from headwise.learners.protocol import Problem
from headwise.least_squares.covariance import Fitted, with_uncertainty
from headwise.least_squares.dense import Data, converged
from headwise.least_squares.size import queries_for
from headwise.models.attention import Attention
from headwise.models.layer import Layer
from headwise.oracle.access import Access
from headwise.probing.labels import NO_SUM, Brackets, LabelFindings, straddle

HIDDEN = 1e3  # a misfit past this is no error in the figure for the noise
STARTS = 3  # of the search, which can end in a false minimum. They share their labels.
ROUGH = 12  # halvings while the heads are sought; only the last fit needs all the bits
FINISHING = 1.2  # points for each parameter in that fit
ADVICE = "The values may nearly sum to zero, or there may be more heads than Fit can find."


@dataclass(frozen=True, eq=False)
class FitFromLabels:
    findings: LabelFindings

    def learn(self, problem: Problem) -> Attention:
        problem.method, problem.advice, problem.attempts = Fit(), ADVICE, STARTS
        return problem.model_of(_fit(problem.once(self._points), self.findings, problem.rng))

    def _points(self, problem: Problem) -> "_Points":
        return _Points(problem.access, self.findings, problem.rng)


def _fit(points: "_Points", findings: LabelFindings, rng: np.random.Generator) -> Fitted:
    linear = Layer((), findings.linear[:, None], np.array([findings.offset]))
    layer = search(linear, points.rough, findings.scale, False, rng)
    exact = points.fine(queries_for(layer, len(layer.heads), FINISHING))
    layer = converged(layer, exact)
    if exact.misfit(layer) > HIDDEN:  # a head that is too faint for the rough points
        with suppress(Setback):  # or a softmax that is less precise than the rest
            layer = search(
                layer, lambda wanted: points.fine(wanted // 2), findings.scale, False, rng
            )
            layer = converged(layer, exact := points.fine(0))
    return _normalised(with_uncertainty(pruned(layer, exact, floor=0), exact, rng))


class _Points:
    """Sequences on the boundary, as data whose answers are zero."""

    def __init__(self, access: Access, findings: LabelFindings, rng: np.random.Generator) -> None:
        self.access, self.findings, self.rng, d = access, findings, rng, access.dim
        self.bits = min(ROUGH, findings.bits)
        self._rough = self._fine = Brackets(np.empty((0, 3, d)), np.empty((0, 3, d)))
        # Zero outputs alone would be fitted by no layer at all, so single tokens hold the scale.
        self.anchors = np.vstack([np.zeros(d), orthonormal(d, d, rng)])
        self.anchors *= findings.scale * findings.emphasis

    def rough(self, wanted: int) -> Data:
        if (count := wanted - len(self._rough.below)) > 0:
            self.access.ledger.expect(count * (self.bits + 3) + wanted * self.findings.bits // 5)
            new = straddle(self.access, lambda n: self.findings.draw(n, 3, self.rng), count)
            self._rough += new.narrowed(self.access, self.bits)
        return self._data(self._rough, 10 * np.sqrt(wanted))

    def fine(self, wanted: int) -> Data:
        if wanted > (have := len(self._fine.below)):
            self.rough(wanted)
            new = Brackets(self._rough.below[have:wanted], self._rough.above[have:wanted])
            self._fine += new.narrowed(self.access, self.findings.bits - self.bits)
        return self._data(self._fine, 10)

    def _data(self, brackets: Brackets, firmness: float) -> Data:
        X, found = brackets.middle, self.findings
        error_size = lengths(brackets.above - brackets.below) + found.noise * lengths(X)
        noise = error_size.max(axis=1) / np.sqrt(self.access.dim)
        noise = np.append(np.full(len(self.anchors), rms(noise) / firmness), noise)
        answers = np.append(self.anchors @ found.linear + found.offset, np.zeros(len(X)))
        X = np.vstack([np.tile(self.anchors[:, None], (1, 3, 1)), X])
        return Data(X, answers[:, None], 1 / noise[:, None])


def _normalised(found: Fitted) -> Fitted:
    """Scaled so that |Σv| = 1, which passes that sum's error on to every head."""
    total = norm(np.sum([head.v.dense() for head in found.layer.heads], axis=0))
    error_size = norm(np.array([head.v.norm * error for head, error in found.errors.items()]))
    if not total > min(20 * error_size, 1e-3):
        raise RecoveryError(NO_SUM.format("only a residual connection moves single tokens"))
    layer = found.layer.projected(np.array([[1 / total]]))
    errors = np.hypot(found.standard_errors(found.layer), error_size / total)
    return replace(found, layer=layer, errors=dict(zip(layer.heads, errors, strict=True)))
