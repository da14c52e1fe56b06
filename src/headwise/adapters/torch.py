"""Oracles from torch modules."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from headwise.adapters.copies import Copy
from headwise.adapters.positions import EVERY
from headwise.adapters.runners import AttentionRunner, StackRunner, drop_shortcut
from headwise.adapters.settings import InType, first, plain_settings
from headwise.adapters.trial import require_independent, require_same, restored
from headwise.arguments import readout_vector, real_array
from headwise.arrays import Array, dots
from headwise.errors import OracleError

Forward = Callable[[Any, torch.Tensor], Any]

REAL_TOKENS = (
    "A target takes real-valued tokens (batch, n, dim), so pass the layers that follow the "
    "embedding."
)


class TorchOracle:
    """Maps (batch, n, dim) to the last token's output. `dim` is None if the module hides it."""

    def __init__(
        self,
        original: torch.nn.Module,
        runner: AttentionRunner | StackRunner | None,
        readout: ArrayLike | None,
        dtype: torch.dtype | None,
        dim: int | None = None,
        device: torch.device | None = None,
        call: Forward | None = None,
    ) -> None:
        tensors = (*original.parameters(), *original.buffers())
        if any(x.is_meta for x in tensors):
            raise ValueError("The module has weights on the meta device, which holds no values.")
        like = next((x for x in tensors if x.is_floating_point()), torch.empty(0, device="cpu"))
        self.runner, self._call, self._own, self.device = runner, call, like.dtype, like.device
        positions = runner.positions if runner else None
        self.at_position_zero = bool(positions and positions.at_zero)
        if positions and positions.rotary and like.dtype == torch.float64:
            dtype = dtype or like.dtype  # these families cast to float32 for angles and in norms
        self._asked: torch.dtype | None = None
        self._default = None if runner else torch.get_default_dtype()
        self._readout = None if readout is None else real_array("readout", readout)
        self._per_position: bool | None = None  # whether the module gives every position's output
        self._every = False  # and whether this oracle does
        self.dim = runner.dim if runner else dim or _input_width(original)
        with torch.inference_mode(False), torch.no_grad(), plain_settings(like.device):
            copied = Copy(original)
            self._module, self._compiled = copied.module, copied.compiled
            X = self._confirm_copy(original)
            copied.prepare(dtype, device)
            self._asked, self.device = dtype, device or like.device
            if dtype in (torch.float32, torch.float64) and not runner:
                self._default = dtype  # for the tensors that a forward makes without naming a type
            if X is not None:
                self._confirm_prepared(original, X)

    def __call__(self, X: Array) -> Array:
        output: Array = self.run(X).cpu().double().numpy()
        if self._readout is None:
            return output
        output = output.reshape(*output.shape[: 1 + self._every], -1)
        readout_vector(self._readout, output.shape[-1])
        # Not a BLAS call, whose idle threads would spin and slow the layer's own.
        read = dots(output, self._readout)
        return read[..., None] if self._every else read

    def every_position(self) -> TorchOracle:
        """The same layer, with answers (batch, n, k), or (batch, 1, k) if it gives no more."""
        twin = self.in_type(None)
        twin._every = True
        drop_shortcut(twin._module)
        return twin

    def in_type(self, dtype: object) -> TorchOracle:
        """The same layer, with its weights converted to another type, and computing in it."""
        twin, dtype = copy(self), float_type(dtype)
        with torch.inference_mode(False):
            converted = Copy(self._module)
            converted.prepare(dtype, None)
        twin._module, twin._asked = converted.module, dtype or self._asked
        if self._default and dtype in (torch.float32, torch.float64):
            twin._default = dtype
        return twin

    def run(self, X: Array, forward: Forward | None = None) -> Any:
        """The output as a tensor, or what `forward(copy, tokens)` returns."""
        with torch.inference_mode():
            return self._run(self._module, X, forward)

    def _run(self, module: torch.nn.Module, X: Array, forward: Forward | None = None) -> Any:
        forward = forward or self._forward
        with (
            plain_settings(self.device, self._default, self._compiled),
            InType(self._asked, self._own) if self._asked else nullcontext(),
        ):
            dtype = self._asked or self._own
            return forward(module, torch.tensor(X, dtype=dtype, device=self.device))

    def _try(self, module: torch.nn.Module, X: Array, forward: Forward | None = None) -> Any:
        with restored(module, self.device):
            return self._run(module, X, forward)

    def _confirm_copy(self, original: torch.nn.Module) -> Array | None:
        """The tokens on which the copy was confirmed, or None if the original runs on none."""
        sizes = {n for x in original.parameters() for n in x.shape[-2:]}
        for width in [self.dim] if self.dim else sorted(sizes):
            X = np.random.default_rng(0).standard_normal((2, 3, width))
            try:
                output = self._try(original, X)
            except Exception as error:
                if not self.runner:
                    continue  # `recover` reports this, with the shape of its own query
                raise ValueError(
                    f"Called as its model calls it, the module raises {error!r}. Look for a hook, "
                    "or a patched `forward` with other arguments."
                ) from error
            require_same(partial(self._try, original, X), partial(self._try, self._module, X))
            if output.shape == X[:, -1].shape and _has_norm(original, width):
                self.dim = width  # a block, whose network's width is not the tokens'
            return X
        self._refuse_token_ids(original)
        return None

    def _refuse_token_ids(self, original: torch.nn.Module) -> None:
        """For a module that has failed on real-valued tokens."""
        ids = np.zeros((2, 3))
        try:
            self._try(original, ids, lambda module, x: self._called(module, x.long()))
        except Exception:
            return
        raise ValueError(f"This module takes token ids. {REAL_TOKENS}")

    def _confirm_prepared(self, original: torch.nn.Module, X: Array) -> None:
        with restored(self._module, self.device):
            require_independent(original, self.device, partial(self._run, self._module, X))
        self._per_position = None  # the trial's width may have been a guess
        if self.runner:
            readout_vector(self._readout, self._try(self._module, X).shape[-1])
            self.runner.finish_copy(self._module, partial(self._try, self._module, X))

    def _forward(self, module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        if self.runner:
            return self.runner(module, x, EVERY) if self._every else self.runner(module, x)[:, 0]
        y = self._plain(module, x)
        if self._per_position is None:
            # (batch, n) may be a scalar at every position, or a vector that is n wide by chance.
            unsure = y.shape == x.shape[:2]
            self._per_position = y.ndim == 3 or (
                unsure and self._plain(module, x[:, :1]).shape != y.shape
            )
            if unsure and x.shape[1] == 1:  # and then either reading is right
                self._per_position = None
        if not self._every:
            return y[:, -1] if self._per_position else y
        y = y if self._per_position else y[:, None]
        return y[..., None] if y.ndim == 2 else y

    def _called(self, module: torch.nn.Module, x: torch.Tensor) -> Any:
        return self._call(module, x) if self._call else module(x)

    def _plain(self, module: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        output = first(self._called(module, x))
        if not isinstance(output, torch.Tensor):
            raise OracleError(f"The module must return a tensor, not {type(output).__name__}.")
        return output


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


def _has_norm(module: torch.nn.Module, width: int) -> bool:
    norms = (x for x in module.modules() if type(x).__name__.endswith("Norm"))
    return any(p.shape == (width,) for norm in norms for p in norm.parameters())


def float_type(dtype: object) -> torch.dtype | None:
    if dtype is None:
        return None
    names = ("float64", "float32", "float16", "bfloat16")
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in names:
        raise ValueError(f"dtype must be one of {', '.join(names)}, not {dtype!r}")
    found: torch.dtype = getattr(torch, name)
    return found
