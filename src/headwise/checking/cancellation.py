"""How far errors in different heads can cancel on ordinary inputs. It needs no queries."""

import numpy as np
from scipy.linalg import solve_triangular

from headwise.arrays import EPSILON, Array, orthonormal
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import (
    last_with_one,
    rounding_gain,
    score_derivatives,
    soft_inputs,
)

DIM = 4  # what cancels in the whole space cancels in a subspace too, so a small one errs safely


def cancellation(layer: Layer, largest: float, rng: np.random.Generator) -> Array:
    """For each head, the largest factor by which the others can hide a change in it.

    That is one over the sine of the least angle between its derivatives and all the others'.
    `largest` is the largest standard deviation of tokens that the domain allows.
    """
    small = _restricted(layer, orthonormal(min(layer.dim, DIM), layer.dim, rng), rng)
    count = 3 * (small.dim + 2) ** 2 // min(small.outputs, 2)  # three tokens have two free scores
    # A key has only this share of its length in the subspace, so tokens there may be longer.
    largest *= np.sqrt(layer.dim / small.dim)
    X = np.concatenate([soft_inputs(head, count, 3, 2.0, rng, largest) for head in small.heads])
    q = last_with_one(X)
    weights = 1 / rounding_gain(small, X)[:, None, None]

    def by_value(tokens: Array) -> Array:
        return np.asarray(np.kron(tokens[:, None], np.eye(small.outputs)))

    def derivatives(head: Head) -> Array:
        by_scoring = (score_derivatives(head, X).mT @ X)[..., None] * q[:, None, None]
        return np.dstack(
            [by_scoring.reshape(len(X), small.outputs, -1), by_value(head.mean_token(X))]
        )

    blocks = [
        np.linalg.qr((weights * block).reshape(-1, block.shape[2]))[0]
        for block in (*map(derivatives, small.heads), by_value(q))
    ]
    ends = np.cumsum([block.shape[1] for block in blocks])
    ridge = EPSILON * np.eye(ends[-1])  # for changes that cancel exactly
    triangle = np.linalg.qr(np.vstack([np.hstack(blocks), ridge]), mode="r")
    inverse = np.split(solve_triangular(triangle, np.eye(ends[-1])), ends[:-1])
    return np.array([np.linalg.norm(rows, 2) for rows in inverse[:-1]])


def _restricted(layer: Layer, basis: Array, rng: np.random.Generator) -> Layer:
    """The heads on tokens in the span of `basis`, read along a few directions of the output."""
    readout = orthonormal(min(layer.outputs, DIM), layer.outputs, rng).T
    heads = tuple(
        Head(
            Matrix(head.W.after(basis) @ basis.T),
            basis @ head.bias,
            Matrix(head.v.after(basis) @ readout),
        )
        for head in layer.heads
    )
    return Layer(heads, np.zeros((len(basis), readout.shape[1])), np.zeros(readout.shape[1]))
