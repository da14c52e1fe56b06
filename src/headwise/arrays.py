"""Small array tools that every part uses."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

EPSILON = 2.0**-53  # float64's rounding: no answer is taken to be better than this


def norm(x: Array) -> float:
    """The Frobenius norm, safe from overflow and underflow in the squares."""
    largest = float(np.abs(x).max(initial=0))
    return largest * float(np.linalg.norm(x / largest)) if largest else 0.0


def lengths(x: Array) -> Array:
    """The norm along the last axis."""
    return np.asarray(np.sqrt(dots(x, x)))


def dots(x: Array, y: Array) -> Array:
    """The inner product along the last axis."""
    return np.asarray(np.einsum("...i,...i->...", x, y))


def rms(rows: Array) -> float:
    """The root mean square of the rows' norms."""
    return norm(rows) / float(np.sqrt(len(rows)))


def unit(x: Array) -> Array:
    """The rows scaled to length one; a zero row stays zero."""
    size = lengths(x)[..., None]
    return np.asarray(x / np.where(size > 0, size, 1))


def relative(error: float, size: float) -> float:
    """An error relative to `size`, or absolute where `size` is zero."""
    return error / size if size else error


def orthonormal(count: int, dim: int, rng: np.random.Generator) -> Array:
    """`count` random orthonormal rows."""
    return np.linalg.qr(rng.standard_normal((dim, count)))[0].T


def real_array(name: str, value: object) -> Array:
    """A finite float64 copy of a user's array, or an error that names it."""
    try:
        array = np.asarray(from_tensors(value))
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in "fiu":
        raise TypeError(f"{name} must hold floats or integers, not {array.dtype}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity")
    return np.array(array, dtype=np.float64, order="C")


def from_tensors(value: Any) -> Any:
    """`value` with torch tensors turned into arrays, without importing torch."""
    if isinstance(value, list):
        return [from_tensors(item) for item in value]
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return value
