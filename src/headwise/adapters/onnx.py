"""Oracles from ONNX files."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from headwise.arguments import readout_vector, whole
from headwise.arrays import Array, dots
from headwise.errors import FormatError, OracleError
from headwise.extras import require

TYPES = {"tensor(double)": np.float64, "tensor(float)": np.float32, "tensor(float16)": np.float16}
LENGTHS = (1, 2, 3, 9)
EXPORT = (
    "Export it again with a free length: torch.onnx.export(module, (x,), path, dynamo=True, "
    'dynamic_shapes=({0: "batch", 1: "n"},)), for an x of shape (2, 5, dim). `dynamic_axes` with '
    "the older exporter is not enough, as it can leave the traced length inside the graph."
)


def from_onnx(
    path: str | os.PathLike[str], *, readout: ArrayLike | None = None, dim: int | None = None
) -> "OnnxOracle":
    """An oracle that runs an attention layer on ONNX Runtime.

    The graph takes (batch, n, dim), and its first output is every position's or the last one's.
    If it has several such inputs, each gets the same tokens. The batch may be fixed, but n must
    be free, which a few trial runs confirm. `dim` is needed only if the file leaves it open.
    """
    require("onnxruntime")
    return OnnxOracle(Path(path), readout, dim)


class OnnxOracle:
    def __init__(self, path: Path, readout: ArrayLike | None, dim: int | None) -> None:
        import onnxruntime

        self._arguments = path.resolve(), readout, dim
        path.open("rb").close()  # a missing file gets the usual error
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # a trial run may fail, and we say why ourselves
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except Exception as error:
            raise FormatError(f"ONNX Runtime cannot open {path}: {error}") from error
        self._inputs = self._session.get_inputs()
        if not self._inputs or any(x.type not in TYPES or len(x.shape) != 3 for x in self._inputs):
            found = ", ".join(f"{x.name} {x.type} {x.shape}" for x in self._inputs)
            raise OracleError(
                f"{path} must take real-valued tokens (batch, n, dim) and nothing else, but it "
                f"takes: {found}. Export the attention layer alone, with no token ids or mask."
            )
        batch, length, width = (n if isinstance(n, int) else None for n in self._inputs[0].shape)
        if length is not None:
            raise OracleError(f"{path} has its sequence length frozen at {length}. {EXPORT}")
        if (dim is None and width is None) or (None not in (dim, width) and dim != width):
            raise ValueError(f"dim is {dim}, and {path} gives its tokens' dimension as {width}")
        self.dim, self._batch = whole("dim", width or dim, 1), batch

        try:
            shapes = self._trial(path)
        except OracleError:
            if batch is not None:
                raise
            self._batch = 1  # a batch that is declared free may be frozen too
            shapes = self._trial(path)
        self._every_position = all(shape[:1] == (n,) for n, shape in shapes.items())
        tails = {shape[self._every_position :] for shape in shapes.values()}
        if len(tails) > 1 or len(tail := tails.pop()) > 1:
            raise OracleError(
                f"For lengths {LENGTHS}, {path} gives each sequence outputs of the shapes "
                f"{list(shapes.values())}. Its sequence length is probably frozen. {EXPORT}"
            )
        self._readout = readout_vector(readout, tail[0] if tail else 1)

    def __reduce__(self) -> tuple[object, ...]:
        return OnnxOracle, self._arguments  # a session cannot be pickled, so a worker opens its own

    def __call__(self, X: Array) -> Array:
        output = self._run(X)
        output = np.asarray(output[:, -1] if self._every_position else output, np.float64)
        return output if self._readout is None else dots(output.reshape(len(X), -1), self._readout)

    def _trial(self, path: Path) -> dict[int, tuple[int, ...]]:
        """The shape of one sequence's output at each length."""
        shapes = {}
        for n in LENGTHS:
            try:
                shapes[n] = self._run(np.zeros((4, n, self.dim))).shape[1:]
            except Exception as error:
                raise OracleError(
                    f"{path} declares a free sequence length, but fails on length {n}, so that was "
                    f"frozen at export. {EXPORT} The failure: {error}"
                ) from error
        return shapes

    def _run(self, X: Array) -> Array:
        size, outputs = self._batch or len(X), []
        for start in range(0, len(X), size):
            part = X[start : start + size]
            padded = part if len(part) == size else np.resize(part, (size, *X.shape[1:]))
            feed = {x.name: padded.astype(TYPES[x.type]) for x in self._inputs}
            output = self._session.run([self._session.get_outputs()[0].name], feed)[0]
            if output.shape[:1] != (size,):
                raise ValueError(f"an input of shape {padded.shape} gave {output.shape}")
            outputs.append(output[: len(part)])
        return np.concatenate(outputs)
