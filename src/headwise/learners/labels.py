"""A layer from its labels: Fit, on sequences whose output bisection has shown to be zero."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, lengths, norm, orthonormal, rms
from headwise.errors import RecoveryError
from headwise.learners.attempt import Attempt
from headwise.learners.covariance import with_uncertainty
from headwise.learners.descent import Data, descend
from headwise.learners.fit.growth import pruned
from headwise.learners.fit.rounds import queries_for, search
from headwise.models.layer import Layer
from headwise.oracle.gateway import Gateway
from headwise.oracle.labels import NO_SUM, Brackets, LabelFindings, straddle

ROUGH = 14  # halvings while the heads are sought; only the last fit needs all the bits
FINISHING = 1.2  # points for each parameter in that fit
ADVICE = "The values may nearly sum to zero, or there may be more heads than Fit can find."


def learn_from_labels(
    gateway: Gateway, findings: LabelFindings, rng: np.random.Generator
) -> Attempt:
    d, rough = gateway.dim, min(ROUGH, findings.bits)
    known = Brackets(np.empty((0, 3, d)), np.empty((0, 3, d)))
    # Zero outputs alone would be fitted by no layer at all, so single tokens hold the scale.
    tokens = np.vstack([np.zeros(d), orthonormal(d, d, rng)]) * findings.scale * findings.lean
    anchors = np.tile(tokens[:, None], (1, 3, 1))

    def data(brackets: Brackets, bits: int, firmness: float) -> Data:
        X = brackets.middle
        sizes = lengths(X).max(axis=1) / np.sqrt(d)
        sizes = np.append(np.full(d + 1, rms(sizes) / firmness), sizes)
        answers = np.append(tokens @ findings.linear + findings.offset, np.zeros(len(X)))
        noise = (2.0**-bits + findings.noise) * sizes
        return Data(np.vstack([anchors, X]), answers[:, None], 1 / noise[:, None])

    def source(wanted: int) -> Data:
        nonlocal known
        if (count := wanted - len(known.below)) > 0:
            gateway.expect(count * (rough + 3) + wanted * (findings.bits - rough) // 4)
            new = straddle(gateway, lambda n: findings.draw(n, 3, rng), count)
            new = new.narrowed(gateway, rough)
            if not len(known.below):  # few other oracles would give these labels too
                gateway.pin(
                    "boundary",
                    np.vstack([new.below[:8], new.above[:8]]),
                    np.repeat([0.0, 1], 8)[:, None],
                )
            known = Brackets(
                np.vstack([known.below, new.below]), np.vstack([known.above, new.above])
            )
        return data(known, rough, 10 * np.sqrt(wanted))

    linear = Layer((), findings.linear[:, None], np.array([findings.offset]))
    layer = search(linear, source, findings.scale, False, rng)
    count = queries_for(layer, len(layer.heads), FINISHING)
    fine = Brackets(known.below[:count], known.above[:count])
    exact = data(fine.narrowed(gateway, findings.bits - rough), findings.bits, 1)
    layer = pruned(descend(layer, exact, 1e-9, 30, 0.99), exact, floor=0)
    return _normalised(with_uncertainty(layer, exact, rng))


def _normalised(found: Attempt) -> Attempt:
    """Scaled so that |Σv| = 1, which passes that sum's error on to every head."""
    total = norm(_sum([head.v.dense() for head in found.layer.heads]))
    unsure = norm(np.array([head.v.norm * error for head, error in found.uncertainty.items()]))
    if not total > 20 * unsure:
        raise RecoveryError(NO_SUM.format("only a residual connection moves single tokens"))
    layer = found.layer.projected(np.array([[1 / total]]))
    errors = np.hypot(found.figures(found.layer), unsure / total)
    return replace(found, layer=layer, uncertainty=dict(zip(layer.heads, errors, strict=True)))


def _sum(values: list[Array]) -> Array:
    return np.asarray(np.sum(values, axis=0))
