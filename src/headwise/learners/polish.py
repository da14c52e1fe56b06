"""Damped Gauss–Newton on fresh, moderate queries: it takes a small model down to the noise."""

import numpy as np

from headwise.errors import LateSetback
from headwise.learners.descent import Data, descend
from headwise.learners.tangent import parameter_count
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain, soft_inputs
from headwise.oracle.gateway import Gateway
from headwise.oracle.probe import Findings

MAX_PARAMETERS = 2_500  # a step costs the cube of this: about a second
MAX_ENTRIES = 20_000_000  # in the Jacobian, which has a row for each output of each query
SPREAD = 4.0  # of the scores: wide enough that heads differ, narrow enough that they respond
STEPS = 30
SETTLED = 30  # a fit that stops this many times above the noise is in a false minimum


def polish_queries(layer: Layer) -> int:
    """How many queries the polish asks: none for a model that is too large for it."""
    parameters = parameter_count(layer)
    queries = int(1.25 * parameter_count(layer, outputs=1)) + 150
    fits = parameters <= MAX_PARAMETERS and queries * layer.outputs * parameters <= MAX_ENTRIES
    return queries if fits and layer.heads else 0


def polish(layer: Layer, gateway: Gateway, findings: Findings, rng: np.random.Generator) -> Layer:
    count = polish_queries(layer)
    if not count:
        return layer
    each = -(-count // len(layer.heads))
    plain = rng.standard_normal((layer.dim + 1, 3, layer.dim))  # these hold the skip in place
    X = np.concatenate([plain, *(soft_inputs(head, each, 3, SPREAD, rng) for head in layer.heads)])
    answers = gateway.ask(X, extreme=True)
    weights = 1 / findings.expected(rounding_gain(layer, X))[:, None]
    data = Data(X, answers, weights)
    layer = descend(layer, data, 1e-12, STEPS, 0.9)
    if data.misfit(layer) > SETTLED:
        raise LateSetback("the heads found do not explain the answers down to the noise")
    return layer
