"""The oracles that stand before the hidden layers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from headwise.arrays import Array, floats
from headwise.models.attention import Attention, unwrap
from headwise.models.base import Model
from headwise.oracle.calls import Oracle
from headwise.sweeping.kinds import CLIPS, UNSTABLE
from headwise.sweeping.precisions import Precision


def oracle_of(model: Model, kind: str, precision: Precision, rng: np.random.Generator) -> Oracle:
    """A bare function, with no attribute that tells of the layer."""
    attend, limit = _answering(model, precision, stable=kind != UNSTABLE), CLIPS.get(kind, np.inf)
    return lambda X: precision.coarsened(attend(X.clip(-limit, limit)), rng)


def _answering(model: Model, precision: Precision, stable: bool) -> Callable[[Array], Array]:
    if precision.digits is not None:
        assert hasattr(model, "oracle")
        precise: Callable[[Array], Array] = model.oracle(precision.digits)
        return precise
    if isinstance(model, Attention) and not unwrap(model).parts:
        parts = model.W, model.query_bias, model.v, model.skip, model.offset
        return partial(_attend, [np.asarray(x, precision.dtype) for x in parts], stable)
    return lambda X: floats(model(X.astype(precision.dtype))).astype(precision.dtype)


def _attend(parts: list[Array], stable: bool, X: Array) -> Array:
    """The layer, computed in its weights' type throughout."""
    W, bias, v, skip, offset = parts
    X = X.astype(W.dtype)
    scores = X @ (np.tensordot(X[:, -1], W, (1, 2)) + bias).mT  # (batch, n, heads)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True) if stable else scores)
    means = (weights / weights.sum(axis=1, keepdims=True)).mT @ X
    return np.asarray(np.tensordot(means, v, 2) + X[:, -1] @ skip + offset)
