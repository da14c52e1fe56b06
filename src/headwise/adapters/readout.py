"""The `readout=` argument."""

from numpy.typing import ArrayLike

from headwise.arrays import Array, dots, real_array


class Readout:
    """Projects the last axis of an array on a vector, or leaves the array alone if given None."""

    def __init__(self, vector: ArrayLike | None, outputs: int) -> None:
        self._vector = None if vector is None else real_array("readout", vector)
        if self._vector is not None and self._vector.shape != (outputs,):
            raise ValueError(f"readout must have shape ({outputs},), not {self._vector.shape}")

    def __call__(self, array: Array) -> Array:
        # Not a BLAS call, whose idle threads would spin and slow the layer's own.
        return array if self._vector is None else dots(array, self._vector)
