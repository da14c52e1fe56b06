"""Each head's uncertainty from short tokens, for a layer with wide outputs.

Short tokens cannot saturate the other heads. But wide outputs tell the heads' errors apart, and
a step along one key, at right angles to the others, turns one head alone.
"""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, lengths, norm, unit
from headwise.checking.sampling import Sample
from headwise.models.layer import Head, Layer
from headwise.models.response import query_scale
from headwise.oracle.domain import Domain

AIMS = 6  # last tokens for each head
TURN = 4.0  # the score that turns a head on, where the domain allows so much
TURNS = np.array([-1.0, 0, 1])
SPREAD = 2.0  # of the scores on the steps that show a W's error
SHARE = 0.55  # of the domain's radius for each of q, a step and a turn, which are at right angles


def is_wide(layer: Layer) -> bool:
    return 0 < len(layer.heads) <= min(layer.dim - 2, layer.outputs / 2)


def errors_on_short_tokens(
    layer: Layer, domain: Domain, ask: Callable[[Array], Sample], rng: np.random.Generator
) -> Array:
    """The larger of each head's relative errors in its scores and in its values."""
    heads = layer.heads
    values, traded = np.transpose(
        [_value_error(layer, h, domain, ask, rng) for h in range(len(heads))]
    )
    scores = np.array([_score_error(layer, h, domain, ask, rng) for h in range(len(heads))])
    # While heads are faint, an error in one's values can hide one in another's scores.
    products = np.array([head.v.norm * head.strength for head in heads])
    hidden = np.max(traded * products) / np.where(products > 0, products, np.inf)
    return np.asarray(np.max([values, scores, hidden], axis=0))


def _last_tokens(head: Head, count: int, domain: Domain, rng: np.random.Generator) -> Array:
    length = min(query_scale(head) / 2 * np.sqrt(domain.dim), SHARE * domain.radius)
    return length * unit(rng.standard_normal((count, domain.dim)))


def _sequences(q: Array, u: Array, domain: Domain) -> Array:
    """[q + u, q, q] for steps (..., count, d). All that share a q are shortened alike to fit."""
    u = u * domain.room(q, u).reshape(-1, len(q)).min(axis=0)[:, None]
    return np.stack(np.broadcast_arrays(q + u, q, q), axis=-2)


def _score_error(
    layer: Layer, h: int, domain: Domain, ask: Callable[[Array], Sample], rng: np.random.Generator
) -> float:
    """Regress the residuals on every head's derivative by its score, and keep this head's part."""
    head, d = layer.heads[h], layer.dim
    q = domain.project(_last_tokens(head, 2 * AIMS, domain, rng) / SHARE) * SHARE
    size = SPREAD / lengths(head.keys(q)).clip(min=SPREAD / (0.8 * domain.radius / np.sqrt(d)))
    X = _sequences(q, size[:, None] * rng.standard_normal(q.shape), domain)
    values = np.stack([other.v.after(X[:, 0] - q) for other in layer.heads], axis=2)
    sizes = lengths(values.mT)[:, None].clip(min=1e-300)
    residual = ask(X).residual[..., None]
    parts = np.linalg.pinv(values / sizes, rcond=1e-12) @ residual
    own = head.weights(X)[:, 0]
    # An error in the bias moves the key by all of its size, and one in W by q's share.
    reach = lengths(X[:, 0] - q) / np.sqrt(d) * np.minimum(lengths(q) / np.sqrt(d), 1)
    slope = own * (1 - own) * reach * sizes[:, 0, h]
    scoring = norm(parts[:, h]) / (norm(slope) * (head.strength or 1) or 1e-300)
    # What is left bounds an error in v along the keys, which no turn shows. Most of it is noise.
    rest = norm(residual - values / sizes @ parts) / (norm(own * sizes[:, 0, h]) or 1e-300)
    return max(scoring, rest / 4)


def _value_error(
    layer: Layer, h: int, domain: Domain, ask: Callable[[Array], Sample], rng: np.random.Generator
) -> tuple[float, float]:
    """The error in v, from the residual as the head turns; and the part that scores could hide."""
    head, d = layer.heads[h], layer.dim
    q = domain.project(_last_tokens(head, AIMS, domain, rng) / SHARE) * SHARE
    keys = np.stack([other.keys(q) for other in layer.heads], axis=1)
    dual, longest = np.linalg.pinv(unit(keys), rcond=1e-9).mT, SHARE * domain.radius
    u = rng.standard_normal((AIMS, 1, d))
    u = longest * unit(u - u @ unit(keys).mT @ dual)[:, 0]
    turn = (
        unit(dual[:, h])
        * np.minimum(longest, TURN * lengths(dual[:, h]) / lengths(keys[:, h]).clip(min=1e-100))[
            :, None
        ]
    )
    X = _sequences(q, u + TURNS[:, None, None] * turn, domain)
    residual = ask(X.reshape(-1, 3, d)).residual.reshape(3, AIMS, -1)
    weights = head.weights(X.reshape(-1, 3, d))[:, 0].reshape(3, AIMS)
    size = lengths(X[1, :, 0] - q) / np.sqrt(d) * head.v.norm
    if not head.strength:  # it never turns, so the whole residual may be its own
        return norm(residual[1]) / norm(weights[1] * size), 0.0
    step, bend = (
        norm(np.diff(residual, n, axis=0).sum(0))
        / (norm(np.diff(weights, n, axis=0).sum(0) * size) or 1e-300)
        for n in (1, 2)
    )
    # Errors in the other heads' scores are linear in a small turn, so only its bend escapes them.
    faint = np.median(weights[2] - weights[0]) < 0.8
    return (max(step, bend), bend) if faint else (step, 0.0)
