"""Each head's uncertainty, from the covariance of the least-squares fit."""

from dataclasses import replace

import numpy as np

from headwise.arrays import EPSILON, norm, relative, svd
from headwise.learners.descent import Data
from headwise.learners.tangent import Tangent
from headwise.models.layer import Head, Layer, Matrix

SAFETY = 2  # for errors that lie mostly along one direction, and for noise that is not random


def with_uncertainty(layer: Layer, data: Data) -> tuple[Layer, dict[Head, float]]:
    """The layer, with any W that cannot be told from zero set to zero, and its heads' errors."""
    d, k = layer.skip.shape
    J, scales = data.jacobian(Tangent(layer))
    left, sizes, right = svd(J)
    # Each residual stands for its own answer's noise, which the weights only estimate.
    noise = data.residual(layer) * np.sqrt(len(J) / (len(J) - len(scales)))
    spread = (right.T / sizes.clip(min=1e-17)) @ (left.T * noise)
    errors = np.linalg.norm(spread, axis=1) / scales
    H = len(layer.heads)
    scorings = errors[: H * d * (d + 1)].reshape(H, d * (d + 1))
    values = errors[H * d * (d + 1) :][: H * d * k].reshape(H, d * k)

    found = {}
    for head, scoring, value in zip(layer.heads, scorings, values, strict=True):
        if head.strength < 3 * norm(scoring):
            head = replace(head, W=Matrix(np.zeros((d, d))), bias=np.zeros(d))
        worst = max(relative(norm(scoring), head.strength), relative(norm(value), head.v.norm))
        found[head] = SAFETY * max(worst, EPSILON)
    return replace(layer, heads=tuple(found)), found
