"""Answers as bytes, with every digit, for checkpoints and for the way back from a worker."""

import math

import numpy as np
from flint import arb

from headwise.arrays import Array
from headwise.precision import objects

NOT_FINITE = 2**62  # in the place of an exponent


def pack(answers: Array) -> bytes:
    """One byte for the kind, then the entries in order. See docs/format.md."""
    if answers.dtype != object:
        with np.errstate(over="ignore", under="ignore"):
            short = answers.astype("<f4")
        return (
            b"f" + short.tobytes()
            if (short == answers).all()
            else b"d" + answers.astype("<f8").tobytes()
        )
    pairs = [x.mid().man_exp() if x.is_finite() else (0, NOT_FINITE) for x in answers.flat]
    mantissas = [int(mantissa) for mantissa, _ in pairs]
    width = max(map(int.bit_length, mantissas)) // 8 + 1
    exponents = np.array([int(exponent) for _, exponent in pairs], "<i8").tobytes()
    return b"m" + exponents + b"".join(m.to_bytes(width, "little", signed=True) for m in mantissas)


def unpack(packed: bytes, shape: tuple[int, int]) -> Array:
    if packed[:1] != b"m":
        kind = "<f4" if packed[:1] == b"f" else "<f8"
        return np.frombuffer(packed, kind, offset=1).astype(np.float64).reshape(shape)
    count = math.prod(shape)
    exponents, start = np.frombuffer(packed, "<i8", count, 1).tolist(), 1 + 8 * count
    width = (len(packed) - start) // count
    numbers = [
        arb("nan")
        if exponent == NOT_FINITE
        else arb((int.from_bytes(packed[at : at + width], "little", signed=True), exponent))
        for at, exponent in zip(range(start, len(packed), width), exponents, strict=True)
    ]
    return objects(numbers).reshape(shape)
