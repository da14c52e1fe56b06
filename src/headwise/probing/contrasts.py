"""Measurements that tell variants of attention apart. They are taken only before a refusal.

Each compares answers that plain attention would relate. The access refuses tokens that are
outside its domain, so a measurement that needs them raises `OutsideDomain`.
"""

import numpy as np

from headwise.arrays import Array, lengths, rms
from headwise.oracle.access import Access


def change(access: Access, X: Array, other: Array) -> float:
    return rms(access.ask(other) - access.ask(X))


def copying(access: Access, X: Array) -> float:
    """How far the answer to the last token alone moves when that token is sent three times."""
    return change(access, X[:, -1:], X[:, [-1, -1, -1]])


def shuffled(X: Array) -> Array:
    """Rotate the tokens before the last, by another step in each row.

    Reversing them would miss a symmetric mask, such as a global token beside a short window.
    """
    other = X.copy()
    for row, x in enumerate(X[:, :-1]):
        other[row, :-1] = np.roll(x, 1 + row % (len(x) - 1), axis=0)
    return other


def shuffling(access: Access, X: Array) -> float:
    """How far answers move when the tokens before the last change places."""
    return change(access, X, shuffled(X))


def by_position(access: Access, X: Array, tokens: Array) -> Array:
    """The answers with a token in each row of X, less those with its negative.

    There is a row for each position before the last. It is not finite if the oracle overflows.
    """
    at = np.eye(X.shape[1], dtype=bool)[:-1, None, :, None]
    plus, minus = (
        access.ask_unchecked(np.concatenate(np.where(at, x, X))) for x in (tokens, -tokens)
    )
    with np.errstate(invalid="ignore"):
        return np.asarray(plus - minus).reshape(len(at), -1)


def repeating(access: Access, X: Array) -> float:
    """How far answers to the last three tokens move when they are repeated to the length of X."""
    return change(access, X[:, -3:], np.tile(X[:, -3:], (1, X.shape[1] // 3, 1)))


def negating(access: Access, X: Array, positions: int | slice) -> float:
    """How far answers move when the tokens at these positions change sign."""
    other = X.copy()
    other[:, positions] *= -1
    return change(access, X, other)


def swapping_last(access: Access, X: Array) -> float:
    """How far answers to three tokens move when the last two change places."""
    return change(access, X[:, :3], X[:, [0, 2, 1]])


def ends(access: Access, tokens: Array, length: int) -> tuple[Array, Array]:
    """The odd part of a token's effect among zero tokens, when it is first and when it is last."""
    X = np.pad(tokens, ((0, 0), (0, length - 1), (0, 0)))
    first, last = (access.ask(Y) - access.ask(-Y) for Y in (X, X[:, ::-1]))
    return first, last


def neighbours(access: Access, X: Array) -> tuple[float, float]:
    """How far two answers move when a third row is a copy of either, and when it is larger."""
    a, b = X[0] / 4, X[1] / 4
    first, *others = (access.ask(np.stack([a, b, third]))[:2] for third in (a, b, X[2]))
    return rms(others[0] - first), rms(others[1] - first)


def along_rays(access: Access, tokens: Array, sizes: Array) -> Array:
    """The answers to multiples of single tokens, less the offset. There is a row for each size."""
    answers = access.ask(np.concatenate([0 * tokens[:1], *(size * tokens for size in sizes)]))
    return np.asarray(answers[1:] - answers[0]).reshape(len(sizes), -1)


def softness(access: Access, pairs: Array) -> Array:
    """The move in each answer when the first of two tokens is sent twice.

    It is zero for a head that attends to one token alone.
    """
    return np.asarray(access.ask(pairs[:, [0, 0, 1]]) - access.ask(pairs))


def bends(access: Access, X: Array, step: Array) -> Array:
    """The size of each answer's second difference."""
    return lengths(access.ask(X + step) + access.ask(X - step) - 2 * access.ask(X))
