"""A Transformer's odd part, which is attention (Theorem 5.3), and whether the oracle has one."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, rms
from headwise.errors import OracleError, RecoveryError
from headwise.oracle.gateway import Gateway
from headwise.precision import difference

RAYS = 8
STEPS = (2.0**-20, 2.0**-10, 2.0**-5)  # along a ray: two that show noise, one that shows a curve


def odd_part(ask: Callable[[Array], Array], X: Array) -> Array:
    """T(X) − T(−X)."""
    negated = -X  # before the oracle can write to X
    return difference(ask(X), ask(negated))


def require_homogeneous(gateway: Gateway, rng: np.random.Generator) -> None:
    """With no biases, doubling a single token doubles T. So does doubling x in [x, 0]."""
    x = gateway.domain.shrink(2.2 * rng.standard_normal((RAYS, 1, gateway.dim))) / 2.2
    once = gateway.ask(x)
    if gateway.outputs != 1:
        raise OracleError(
            f"A Transformer has one output, and the oracle gives {gateway.outputs}. If that is "
            "every position's, return the last; if it is a vector, read it along one direction."
        )
    twice = gateway.ask(2 * x)
    bends = [
        np.abs(gateway.ask(x * (1 - step)) + gateway.ask(x * (1 + step)) - 2 * once)
        for step in STEPS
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
    if rms(gateway.ask(2 * pair) - 2 * gateway.ask(pair)) > limit:
        raise RecoveryError(
            "The attention has a query bias or position encodings: a last token of zero does not "
            "attend uniformly. T(X) − T(−X) is then not attention. Build it with `bias=False`."
        )
