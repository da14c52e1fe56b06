"""The rules for an oracle to which the order of the tokens matters: masks, biases and rotations."""

import numpy as np

from headwise.arrays import Array, lengths, rms
from headwise.probing import contrasts
from headwise.probing.findings import LARGE
from headwise.probing.subject import APART, SMALL, Subject
from headwise.reasons import Cause, Reason

FEW = 3  # tokens tried at each position. In a scalar answer, one may miss a head's values.


def looks_rotary(subject: Subject, length: int) -> bool:
    """Whether positions act only through the tokens' scores, in sequences of up to this length.

    Order must matter, except among copies of one token. And where the scores play no part, a token
    must have the same effect, not zero, at every distance. That rules out masks and added biases.
    Like any measurement, it raises if the budget or the oracle stops it.
    """
    access, X = subject.access, subject.draw(length)
    order = contrasts.shuffling(access, X)
    return order > subject.limit >= contrasts.copying(access, X) and _rotates(subject, X, order)


def additive(subject: Subject, X: Array, copies: float) -> Reason | None:
    moved = contrasts.copying(subject.access, 0 * X[:1])
    return Cause.ADDED_POSITIONS() if moved > max(subject.limit, copies / APART**2) else None


def relative(subject: Subject, X: Array, order: float) -> Reason | None:
    """Why shuffling X moves the answers by `order`, though copies of one token do not."""
    if contrasts.swapping_last(subject.access, X[:3]) <= min(APART * subject.noise, order / APART):
        return Cause.OTHER_POSITION()
    if _rotates(subject, X, order):
        return Cause.RELATIVE_POSITIONS()
    return _mask(subject, X, order) or _bias(subject, X, order)


def _rotates(subject: Subject, X: Array, order: float) -> bool:
    # Small tokens score nothing, so all have one weight. An added bias would show as it does in X.
    small = contrasts.by_position(subject.access, 0 * X[:FEW], SMALL * X[:FEW, :1])
    if _all_alike(small, min(order / subject.size, 1) / APART**2):
        return True
    # Biases on the queries and keys are rotated too, and then score even on small tokens.
    return _on_huge_tokens(subject, X, order) is True


def _bias(subject: Subject, X: Array, order: float) -> Reason | None:
    """Detect an added position bias: it outweighs small scores, and large ones outweigh it."""
    if _on_huge_tokens(subject, X, order) is not False:
        return None
    if contrasts.shuffling(subject.access, SMALL * X) <= SMALL * order / APART:
        return None
    return Cause.POSITION_BIAS()


def _mask(subject: Subject, X: Array, order: float) -> Reason | None:
    """Detect a mask: unlike a steep position bias, it hides even a large token."""
    access = subject.access
    if not access.domain.contains(X[:1] / SMALL):
        return None
    large = access.domain.shrink(subject.far * X[-FEW:, :1])
    effects = lengths(contrasts.by_position(access, X[:FEW], large))
    hidden = np.flatnonzero(effects <= min(APART * subject.noise, order / APART))
    return Cause.MASK(place=hidden[0] + 1, length=X.shape[1]) if len(hidden) else None


def _on_huge_tokens(subject: Subject, X: Array, order: float) -> bool | None:
    """Whether order matters on tokens that outweigh every bias.

    It is None if they cannot be sent, or if a head is masked, which makes order matter too.
    """
    access, factor = subject.access, LARGE * subject.far
    if not access.domain.contains(huge := factor * X):
        return None
    # Each head attends wholly to either a huge token or its negative, wherever it can see them.
    if not _all_alike(contrasts.by_position(access, X[:FEW], huge[-FEW:, :1]), 1 / APART**2):
        return None
    moved = rms(access.ask_unchecked(contrasts.shuffled(huge)) - access.ask_unchecked(huge))
    return moved > factor * order / APART**2 if np.isfinite(moved) else None


def _all_alike(effects: Array, share: float) -> bool:
    """Whether the effects are finite and not zero, and differ by less than this share."""
    return bool(
        np.isfinite(effects).all() and lengths(effects - effects[0]).max() < share * rms(effects)
    )
