"""Each head's uncertainty from short tokens, for a layer with wide outputs.

Short tokens cannot saturate the other heads. But wide outputs tell the heads' errors apart, and
a step along one key, at right angles to the others, turns one head alone.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import logit

from headwise.arrays import Array, lengths, norm, unit
from headwise.checking.sampling import Sample
from headwise.models.layer import Layer
from headwise.models.response import query_scale
from headwise.oracle.domain import Domain

DISTANCE = 2  # of the token that moves. With one copy of q, a head would look like its negative.
AIMS = 6  # last tokens for each head
TURN = 4.0  # the score that turns a head on, where the domain allows so much
TURNS = np.array([-1.0, 0, 1])
SLIGHT, REPEATS = 0.2, 16  # a turn that moves a weight less is asked up to so many times
CHECK_SPREAD = 2.0  # of the scores on the steps that show a W's error
SHARE = 0.55  # of the domain's radius for each of q, a step and a turn, which are at right angles


def is_wide(layer: Layer) -> bool:
    return 0 < len(layer.heads) <= min(layer.dim - 2, layer.outputs / 2)


def errors_on_short_tokens(
    layer: Layer, domain: Domain, ask: Callable[[Array], Sample], rng: np.random.Generator
) -> Array:
    """The larger of each head's relative errors in its scores and in its values."""
    heads = layer.heads
    aims = (_Aim(layer, h, AIMS, DISTANCE, domain, rng) for h in range(len(heads)))
    values, traded = np.transpose([_value_error(aim, ask, rng) for aim in aims])
    scores = score_errors(layer, domain, ask, rng)
    # While heads are faint, an error in one's values can hide one in another's scores.
    products = np.array([head.v.norm * head.strength for head in heads])
    hidden = np.max(traded * products) / np.where(products > 0, products, np.inf)
    # A uniform head never turns, so it may hold the opposite of the others' errors in their values.
    sizes = np.array([head.v.norm for head in heads])
    held = np.max(values * sizes) / np.where(products > 0, np.inf, sizes.clip(min=1e-300))
    return np.asarray(np.max([values, scores, hidden, held], axis=0))


def score_errors(
    layer: Layer,
    domain: Domain,
    ask: Callable[[Array], Sample],
    rng: np.random.Generator,
    distance: int = DISTANCE,
    effort: int = 1,
) -> Array:
    """Each head's relative error in the scores of a token so many places before the last."""
    aims = (
        _Aim(layer, h, 2 * AIMS * effort, distance, domain, rng) for h in range(len(layer.heads))
    )
    return np.array([_score_error(aim, ask, rng) for aim in aims])


class _Aim:
    """Last tokens q, and for each a centre near it at which one head is about to turn."""

    def __init__(
        self,
        layer: Layer,
        h: int,
        count: int,
        distance: int,
        domain: Domain,
        rng: np.random.Generator,
    ) -> None:
        self.heads, self.h, self.domain, self._distance = layer.heads, h, domain, distance
        head, longest = layer.heads[h], SHARE * domain.radius
        length = min(query_scale(head) / 2 * np.sqrt(domain.dim), longest)
        q = length * unit(rng.standard_normal((count, domain.dim)))
        self.q = domain.as_last(domain.project(q / SHARE) * SHARE)
        self.keys = np.stack([x.at_distance(distance).keys(self.q) for x in layer.heads], axis=1)
        self.centre = self.q * np.minimum(1, longest / lengths(self.q))[:, None]
        weight, key = head.weights(self.sequences(0 * q))[:, 0], self.keys[:, h]
        lacking = (-np.log(DISTANCE) - logit(weight)) / lengths(key).clip(min=1e-100)
        step = unit(key) * lacking.clip(-longest / 2, longest / 2)[:, None]
        self.centre = self.centre + step * domain.room(self.centre, step)[:, None]

    def sequences(self, u: Array) -> Array:
        """[centre + u, q, ..., q] for steps (..., count, d). Those of one q are shortened alike."""
        u = u * self.domain.room(self.centre, u).reshape(-1, len(self.q)).min(axis=0)[:, None]
        return np.stack(np.broadcast_arrays(self.centre + u, *[self.q] * self._distance), axis=-2)


def _score_error(aim: _Aim, ask: Callable[[Array], Sample], rng: np.random.Generator) -> float:
    """Regress the residuals on every head's derivative by its score, and keep this head's part."""
    h, head, q, d = aim.h, aim.heads[aim.h], aim.q, aim.domain.dim
    size = CHECK_SPREAD / lengths(aim.keys[:, h]).clip(
        min=CHECK_SPREAD / (0.8 * aim.domain.radius / np.sqrt(d))
    )
    X = aim.sequences(size[:, None] * rng.standard_normal(q.shape))
    values = np.stack([other.v.after(X[:, 0] - q) for other in aim.heads], axis=2)
    sizes = lengths(values.mT)[:, None].clip(min=1e-300)
    residual = ask(X).residual[..., None]
    parts = np.linalg.pinv(values / sizes, rcond=1e-12) @ residual
    own, step = head.weights(X)[:, 0], lengths(X[:, 0] - q) / np.sqrt(d)
    # An error in a bias moves the score by all of its size, and one in W by the token's share.
    reach = step.clip(max=1 if len(head.angles) else None) * np.minimum(lengths(q) / np.sqrt(d), 1)
    slope = own * (1 - own) * reach * sizes[:, 0, h]
    scoring = norm(parts[:, h]) / (norm(slope) * (head.strength or 1) or 1e-300)
    if X.shape[1] != DISTANCE + 1:
        return scoring
    # What is left bounds an error in v along the keys, which no turn shows. Most of it is noise.
    rest = norm(residual - values / sizes @ parts) / (norm(own * sizes[:, 0, h]) or 1e-300)
    return max(scoring, rest / 4)


def _value_error(
    aim: _Aim, ask: Callable[[Array], Sample], rng: np.random.Generator
) -> tuple[float, float]:
    """The error in v, from the residual as the head turns; and the part that scores could hide."""
    h, head, q, keys, d = aim.h, aim.heads[aim.h], aim.q, aim.keys, aim.domain.dim
    dual, longest = np.linalg.pinv(unit(keys), rcond=1e-9).mT, SHARE * aim.domain.radius
    u = rng.standard_normal((AIMS, 1, d))
    u = longest * unit(u - u @ unit(keys).mT @ dual)[:, 0]
    length = TURN * lengths(dual[:, h]) / lengths(keys[:, h]).clip(min=1e-100)
    turn = unit(dual[:, h]) * np.minimum(longest, length)[:, None]
    X = aim.sequences(u + TURNS[:, None, None] * turn)
    weights = head.weights(X.reshape(-1, 3, d))[:, 0].reshape(3, AIMS)
    turned = np.median(weights[2] - weights[0])
    # A slight turn bends by little more than the rounding, which nearly equal tokens average out.
    repeats = np.repeat(X[None], int(SLIGHT / max(turned, SLIGHT / REPEATS)) or 1, axis=0)
    repeats[..., 0, :] *= 1 - 1e-4 * np.arange(len(repeats))[:, None, None, None]
    residual = ask(repeats.reshape(-1, 3, d)).residual.reshape(len(repeats), 3, AIMS, -1).mean(0)
    size = lengths(X[1, :, 0] - q) / np.sqrt(d) * head.v.norm
    if not head.strength:  # it never turns, so the whole residual may be its own
        return norm(residual[1]) / norm(weights[1] * size), 0.0
    step, bend = (
        norm(np.diff(residual, n, axis=0).sum(0))
        / (norm(np.diff(weights, n, axis=0).sum(0) * size) or 1e-300)
        for n in (1, 2)
    )
    # Errors in the other heads' scores are linear in a small turn, so only its bend escapes them.
    return (max(step, bend), bend) if turned < 0.8 else (step, 0.0)
