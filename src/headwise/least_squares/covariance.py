"""Each head's uncertainty, from the covariance of a least-squares fit."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.linalg.lapack import dpocon, dposv

from headwise.arrays import EPSILON, Array, lengths, norm, relative, rms
from headwise.least_squares.dense import Data
from headwise.least_squares.tangent import Tangent
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix

SAFETY = 2  # for errors that lie mostly along one direction, and for noise that is not random
MAX_CONDITION = 1e12  # up to this condition number, the normal equations keep some digits
UNFIXED = 1e100  # the error in a coordinate that moves no answer, far past any weight
DRAWS = 24  # of the error that the noise could cause


@dataclass(frozen=True)
class Fitted:
    """A least-squares fit, and each head's relative standard error with a margin of safety."""

    layer: Layer
    errors: dict[Head, float]

    def standard_errors(self, layer: Layer) -> Array:
        """For a canonical form's heads. A merged head was not told apart, and gets infinity."""
        return np.array([self.errors.get(head, np.inf) for head in layer.heads])


def with_uncertainty(layer: Layer, data: Data, rng: np.random.Generator) -> Fitted:
    """The layer, with any W that cannot be told from zero set to zero, and its heads' errors."""
    (d, k), tangent = layer.skip.shape, Tangent(layer)
    J, scales = data.jacobian(tangent)
    # Each residual stands for its own answer's noise, which the weights only estimate.
    noise = data.residual(layer) * np.sqrt(len(J) / max(len(J) - len(scales), 1))
    # But the fit passes through an answer that alone fixes a coordinate, and leaves it none.
    noise = np.hypot(noise, rms(noise) / 3)
    signs = rng.choice([-1, 1], (len(data.X), k, DRAWS))[_first_copies(data)]
    simulated = noise[:, None] * signs.reshape(-1, DRAWS)
    errors = lengths(_least_squares(J, simulated)) / np.sqrt(DRAWS) / scales
    errors[scales == np.inf] = UNFIXED
    *scorings, values = tangent.split(errors)

    found = {}
    for h, (head, scoring) in enumerate(zip(layer.heads, scorings, strict=True)):
        value = values[h * d * k : (h + 1) * d * k]
        if 0 < head.strength < 3 * norm(scoring):
            scoring = np.append(scoring, head.strength)
            head = replace(head, W=Matrix(np.zeros((d, d))), bias=np.zeros(d))
        worst = max(relative(norm(scoring), head.strength), relative(norm(value), head.v.norm))
        found[head] = SAFETY * max(worst, EPSILON)
    return Fitted(replace(layer, heads=tuple(found)), found)


def _first_copies(data: Data) -> Array:
    """For each query, the first with the same tokens and answer. Their rounding is one error."""
    rows = np.hstack([data.X.reshape(len(data.X), -1), data.answers])
    _, first, inverse = np.unique(rows, return_index=True, return_inverse=True, axis=0)
    return np.asarray(first[inverse.ravel()])


def _least_squares(J: Array, targets: Array) -> Array:
    """Solve with no cut-off, so a direction which the answers do not fix gets a huge value."""
    factor, solution, failed = dposv(gram := J.T @ J, J.T @ targets)
    if not failed and dpocon(factor, np.linalg.norm(gram, 1))[0] > 1 / MAX_CONDITION:
        return np.asarray(solution)
    triangle = qr(np.hstack([J, targets]), mode="r")[0][: J.shape[1]]
    R, turned = np.hsplit(triangle, [J.shape[1]])
    np.fill_diagonal(R, np.copysign(np.abs(R.diagonal()).clip(min=EPSILON), R.diagonal()))
    return np.asarray(solve_triangular(R, turned))
