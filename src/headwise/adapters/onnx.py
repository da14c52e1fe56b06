"""Oracles from ONNX files."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from headwise.adapters.onnx_graph import Graph
from headwise.adapters.onnx_trial import read_outputs, require_token_inputs, try_shapes
from headwise.arguments import readout_vector
from headwise.arrays import Array, dots, norm
from headwise.errors import OracleError
from headwise.extras import require


def from_onnx(
    path: str | os.PathLike[str], *, readout: ArrayLike | None = None, dim: int | None = None
) -> "OnnxOracle":
    """An oracle that runs an attention layer on ONNX Runtime.

    The graph takes (batch, n, dim), and its first output is every position's or the last one's.
    It may take the query, key and value apart, and each then gets the same tokens. The batch may
    be fixed, but n must be free, which a few trial runs confirm. `dim` is needed only if the file
    leaves it open.
    """
    require("onnxruntime")
    return OnnxOracle(Path(path), readout, dim)


class OnnxOracle:
    def __init__(self, path: Path, readout: ArrayLike | None, dim: int | None) -> None:
        self._arguments = path.resolve(), readout, dim
        self._graph = graph = Graph(path, dim)
        self.dim = graph.dim
        graph.batch, shapes = try_shapes(graph)
        graph.positions, outputs = read_outputs(graph, shapes)
        require_token_inputs(graph)
        self._readout = readout_vector(readout, outputs)

    def __reduce__(self) -> tuple[object, ...]:
        # A session cannot be pickled, so a worker opens its own.
        return _reopened, (self._arguments, self._trial())

    def _trial(self) -> Array:
        return self(np.random.default_rng(0).standard_normal((2, 3, self.dim)))

    def __call__(self, X: Array) -> Array:
        output = self._graph.outputs([X] * len(self._graph.inputs))
        return output if self._readout is None else dots(output.reshape(len(X), -1), self._readout)

    def every_position(self) -> Callable[[Array], Array]:
        """The same layer, with answers (batch, n, k), or (batch, 1, k) if it gives no more."""

        def answers(X: Array) -> Array:
            output = self._graph.outputs([X] * len(self._graph.inputs), slice(None))
            output = output.reshape(len(X), output.shape[1] if self._graph.positions else 1, -1)
            return output if self._readout is None else dots(output, self._readout)[..., None]

        return answers


def _reopened(arguments: tuple[Any, ...], expected: Array) -> OnnxOracle:
    """Compared by answers and not by bytes, since a graph may keep its weights in other files."""
    found = (oracle := OnnxOracle(*arguments))._trial()
    rounding = 16 * oracle._graph.epsilon * norm(expected)  # another machine may sum differently
    if found.shape != expected.shape or norm(found - expected) > rounding:
        raise OracleError(
            f"{arguments[0]} has changed since it was opened, and gives other answers."
        )
    return oracle
