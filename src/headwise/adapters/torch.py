"""Oracles from torch modules."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from headwise.adapters.extras import require
from headwise.arguments import readout_vector
from headwise.arrays import Array, dots

if TYPE_CHECKING:
    import torch

    from headwise.adapters.families import Family


def from_torch(
    module: torch.nn.Module, *, readout: ArrayLike | None = None, dtype: object = None
) -> TorchOracle:
    """An oracle that runs a copy of an attention module, in eval mode on the module's device.

    Args:
        module: an `nn.MultiheadAttention`, with either batch layout, or the `attention` of a
            BERT-style layer, which is run without its residual and LayerNorm. It is not changed.
        readout: a vector. The answer is then its inner product with the output, a scalar.
        dtype: the type that the copy computes in, such as "float64". None keeps the module's.
    """
    require("torch")
    from headwise.adapters.families import family_of

    family = family_of(module)
    layer = copy.deepcopy(module).eval().requires_grad_(False)
    return TorchOracle(layer if dtype is None else layer.to(float_type(dtype)), family, readout)


class TorchOracle:
    """Maps (batch, n, dim) to the last token's output."""

    def __init__(self, module: torch.nn.Module, family: Family, readout: ArrayLike | None) -> None:
        self._module, self._forward = module, family.forward
        self.dim = family.dim(module)
        self._readout = readout_vector(readout, self.dim)

    def __call__(self, X: Array) -> Array:
        import torch

        like = next(self._module.parameters())
        with torch.inference_mode():
            x = torch.tensor(X, dtype=like.dtype, device=like.device)
            output: Array = self._forward(self._module, x).cpu().double().numpy()
        # Not a BLAS call, whose idle threads would spin and slow the layer's own.
        return output if self._readout is None else dots(output, self._readout)


def float_type(dtype: object) -> torch.dtype:
    import torch

    names = ("float64", "float32", "float16", "bfloat16")
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in names:
        raise ValueError(f"dtype must be one of {', '.join(names)}, not {dtype!r}")
    found: torch.dtype = getattr(torch, name)
    return found
