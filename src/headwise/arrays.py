"""Small array tools that every part uses."""

from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

Array = NDArray[Any]

EPSILON = 2.0**-53  # float64's rounding: no answer is taken to be better than this
BITS = {"float32": 24, "float16": 11, "bfloat16": 8}  # in each type's significand


def norm(x: Array) -> float:
    """The Frobenius norm, safe from overflow and underflow in the squares."""
    x = floats(x)
    with np.errstate(over="ignore", under="ignore"):
        if 1e-140 < (plain := float(np.linalg.norm(x))) < 1e140:
            return plain
    largest = float(np.abs(x).max(initial=0))
    return largest * float(np.linalg.norm(x / largest)) if largest else 0.0


def floats(x: Array) -> Array:
    """Long numbers rounded to float64. One too small for it is kept from becoming zero."""
    if x.dtype != object:
        return x
    rounded = x.astype(np.float64)
    lost = rounded == 0
    rounded[lost] = [5e-324 * bool(number > 0 or number < 0) for number in x[lost]]
    return rounded


def rounded_to(x: Array, dtype: str) -> Array:
    """The nearest numbers of that type, as float64."""
    if dtype == "bfloat16":  # NumPy lacks it. It is float32 with a shorter significand.
        significand, exponent = np.frexp(x)
        x, dtype = np.ldexp(np.rint(significand * 2 ** BITS[dtype]), exponent - BITS[dtype]), "f4"
    return x.astype(dtype).astype(np.float64)


def dyadic(x: Array, size: float, bits: int) -> Array:
    """x rounded to multiples of a power of two, about `bits` bits below `size`."""
    exponent = int(np.frexp(size)[1]) - bits
    return np.asarray(np.ldexp(np.round(np.ldexp(x, -exponent)), exponent))


def safe_lengths(x: Array) -> Array:
    """`lengths`, more slowly, for numbers whose squares may underflow."""
    return np.asarray(np.hypot.reduce(x, axis=-1, initial=0))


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


def svd(x: Array, full_matrices: bool = False) -> tuple[Array, Array, Array]:
    """The SVD, by LAPACK's slow driver if the fast one fails, as it can at low rank."""
    try:
        return np.linalg.svd(x, full_matrices)
    except np.linalg.LinAlgError:
        return scipy.linalg.svd(x, full_matrices, lapack_driver="gesvd")


def orthonormal(count: int, dim: int, rng: np.random.Generator) -> Array:
    """`count` random orthonormal rows."""
    return np.linalg.qr(rng.standard_normal((dim, count)))[0].T


def read_only(array: Array) -> Array:
    # An edit in place would otherwise be lost, or change the model, without a word.
    view = array.view()
    view.flags.writeable = False
    return view


def from_tensors(value: Any) -> Any:
    """`value` with torch tensors turned into arrays, without importing torch."""
    if isinstance(value, list):
        return [from_tensors(item) for item in value]
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.double() if tensor.is_floating_point() else tensor).numpy()
    return value
