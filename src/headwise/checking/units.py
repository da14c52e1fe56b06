"""Each unit's uncertainty, from what a network leaves of fresh answers."""

import numpy as np

from headwise.arrays import EPSILON, Array, lengths, unit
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
    along, overlaps, errors, moves = R @ outputs.T, outputs @ outputs.T, [], []
    for kind, weight in enumerate(weights):
        step = STEP * (np.arange(len(weights)) == kind)[:, None, None]
        D = (activity(network, t + step) - activity(network, t - step)) / (2 * STEP)
        slopes = _centred(D)
        turned = lengths(_inverse(slopes.T @ slopes * overlaps) @ ((slopes * along).T @ Z))
        errors.append(turned / lengths(weight).clip(min=1e-300))
        sized = network.activation != "relu" and not kind
        moves += [D * lengths(weight), D * t[kind]][: 1 + sized]

    # The outputs can make up for most of a change in the units' biases and sizes.
    count, made_up = len(moves), inverse @ (F.T @ (M := _centred(np.hstack(moves))))
    M -= F @ made_up
    spread = _inverse(M.T @ M * np.tile(overlaps, (count, count)))
    changes = spread @ np.sum(M * np.tile(along, count), axis=0)
    changes = np.abs(changes) + R.std() * np.sqrt(np.abs(spread.diagonal()))
    traded = np.sqrt((made_up * changes) ** 2 @ np.tile(overlaps.diagonal(), count))
    errors += [*changes.reshape(count, -1)]
    errors.append((lengths(inverse @ (F.T @ R)) + traded) / lengths(outputs).clip(min=1e-300))
    # Two units that are nearly alike can also trade their inputs against their outputs.
    alike = np.abs((columns := unit(F.T)) @ columns.T - np.eye(len(outputs))).max(axis=1)
    apart = np.sqrt((1 - alike).clip(min=1e-12))
    return np.asarray(SAFETY * np.max(errors, axis=0).clip(min=EPSILON) / apart)


def _centred(columns: Array) -> Array:
    return np.asarray(columns - columns.mean(axis=0))


def _inverse(gram: Array) -> Array:
    return np.linalg.inv(gram + np.diag(1e-12 * gram.diagonal() + 1e-100))
