"""Norms inside the attention, which show once the norm before it has been undone.

Each rule moves copies of one token along a ray, beside a fixed last token.
"""

from collections.abc import Callable

import numpy as np

from headwise.arrays import Array, lengths, rms, unit
from headwise.probing.subject import Subject
from headwise.reasons import Cause, Reason

ROWS, COPIES = 8, 127
TURN = 0.05  # between nearby rays, in radians
CLEAR = 20  # the factor by which a jump must exceed a bend


def on_keys(subject: Subject) -> Reason | None:
    """A normalised key's score depends on its direction alone, so each ray gives a straight line.

    Plain attention's answers are straight only if its scores are flat or huge, and then the lines
    of nearby rays meet at zero.
    """
    along = _ray(subject, copies=1)
    near, middle, far = (along(quarters, 0) for quarters in (1, 2, 3))
    near_turned, far_turned = along(1, TURN), along(3, TURN)
    # Only the lines are compared, as a rough eps puts the points at the wrong places along them.
    bend = _distance(middle - near, far - near)
    jump = _distance(near_turned - near, far - near, far_turned - near_turned)
    return Cause.NORMED_KEYS() if jump > max(CLEAR * bend, subject.limit) else None


def on_output(subject: Subject) -> Reason | None:
    """Many copies take nearly all the attention, and then the output should grow with them."""
    along = _ray(subject, COPIES)
    across, onward = rms(along(1.5, 0) - along(-1.5, 0)) / 2, rms(along(3, 0) - along(1.5, 0))
    return Cause.NORMED_OUTPUT() if across > max(4 * onward, subject.limit) else None


def _distance(rows: Array, *directions: Array) -> float:
    """The median distance of a row from the span of its own directions."""
    basis = np.linalg.qr(np.stack(directions, axis=2)).Q
    return float(np.median(lengths(rows - (basis @ (rows[:, None] @ basis).mT)[..., 0])))


def _ray(subject: Subject, copies: int) -> Callable[[float, float], Array]:
    """The answers at so many quarters of a normalised token's length, and at some turn."""
    access = subject.access
    X = np.sqrt(access.dim) * unit(subject.rng.standard_normal((ROWS, 3, access.dim)))

    def along(quarters: float, turn: float) -> Array:
        context = np.repeat(quarters / 4 * (X[:, :1] + turn * X[:, 1:2]), copies, axis=1)
        return access.ask(access.domain.project(np.hstack([context, X[:, 2:]])))

    return along
