"""Whether the oracle is a Transformer with no biases, whose odd part is then attention."""

import numpy as np

from headwise.arrays import rms
from headwise.errors import OracleError, RecoveryError
from headwise.oracle.access import Access

RAYS = 8
STEPS = (2.0**-20, 2.0**-10, 2.0**-5)  # along a ray: two that show noise, one that shows a curve


def require_homogeneous(access: Access, rng: np.random.Generator) -> None:
    """With no biases, doubling a single token doubles T. So does doubling x in [x, 0]."""
    x = access.domain.shrink(2.2 * rng.standard_normal((RAYS, 1, access.dim))) / 2.2
    once = access.ask(x)
    if once.shape[1] != 1:
        raise OracleError(
            f"A Transformer has one output, and the oracle gives {once.shape[1]}. If that is "
            "every position's, return the last; if it is a vector, read it along one direction."
        )
    twice = access.ask(2 * x)
    bends = [
        np.abs(access.ask(x * (1 - step)) + access.ask(x * (1 + step)) - 2 * once) for step in STEPS
    ]
    # Most short steps cross no kink, so their bend is noise unless the activation is smooth.
    finest, fine, coarse = (float(np.median(bend)) for bend in bends)
    limit = max(30 * max(finest, fine), 1e-5 * rms(twice))
    if rms(twice - 2 * once) > limit:
        curved = coarse > 30 * max(finest, fine) + 1e-6 * rms(once)
        cause = "a smooth activation such as GELU, or a LayerNorm" if curved else "biases"
        raise RecoveryError(
            f"This is not a bias-free ReLU network: doubling a token does not double its answer. "
            f"It looks like a network with {cause}. Any bias, clipping, position encoding or "
            "activation such as GELU is outside the model."
        )
    pair = np.concatenate([x, 0 * x], axis=1)
    if rms(access.ask(2 * pair) - 2 * access.ask(pair)) > limit:
        raise RecoveryError(
            "The attention has a query bias or position encodings: a last token of zero does not "
            "attend uniformly. T(X) − T(−X) is then not attention. Build it with `bias=False`."
        )
