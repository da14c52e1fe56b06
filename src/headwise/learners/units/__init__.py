"""A Transformer's hidden units, once its heads are known. See docs/methods.md.

With z the heads' mean tokens and the last token,  T = ℓ·z + ½ Σ_j s_j |n_j·z|,  where s_j = ±1.
"""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import Array, lengths, norm, unit
from headwise.errors import RecoveryError
from headwise.learners.protocol import Problem
from headwise.learners.units.polish import polished
from headwise.learners.units.signs import orientations
from headwise.learners.units.walk import Kinks, Noise, walk
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.network import Network
from headwise.models.transformer import Transformer, wrap_network
from headwise.oracle.access import Access

ATTEMPTS = 3
MAX_WIDTH = 1_024  # of z: each unit costs this many queries, and time in its cube


@dataclass(frozen=True)
class Units:
    """The learner for the units, given the model of T(X) − T(−X) and the method that found it."""

    odd: Layer
    noise: Noise
    method: object

    def learn(self, problem: Problem) -> Transformer:
        problem.attempts, problem.method = ATTEMPTS, self.method
        problem.advice = "docs/guarantees.md lists the conditions."
        with problem.access.ledger.counting_as("units"):
            return wrap_network(_network(problem.access, self.odd, self.noise, problem.rng))


def _network(access: Access, odd: Layer, noise: Noise, rng: np.random.Generator) -> Network:
    d = access.dim
    if (width := (len(odd.heads) + 1) * d) > MAX_WIDTH:
        raise RecoveryError(f"The units have {width:,} inputs each; the limit is {MAX_WIDTH:,}.")
    layer = replace(odd, heads=tuple(replace(head, bias=np.zeros(d)) for head in odd.heads))
    linear = np.concatenate([*(head.v.dense() for head in odd.heads), odd.skip])[:, 0] / 2
    kinks = polished(walk(access, layer, linear, noise, rng), access, layer, noise, rng)

    normals, signs = _relu_form(kinks, noise.total)
    if norm(normals[:, -d:]) < 10 * norm(kinks.errors) + 10 * noise.total * norm(normals):
        normals[:, -d:] = 0
    order = np.argsort(-lengths(normals))
    *values, skip = np.split(unit(normals[order]).T, len(odd.heads) + 1)
    heads = tuple(Head(h.W, h.bias, Matrix(v)) for h, v in zip(layer.heads, values, strict=True))
    return Network(Layer(heads, skip, np.zeros(len(order))), (signs * lengths(normals))[order])


def _relu_form(kinks: Kinks, noise: float) -> tuple[Array, Array]:
    """relu(x) = (|x| + x)/2, so each unit must face the way that makes the linear parts sum to ℓ.

    Where none does, as with opposite units, two more units carry what is left.
    """
    parts = kinks.signs[:, None] * kinks.normals
    slack = 10 * norm(kinks.errors) + 10 * noise * norm(kinks.linear)
    facing = orientations(parts, 2 * kinks.linear, slack)
    normals, left = facing[:, None] * kinks.normals, kinks.linear - facing @ parts / 2
    if norm(left) <= slack and len(normals):
        return normals, kinks.signs
    return np.vstack([normals, left, -left]), np.append(kinks.signs, [1, -1])
