"""Long numbers, which have more digits than float64.

They are mpmath's at the interface, and flint's balls (a midpoint and a radius) for the work.
flint's precision is one global. It is raised only inside `working`, by one thread at a time, and
never across a call to the oracle, which may use flint itself. mpmath's is never changed.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from decimal import Decimal
from numbers import Integral
from typing import Any

import numpy as np
from flint import arb, arb_mat, ctx, fmpq
from mpmath import mp
from mpmath.libmp import MPZ, dps_to_prec, prec_to_dps

from headwise.arrays import Array

FLOAT_DIGITS = 17  # up to this many, float64 holds a result
MAX_DIGITS = 10_000
GUARD = 64  # bits, so that our rounding is far below the answers'
NOT_FINITE = 2**62  # in the place of an exponent

middle = np.frompyfunc(arb.mid, 1, 1)


_lock = threading.RLock()


def working(digits: int) -> AbstractContextManager[None]:
    """A context in which flint computes with so many digits."""
    return _bits(dps_to_prec(digits) + GUARD)


@contextmanager
def _bits(count: int) -> Iterator[None]:
    with _lock, ctx.workprec(count):
        yield


def ball(x: Any) -> arb:
    """Any real number as an `arb`: exactly if it is binary, else to 300 digits or more."""
    if isinstance(x, arb):
        return x.mid()
    if hasattr(x, "_mpf_") or isinstance(x, float):
        return arb(x)
    if isinstance(x, Integral):
        return arb(int(x))
    if not hasattr(x, "as_integer_ratio"):
        raise TypeError(f"{type(x).__name__} is not a real number")
    if x != x or x in (math.inf, -math.inf):
        return arb("nan")
    if isinstance(x, Decimal) and abs(x.adjusted()) > 10 * MAX_DIGITS:
        raise ValueError(f"{x:.1e} is out of range")
    top, bottom = map(int, x.as_integer_ratio())
    with _bits(max(top.bit_length() + 2 * GUARD, 1024)):
        return arb(fmpq(top, bottom))


def balls(array: Array) -> Array:
    return objects([ball(x) for x in array.ravel().tolist()]).reshape(array.shape)


def as_balls(answers: Array) -> Array:
    """Like `balls`, for answers, which hold either floats or balls already."""
    return answers if answers.dtype == object else balls(answers)


def mpfs(array: Array, digits: int | None = None) -> Array:
    """The midpoints as `mpf`, rounded to `digits` if that is given."""
    if digits is not None:
        with _bits(dps_to_prec(digits)):
            array = np.asarray(+array)
    return objects([_mpf(x.mid()) for x in array.flat]).reshape(array.shape)


def _mpf(x: arb) -> Any:
    if not x.is_finite():
        return mp.nan
    # flint's mantissa is odd already, so mpmath's slower constructors have nothing to add.
    mantissa, exponent = map(int, x.man_exp())
    return mp.make_mpf((int(mantissa < 0), MPZ(abs(mantissa)), exponent, mantissa.bit_length()))


def digits_held(array: Array) -> int:
    """The digits in the longest of these balls."""
    return int(prec_to_dps(max((x.bits() for x in array.flat), default=0) + 1))


def difference(a: Array, b: Array) -> Array:
    """a − b, keeping every digit if either holds long numbers."""
    if object not in (a.dtype, b.dtype):
        with np.errstate(all="ignore"):
            return np.asarray(a - b)
    a, b = balls(a), balls(b)
    with working(max(digits_held(a), digits_held(b))):
        return np.asarray(a - b)


def to_binary(array: Array) -> tuple[Array, Array]:
    """The balls' midpoints as integer mantissas, their bytes on a new axis, and powers of two."""
    pairs = [x.mid().man_exp() if x.is_finite() else (0, NOT_FINITE) for x in array.flat]
    mantissas = [int(mantissa) for mantissa, _ in pairs]
    width = max(map(int.bit_length, mantissas), default=0) // 8 + 1
    packed = b"".join(mantissa.to_bytes(width, "little", signed=True) for mantissa in mantissas)
    exponents = np.array([int(exponent) for _, exponent in pairs], "<i8").reshape(array.shape)
    return np.frombuffer(packed, np.uint8).reshape(*array.shape, width), exponents


def from_binary(mantissas: Array, exponents: Array) -> Array:
    rows = map(bytes, mantissas.reshape(exponents.size, mantissas.shape[-1]))
    numbers = [
        arb("nan" if power == NOT_FINITE else (int.from_bytes(row, "little", signed=True), power))
        for row, power in zip(rows, exponents.ravel().tolist(), strict=True)
    ]
    return objects(numbers).reshape(exponents.shape)


def log10(x: arb) -> float:
    """log10 |x|, for numbers beyond the range of floats too."""
    return float(abs(x.mid()).log()) / math.log(10) if x.mid() != 0 else -math.inf


def objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def matrix(array: Array) -> arb_mat:
    return arb_mat(*array.shape, array.ravel().tolist())


def entries(product: arb_mat) -> Array:
    return objects(product.entries()).reshape(product.nrows(), product.ncols())
