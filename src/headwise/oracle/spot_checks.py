"""Spot checks: a few queries in a checkpoint, asked again to confirm that it is this oracle's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from headwise.arrays import Array, floats, rms, safe_lengths
from headwise.errors import CheckpointError
from headwise.oracle.calls import not_finite
from headwise.oracle.checkpoint import SPOT_CHECK, Checkpoint
from headwise.oracle.packing import pack, unpack
from headwise.precision import difference

ROWS, LABEL_ROWS = 8, 16
OUTLIERS = 2  # answers that may fall on the other side of a rounding step, or of a sharp head
FLOOR_SLACK, RELATIVE_SLACK = 4, 30  # another machine or batch size draws the noise anew
UNMEASURED = 0.1  # answers that differ by more than this are no noise that the probe would accept


def keep(store: Checkpoint, name: str, X: Array, answers: Array) -> None:
    if not not_finite(answers).any():
        kept = {"X": X.tolist(), "outputs": answers.shape[1], "answers": pack(answers).hex()}
        store.note(SPOT_CHECK + name, kept)


def confirm(store: Checkpoint, ask: Callable[[Array], Array]) -> bool:
    """Raise if the answers are another oracle's. Say whether they are the same to the last bit."""
    noise, exact = store.facts.get("noise"), []
    for kept in [x for name, x in store.facts.items() if name.startswith(SPOT_CHECK)]:
        gaps, size = _gaps(store, kept, ask)
        exact.append(not gaps.any())
        if noise is None:
            gap, limit = rms(gaps[:, None]), UNMEASURED * size
        else:
            gap = gaps[max(len(gaps) - 1 - OUTLIERS, 0)]
            limit = FLOOR_SLACK * noise["floor"] + RELATIVE_SLACK * noise["relative"] * size
        if not gap <= limit:
            raise _other_oracle(store, f"this one's answers differ by {gap:.1e}, past the noise")
    if noise is None and not (exact and all(exact)):
        store.forget()  # it stopped in the probe, before it could tell noise from a change
    return all(exact)


def _gaps(
    store: Checkpoint, kept: dict[str, Any], ask: Callable[[Array], Array]
) -> tuple[Array, float]:
    """How far each answer has moved, least first; and their size."""
    X = np.array(kept["X"])
    then, now = unpack(bytes.fromhex(kept["answers"]), (len(X), kept["outputs"])), ask(X)
    if then.shape != now.shape:
        raise _other_oracle(store, f"it gave {then.shape[1]} outputs, and this one {now.shape[1]}")
    return np.sort(safe_lengths(floats(difference(now, then)))), rms(floats(then))


def _other_oracle(store: Checkpoint, how: str) -> CheckpointError:
    return CheckpointError(
        f"{store.path} holds another oracle's answers: {how}. Name another file."
    )
