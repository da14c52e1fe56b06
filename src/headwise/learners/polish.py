"""Damped Gauss–Newton on fresh, moderate queries: it takes a small model down to the noise."""

import numpy as np

from headwise.arrays import Array, norm, rms
from headwise.errors import Setback
from headwise.learners.tangent import Tangent, parameter_count
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain, soft_inputs
from headwise.oracle.gateway import Gateway
from headwise.oracle.probe import Findings

MAX_PARAMETERS = 2_500  # a step costs the cube of this: about a second
MAX_ENTRIES = 20_000_000  # in the Jacobian, which has a row for each output of each query
SPREAD = 4.0  # of the scores: wide enough that heads differ, narrow enough that they respond
STEPS = 60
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
    layer = _descend(layer, X, answers, weights)
    if rms(weights * (answers - layer(X))) > SETTLED:
        raise Setback("the heads found do not explain the answers down to the noise")
    return layer


def _descend(layer: Layer, X: Array, answers: Array, weights: Array) -> Layer:
    def residual(layer: Layer) -> Array:
        return np.ravel(weights * (answers - layer(X)))

    damping, now = 1e-12, residual(layer)
    for _ in range(STEPS):
        tangent = Tangent(layer)
        J = (weights[..., None] * tangent.jacobian(X)).reshape(len(now), -1)
        scales = np.linalg.norm(J, axis=0).clip(min=1e-300)
        J /= scales
        gram, gradient = J.T @ J, J.T @ now
        while True:
            step = np.linalg.solve(gram + damping * np.eye(len(gram)), gradient)
            trial = tangent.moved(step / scales)
            if norm(then := residual(trial)) < norm(now):
                break
            damping *= 30
            if damping > 1:
                return layer
        gain, layer, now = norm(then) / norm(now), trial, then
        if gain > 0.9 and damping < 1e-10:
            break
        damping = max(damping / 30, 1e-14)
    return layer
