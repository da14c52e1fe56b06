"""An input on which two models differ."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from headwise.arrays import Array, floats, safe_lengths
from headwise.models.attention import Attention, unwrap
from headwise.models.comparable import comparable
from headwise.models.comparison import equivalent
from headwise.models.layer import Layer
from headwise.models.precise import PreciseOracle
from headwise.models.response import soft_inputs
from headwise.models.rotary import LONGEST
from headwise.precision import FLOAT_DIGITS, working

SPREADS = (1.0, 4.0, 30.0)  # sharper scores part heads that are nearly alike
TRIALS = 8  # for each head and spread


def distinguish(a: Attention, b: Attention, tol: float = 1e-9) -> Array | None:
    """A sequence (n, dim) on which the models' outputs differ; None if they are `equivalent`.

    By Proposition 3.1 three tokens are enough, and almost any three do. Rotary positions may take
    up to 256. Of those tried, this one shows the largest difference for its size.
    """
    if equivalent(a, b, tol):
        return None
    unwrap(a), unwrap(b)  # which refuses a Transformer
    (x, y), rng = comparable(a, b), np.random.default_rng(0)
    lengths = (3, 17, LONGEST + 1) if x.rotary or y.rotary else (3,)
    best = [_largest_difference(x, y, X) for length in lengths for X in _trials(x, y, length, rng)]
    return np.array(max(best, key=lambda pair: pair[0])[1])


def _trials(x: Layer, y: Layer, length: int, rng: np.random.Generator) -> Iterator[Array]:
    # A norm before passes tokens smaller than √eps in proportion, and only they show its eps.
    before = (norm for norm in (x.norm, y.norm) if norm and norm.where == "before")
    for scale in sorted({1.0, *(norm.eps**0.5 for norm in before if norm.eps)}):
        yield scale * rng.standard_normal((TRIALS, length, x.dim))
        for head, spread in product(x.rounded.heads + y.rounded.heads, SPREADS):
            yield scale * soft_inputs(head, TRIALS, length, spread, rng)


def _largest_difference(x: Layer, y: Layer, X: Array) -> tuple[float, Array]:
    """The largest difference for a sequence's size, and that sequence."""
    if (x.digits or y.digits) and not (x.parts or y.parts):
        digits = max(x.digits or 0, y.digits or 0, 2 * FLOAT_DIGITS)
        first, second = (PreciseOracle(layer, digits, False).balls(X) for layer in (x, y))
        with working(digits):
            gaps = floats(first - second)
    else:
        gaps = x.rounded(X) - y.rounded(X)
    sizes = np.linalg.norm(X, axis=(1, 2)) / np.sqrt(X.shape[1])
    # Through a norm, outputs do not shrink with the tokens.
    shown = safe_lengths(gaps) / (np.maximum(sizes, 1) if x.norm or y.norm else sizes)
    return float(shown.max()), X[shown.argmax()]
