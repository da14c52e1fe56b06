"""A few whole queries in a checkpoint, asked again to confirm that the oracle is the same."""

from collections.abc import Callable

import numpy as np

from headwise.arrays import EPSILON, Array, floats, norms, rms
from headwise.errors import CheckpointError
from headwise.oracle.checkpoint import Checkpoint
from headwise.oracle.packing import pack, unpack
from headwise.precision import balls, digits_held, working

FIRST = 8  # rows of a run's first batch
SLACK = 30  # times the noise, which another machine or batch size draws anew
UNMEASURED = 3e-3  # the noise assumed if the probe did not end; nothing has been learnt by then


def pin(store: Checkpoint, name: str, X: Array, answers: Array) -> None:
    witness = {"X": X.tolist(), "outputs": answers.shape[1], "answers": pack(answers).hex()}
    store.note(f"witness {name}", witness)


def confirm(store: Checkpoint, ask: Callable[[Array], Array]) -> None:
    for name, witness in store.facts.items():
        if not name.startswith("witness "):
            continue
        X = np.array(witness["X"])
        then, now = unpack(bytes.fromhex(witness["answers"]), (len(X), witness["outputs"])), ask(X)
        if then.shape != now.shape:
            difference = f"it gave {then.shape[1]} outputs, and this one gives {now.shape[1]}"
        else:
            # One answer may fall on the other side of a rounding step, or of a label's boundary.
            gap = np.sort(norms(_less(now, then)))[max(len(X) - 2, 0)]
            noise = store.facts.get("noise", UNMEASURED)
            if gap <= SLACK * (noise if then.dtype == object else max(noise, EPSILON)) * rms(
                floats(then)
            ):
                continue
            difference = f"this one's answers differ by {gap:.1e}, far past the noise"
        raise CheckpointError(
            f"{store.path} holds another oracle's answers: {difference}. Name another file."
        )


def _less(a: Array, b: Array) -> Array:
    if a.dtype != object and b.dtype != object:
        return np.asarray(a - b)
    a, b = balls(a), balls(b)
    with working(max(digits_held(a), digits_held(b))):
        return floats(balls(a - b))
