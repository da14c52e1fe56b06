"""An ONNX file: what it declares, and how to run it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headwise.arguments import whole
from headwise.arrays import Array
from headwise.errors import FormatError, OracleError
from headwise.models.files import require_contents

TYPES: dict[str, type[np.floating[Any]]] = {
    "tensor(double)": np.float64,
    "tensor(float)": np.float32,
    "tensor(float16)": np.float16,
}


class Input(NamedTuple):
    name: str
    type: str
    shape: list[Any]


class Graph:
    """`batch` is the fixed batch size, if any, and `positions` says if the output has that axis."""

    def __init__(self, path: Path, dim: int | None) -> None:
        import onnxruntime

        require_contents(path)
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # a trial run may fail, and we say why ourselves
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
            raise OracleError(
                f"ONNX Runtime has no CPU kernel for a step of {path}, as it has none for most "
                f"steps in bfloat16. Export the layer in float32. The failure: {error}"
            ) from error
        except Exception as error:
            raise FormatError(f"ONNX Runtime cannot open {path}: {error}") from error
        self.path = path
        # An input that declares no shape has an empty one, and trial runs then show what it takes.
        self.inputs = [
            Input(x.name, x.type, x.shape or [None] * 3) for x in self._session.get_inputs()
        ]
        self.output: str = self._session.get_outputs()[0].name
        unfit = [x for x in self.inputs if x.type not in TYPES or len(x.shape) != 3]
        if unfit or not self.inputs:
            raise self.unsuitable(unfit)
        widths = self.declared(2)
        if unfit := [x for x in self.inputs if x.shape[2] in widths[1:]]:
            raise self.unsuitable(unfit)
        width = widths[0] if widths else None
        if (dim is None and width is None) or (None not in (dim, width) and dim != width):
            raise ValueError(f"dim is {dim}, and {path} gives its tokens' dimension as {width}")
        self.dim = whole("dim", width or dim, 1)
        self.batch, self.positions = next(iter(self.declared(0)), None), False
        # A query of one token, beside keys of any length, gets the last token.
        self._single = [x.shape[1] == 1 for x in self.inputs]

    @property
    def epsilon(self) -> float:
        """Of the coarsest input's type."""
        return max(float(np.finfo(TYPES[x.type]).eps) for x in self.inputs)

    def declared(self, axis: int) -> list[int]:
        """The different sizes at which the inputs fix an axis."""
        sizes = (x.shape[axis] for x in self.inputs)
        return list(dict.fromkeys(n for n in sizes if isinstance(n, int)))

    def unsuitable(self, inputs: Sequence[Any], more: str = "") -> OracleError:
        found = ", ".join(f"`{x.name}` {x.type} {x.shape}" for x in inputs) or "no input"
        return OracleError(
            f"{self.path} must take real-valued tokens (batch, n, dim) and nothing else, as one "
            f"input or as the query, key and value. But it takes {found}. Export the attention "
            f"layer alone, with no token ids, positions or mask. {more}".strip()
        )

    def run(self, arrays: Sequence[Array]) -> Array:
        """The first output, given an array for each input."""
        feed = {
            x.name: (X[:, -1:] if single else X).astype(TYPES[x.type])
            for x, X, single in zip(self.inputs, arrays, self._single, strict=True)
        }
        return np.asarray(self._session.run([self.output], feed)[0])

    def outputs(self, arrays: Sequence[Array], at: int | slice = -1) -> Array:
        """Those `at` some positions, if the graph gives more than one, for a batch of any size."""
        count, outputs = len(arrays[0]), []
        size = self.batch or count
        for start in range(0, count, size):
            rows = np.arange(start, start + size) % count  # a fixed batch is filled with repeats
            output = self.run([X[rows] for X in arrays] if self.batch else arrays)
            if output.shape[:1] != (size,):
                raise ValueError(f"a batch of {size} gave an output of shape {output.shape}")
            outputs.append(output[:, at] if self.positions else output)
        return np.concatenate(outputs, dtype=np.float64)[:count]
