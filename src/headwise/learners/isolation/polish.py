"""Damped Gauss–Newton on fresh, moderate queries: it takes a small model down to the noise."""

import numpy as np

from headwise.arrays import orthonormal
from headwise.errors import LateSetback
from headwise.least_squares.covariance import Fitted, with_uncertainty
from headwise.least_squares.dense import Data, descend
from headwise.least_squares.tangent import parameter_count
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain, soft_inputs
from headwise.oracle.access import Access
from headwise.probing.findings import Findings

MAX_PARAMETERS = 2_500  # a step costs the cube of this: about a second
MAX_WORK = 2e10  # products in a Gram matrix, from a row for each output of each query
POLISH_SPREAD = 4.0  # of the scores: wide enough that heads differ, narrow enough that they respond
STEPS = 30
MAX_MISFIT = 30  # a fit that stops this many times above the noise is in a false minimum


def polish_queries(layer: Layer) -> int:
    """How many queries the polish asks: none for a model that is too large for it."""
    parameters = parameter_count(layer)
    queries = int(1.25 * parameter_count(layer, outputs=1)) + 150
    fits = parameters <= MAX_PARAMETERS and queries * layer.outputs * parameters**2 <= MAX_WORK
    return queries if fits and any(head.strength for head in layer.heads) else 0


def polish(layer: Layer, access: Access, findings: Findings, rng: np.random.Generator) -> Fitted:
    each = -(-polish_queries(layer) // len(layer.heads))
    # Copies of one token hold the offset and the skip in place.
    tokens = np.vstack(
        [np.zeros(layer.dim), findings.large_scale * orthonormal(layer.dim, layer.dim, rng)]
    )
    plain = np.tile(tokens[:, None], (1, 3, 1))
    X = np.concatenate(
        [plain, *(soft_inputs(head, each, 3, POLISH_SPREAD, rng) for head in layer.heads)]
    )
    answers = access.ask(X, extreme=True)
    weights = 1 / findings.expected_noise(rounding_gain(layer, X))[:, None]
    data = Data(X, answers, weights)
    layer = descend(layer, data, 1e-12, STEPS, 0.9)
    if data.misfit(layer) > MAX_MISFIT:
        raise LateSetback("the heads found do not explain the answers down to the noise")
    return with_uncertainty(layer, data, rng)
