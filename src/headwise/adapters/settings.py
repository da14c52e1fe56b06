"""Keeping torch's settings, and a module's own casts, from changing the type it computes in."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from headwise.errors import OracleError

# Where torch 2.9 and later keep `fp32_precision`. Each inherits from the one before, if unset.
BACKENDS = {
    "cpu": ("backends", "backends.mkldnn.matmul", "backends.mkldnn.conv"),
    "cuda": ("backends", "backends.cudnn", "backends.cuda.matmul", "backends.cudnn.conv"),
}
CASTS = {Tensor.float: torch.float32, Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}
PRODUCTS = torch.nn.functional.linear, torch.addmm
HALVES = torch.float16, torch.bfloat16
SLOW = 100_000  # entries of a matrix, past which many CPUs take long over it in half precision
_LOCK = threading.RLock()


def first(output: Any) -> Any:
    """A module's output, or the first of its outputs."""
    return output[0] if isinstance(output, tuple | list) else output


@contextmanager
def plain_settings(
    device: torch.device, default: torch.dtype | None = None, compiled: bool = False
) -> Iterator[None]:
    """Turn off autocast and reduced precision, and make `default` the default type.

    With `compiled`, compiled code runs eagerly, since each new shape would compile it again.
    """
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        if torch.empty(0).device.type not in ("cpu", device.type):
            stack.enter_context(device)
        # The rest is set for the whole process, so a call that changes any of it runs alone.
        with _LOCK, ExitStack() as shared:
            changes = 0
            for undo in _change_shared(device, default):
                shared.callback(undo)
                changes += 1
            if compiled and hasattr(torch.compiler, "set_stance"):  # from torch 2.6
                shared.enter_context(torch.compiler.set_stance("force_eager"))
            if changes or compiled:
                yield
                return
        yield


def _change_shared(
    device: torch.device, default: torch.dtype | None
) -> Iterator[Callable[[], Any]]:
    """Change each setting that needs it, and yield the way to change it back."""

    if default not in (None, dtype := torch.get_default_dtype()):
        torch.set_default_dtype(default)
        yield lambda: torch.set_default_dtype(dtype)
    if hasattr(torch.backends, "fp32_precision"):
        for name in BACKENDS.get(device.type, ()):
            if (backend := attrgetter(name)(torch)).fp32_precision in ("tf32", "bf16"):
                yield partial(_restore_precision, backend, backend.fp32_precision)
                backend.fp32_precision = "ieee"
    elif (precision := torch.get_float32_matmul_precision()) != "highest":
        torch.set_float32_matmul_precision("highest")
        yield lambda: torch.set_float32_matmul_precision(precision)
    if parametrize._cache_enabled:  # a copy would share the original's entries
        yield partial(setattr, parametrize, "_cache_enabled", parametrize._cache_enabled)
        parametrize._cache_enabled = 0


def _restore_precision(backend: Any, precision: str) -> None:
    """A precision that was only inherited stays so, or it would outlive its parent's."""
    backend.fp32_precision = "none"
    if backend.fp32_precision != precision:
        backend.fp32_precision = precision


def _is_slow(args: tuple[Tensor | None, ...], dtype: torch.dtype) -> bool:
    """Whether a product had better go through float32, in which torch would sum it anyway."""
    tensors = [x for x in args if x is not None]
    plain = (type(x) in (Tensor, torch.nn.Parameter) and x.dtype == dtype for x in tensors)
    if dtype not in HALVES or not all(plain):
        return False
    return all(x.is_cpu for x in tensors) and any(x.ndim == 2 and x.numel() > SLOW for x in tensors)


class InType(TorchFunctionMode):
    """Turns casts to float32 or to a module's `own` type into casts to a finer `dtype`.

    Such casts, as around a softmax, are there to keep precision. Any other step that rounds
    more coarsely than `dtype` may be part of the layer, and is refused.
    """

    def __init__(self, dtype: torch.dtype, own: torch.dtype) -> None:
        self.dtype = dtype
        self.widened = [x for x in (torch.float32, own) if self._coarser(x)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view:  # its type reinterprets the bits
            return func(*args, **kwargs or {})
        if CASTS.get(func) in self.widened:
            return args[0].to(self.dtype)
        named = {name: self._widen(x) for name, x in (kwargs or {}).items()}
        if func in PRODUCTS and not named and _is_slow(args, self.dtype):
            return func(*(x if x is None else x.float() for x in args)).to(self.dtype)
        result = func(*map(self._widen, args), **named)
        if (
            isinstance(result, Tensor)
            and self._coarser(result.dtype)
            and any(isinstance(x, Tensor) and x.dtype == self.dtype and x.ndim for x in args)
        ):
            raise OracleError(
                f"The module cannot compute in {self.dtype}: its own code, by a cast or by "
                f"autocast, makes `{func.__name__}` round to {result.dtype}. Leave `dtype` out "
                "to run it as it is."
            )
        return result

    def _widen(self, x: object) -> object:
        return self.dtype if isinstance(x, torch.dtype) and x in self.widened else x

    def _coarser(self, other: torch.dtype) -> bool:
        return other.is_floating_point and torch.finfo(other).eps > torch.finfo(self.dtype).eps
