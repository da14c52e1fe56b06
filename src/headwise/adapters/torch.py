"""Oracles from torch modules."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from headwise.arguments import readout_vector, real_array, whole
from headwise.arrays import Array, dots
from headwise.errors import OracleError
from headwise.extras import require

if TYPE_CHECKING:
    import torch

    from headwise.adapters.families import Family


def from_torch(
    module: torch.nn.Module,
    *,
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
    dim: int | None = None,
) -> TorchOracle:
    """An oracle that runs a copy of a module, in eval mode on the module's device.

    Args:
        module: an `nn.MultiheadAttention`, a supported Hugging Face attention module, or any
            module whose forward maps (batch, n, dim) to every position's output or the last
            one's. It is not changed.
        readout: a vector. The answer is then its inner product with the output, a scalar.
        dtype: the type that the copy computes in, such as "float64". None keeps the module's.
        positions: "zero" puts every token of a rotary layer at position 0. Such a layer needs it.
        dim: the tokens' dimension, for a module that does not show it.
    """
    require("torch")
    from headwise.adapters.families import CLASSES, family_of

    family = family_of(module)
    if positions not in (None, "zero"):
        raise ValueError(f'positions must be None or "zero", not {positions!r}')
    if family and family.rotary and positions is None:
        raise ValueError(
            "This layer has rotary positions, which are outside the attention formula. Pass "
            'positions="zero" (--positions zero) to put every token at position 0.'
        )
    if positions and not family:
        raise ValueError("`positions` goes with the supported Hugging Face families only")
    if not family and type(module).__module__.startswith("transformers."):
        raise TypeError(
            f"{type(module).__name__} is not a supported attention module. Those are: "
            f"{', '.join(CLASSES)}. For one layer of a whole model, use from_pretrained."
        )
    # A tensor kept from an earlier forward pass cannot be deep-copied, so copy it detached.
    kept = (x for part in module.modules() for x in (*vars(part).values(), *part.buffers(False)))
    memo = {id(x): x.detach().clone() for x in kept if getattr(x, "grad_fn", None)}
    layer = copy.deepcopy(module, memo).eval().requires_grad_(False)
    oracle = TorchOracle(layer, family, readout, None if dtype is None else float_type(dtype))
    if dim is not None and not family:
        oracle.dim = whole("dim", dim, 1)
    return oracle


class TorchOracle:
    """Maps (batch, n, dim) to the last token's output. `dim` is None if the module hides it."""

    def __init__(
        self,
        module: torch.nn.Module,
        family: Family | None,
        readout: ArrayLike | None,
        dtype: torch.dtype | None,
    ) -> None:
        import torch

        tensors = (x for x in (*module.parameters(), *module.buffers()) if x.is_floating_point())
        like = next(tensors, torch.empty(0))
        self._dtype, self._device = dtype or like.dtype, like.device
        self._module, self._family = module if dtype is None else module.to(dtype), family
        self._readout = None if readout is None else real_array("readout", readout)
        self._every_position: bool | None = None
        if family:
            self.dim: int | None = family.projections(module).query[0].shape[1]
            readout_vector(readout, len(family.projections(module).output[0]))
        else:
            self.dim = _input_width(module)

    def __call__(self, X: Array) -> Array:
        import torch

        with torch.inference_mode():
            x = torch.tensor(X, dtype=self._dtype, device=self._device)
            y = self._family.forward(self._module, x) if self._family else self._plain(x)
            output: Array = y.cpu().double().numpy()
        if self._readout is None:
            return output
        output = output.reshape(len(output), -1)
        readout_vector(self._readout, output.shape[1])
        # Not a BLAS call, whose idle threads would spin and slow the layer's own.
        return dots(output, self._readout)

    def _plain(self, x: torch.Tensor) -> torch.Tensor:
        import torch

        def run(x: torch.Tensor) -> torch.Tensor:
            y = self._module(x)
            output = y[0] if isinstance(y, tuple | list) else y
            if not isinstance(output, torch.Tensor):
                raise OracleError(f"The module must return a tensor, not {type(output).__name__}.")
            return output

        y = run(x)
        if self._every_position is None:
            # (batch, n) may be a scalar at every position, or a vector that is n wide by chance.
            unsure = y.shape == x.shape[:2]
            self._every_position = y.ndim == 3 or (unsure and run(x[:, :1]).shape != y.shape)
            if unsure and x.shape[1] == 1:  # and then either reading is right
                self._every_position = None
        return y[:, -1] if self._every_position else y


def _input_width(module: torch.nn.Module) -> int | None:
    """The tokens' dimension, if every part of the module that declares one agrees."""
    if isinstance(width := getattr(module, "embed_dim", None), int):
        return width
    # A part with a matrix of its own, and no word on which side is the input, adds a None.
    widths = {
        getattr(part, "in_features", getattr(part, "embed_dim", None))
        for part in module.modules()
        if any(p.ndim > 1 for p in part.parameters(False))
    }
    return widths.pop() if len(widths) == 1 else None


def float_type(dtype: object) -> torch.dtype:
    import torch

    names = ("float64", "float32", "float16", "bfloat16")
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in names:
        raise ValueError(f"dtype must be one of {', '.join(names)}, not {dtype!r}")
    found: torch.dtype = getattr(torch, name)
    return found
