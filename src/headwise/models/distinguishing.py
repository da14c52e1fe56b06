"""An input on which two models differ."""

import numpy as np

from headwise.arrays import Array, floats, norms
from headwise.models.attention import Attention, unwrap
from headwise.models.comparison import equivalent
from headwise.models.precise import PreciseOracle
from headwise.models.response import soft_inputs
from headwise.precision import FLOAT_DIGITS, working

SPREADS = (1.0, 4.0, 30.0)  # sharper scores part heads that are nearly alike
TRIALS = 8  # for each head and spread


def distinguish(a: Attention, b: Attention, tol: float = 1e-9) -> Array | None:
    """A sequence (3, dim) on which the models' outputs differ; None if they are `equivalent`.

    By Proposition 3.1 three tokens are enough, and almost any three do. Of those tried, this
    one shows the largest difference for its size.
    """
    if equivalent(a, b, tol):
        return None
    x, y, rng = unwrap(a), unwrap(b), np.random.default_rng(0)
    heads = x.rounded.heads + y.rounded.heads
    X = np.concatenate(
        [rng.standard_normal((TRIALS, 3, x.dim))]
        + [soft_inputs(head, TRIALS, 3, spread, rng) for head in heads for spread in SPREADS]
    )
    if x.digits or y.digits:
        digits = max(x.digits or 0, y.digits or 0, 2 * FLOAT_DIGITS)
        first, second = (PreciseOracle(layer, digits, False).balls(X) for layer in (x, y))
        with working(digits):
            gaps = floats(first - second)
    else:
        gaps = x(X) - y(X)
    return np.array(X[np.argmax(norms(gaps) / np.linalg.norm(X, axis=(1, 2)))])
