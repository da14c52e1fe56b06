"""Answers as bytes, with every digit, for checkpoints and for the way back from a worker."""

import math

import numpy as np

from headwise.arrays import Array
from headwise.precision import from_binary, to_binary


def pack(answers: Array) -> bytes:
    """One byte for the kind, then the entries in order. See docs/format.md."""
    if answers.dtype == object:
        mantissas, exponents = to_binary(answers)
        return b"m" + exponents.tobytes() + mantissas.tobytes()
    with np.errstate(over="ignore", under="ignore"):
        short = answers.astype("<f4")
    if (short == answers).all():
        return b"f" + short.tobytes()
    return b"d" + answers.astype("<f8").tobytes()


def unpack(packed: bytes, shape: tuple[int, int]) -> Array:
    if packed[:1] != b"m":
        kind = "<f4" if packed[:1] == b"f" else "<f8"
        return np.frombuffer(packed, kind, offset=1).astype(np.float64).reshape(shape)
    exponents = np.frombuffer(packed, "<i8", math.prod(shape), 1).reshape(shape)
    mantissas = np.frombuffer(packed, np.uint8, offset=1 + exponents.nbytes).reshape(*shape, -1)
    return from_binary(mantissas, exponents)
