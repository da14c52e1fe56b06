"""Each unit's uncertainty, from what a network leaves of fresh answers."""

import numpy as np

from headwise.arrays import EPSILON, Array, lengths
from headwise.checking.uncertainty import SAFETY
from headwise.models.feed_forward import FeedForward, activity

STEP = 1e-3


def unit_uncertainty(network: FeedForward, Z: Array, R: Array) -> Array:
    """The relative change in each unit that would explain the residuals R at the points Z.

    That holds the unit's own error, and as much as the noise could hide.
    """
    weights, outputs = network._weights(), network.outputs
    t = Z @ weights[..., :-1].mT + weights[:, None, :, -1]
    F = _centred(activity(network, t))
    inverse = _inverse(F.T @ F)
    errors = [lengths(inverse @ (F.T @ R)) / lengths(outputs).clip(min=1e-300)]
    along, overlaps = R @ outputs.T, outputs @ outputs.T
    for kind, weight in enumerate(weights):
        step = STEP * (np.arange(len(weights)) == kind)[:, None, None]
        D = (activity(network, t + step) - activity(network, t - step)) / (2 * STEP)
        slopes = _centred(D)
        turned = lengths(_inverse(slopes.T @ slopes * overlaps) @ ((slopes * along).T @ Z))
        # The outputs can make up for most of a change in the unit's size, or in its bias.
        moved = [turned / lengths(weight).clip(min=1e-300)]
        sized = network.activation != "relu" and not kind
        for move in [D * lengths(weight), D * t[kind]][: 1 + sized]:
            move = _centred(move - F @ (inverse @ (F.T @ move)))
            doubt = np.abs(np.sum(move * along, axis=0)) + lengths(move.T) * along.std(axis=0)
            moved.append(doubt / (lengths(move.T) ** 2 * overlaps.diagonal()).clip(min=1e-300))
        errors += moved
    return np.asarray(SAFETY * np.max(errors, axis=0).clip(min=EPSILON))


def _centred(columns: Array) -> Array:
    return np.asarray(columns - columns.mean(axis=0))


def _inverse(gram: Array) -> Array:
    return np.linalg.inv(gram + np.diag(1e-12 * gram.diagonal() + 1e-100))
