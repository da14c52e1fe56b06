"""Turning whatever an oracle returns into a (batch, k) array, or saying what is wrong with it."""

from contextlib import suppress

import numpy as np

from headwise.arrays import Array, floats, from_tensors
from headwise.errors import OracleError
from headwise.precision import balls


def read_answers(returned: object, shape: tuple[int, ...], outputs: int | None) -> Array:
    """`shape` is the query's; `outputs` is the width of earlier answers, if there were any.

    The result is float64, or holds balls if the oracle's numbers may be longer than that.
    """
    answers = numbers(returned)
    batch, length, _ = shape
    if batch == 1 and answers.ndim < 2 and answers.size == outputs:  # after a `squeeze()`
        return answers.reshape(1, -1)
    if answers.ndim in (1, 2) and len(answers) == batch and answers.size:
        table = answers.reshape(batch, -1)
        if outputs in (None, table.shape[1]):
            return table

    if answers.shape[:2] == (batch, length):
        cause = "That looks like every position's output: return the last one, `output[:, -1]`."
        if outputs and outputs > 1:
            raise OracleError(
                f"The oracle returned {outputs} numbers a sequence before, and now shape "
                f"{answers.shape} for an input of shape {shape}; expected ({batch},), or "
                f"({batch}, k) with one k for every length. {cause}"
            )
    elif answers.shape[:1] == (batch,):
        cause = "Each answer must be one number, or one vector of a fixed length."
    else:
        cause = (
            "It must give one answer for each sequence in the batch. If it takes a single "
            "sequence, wrap it: `lambda X: [f(x) for x in X]`."
        )
    expected = {None: f"({batch},) or ({batch}, k)", 1: f"({batch},)"}.get(
        outputs, f"({batch}, {outputs}), as in its earlier answers"
    )
    raise OracleError(
        f"For an input of shape {shape} the oracle returned shape {answers.shape}; "
        f"expected {expected}. {cause}"
    )


def read_labels(returned: object, shape: tuple[int, ...]) -> Array:
    """Like `read_answers`, for one boolean, or 0 or 1, a sequence."""
    with suppress(TypeError, ValueError):
        if (array := np.asarray(from_tensors(returned))).dtype == bool:
            returned = array.astype(np.float64)
    labels = floats(read_answers(returned, shape, 1))
    if len(other := labels[(labels != 0) & (labels != 1)]):
        raise OracleError(
            f"A label oracle returns booleans, or 0 and 1, and this one returned {other[0]:g}. "
            "Return `output > 0`. With the outputs themselves, use headwise.recover."
        )
    return labels


def numbers(returned: object) -> Array:
    try:
        array = np.asarray(from_tensors(returned))
        if array.dtype == object or (array.dtype.kind == "f" and array.itemsize > 8):
            return balls(array)
        if array.dtype.kind not in "bcSU":
            return array.astype(np.float64)
        cause = f"its entries are of type {array.dtype}"
        if array.dtype == bool:
            cause += "; for labels, use headwise.recover_from_labels"
    except (TypeError, ValueError, RuntimeError) as error:
        cause = str(error)
    hint = " If it is (output, weights), return the output." if isinstance(returned, tuple) else ""
    raise OracleError(
        f"The oracle returned a {type(returned).__name__} that is not an array of real numbers: "
        f"{cause}.{hint}"
    )
