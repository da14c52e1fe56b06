"""A copy of a torch module whose hooks and patched methods refer to the copy."""

import copy
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

# Their globals and helper objects hold none of a user's layer, and lead on without end.
LIBRARIES = {"numpy", "torch", "transformers", *sys.stdlib_module_names} - {"types"}


class Copy:
    """`module` is the copy. Modules and tensors that its functions refer to are copied with it."""

    def __init__(self, original: nn.Module) -> None:
        found = list(_reachable(original))
        memo: dict[int, Any] = {}
        for x in found:
            if isinstance(x, Tensor) and x.grad_fn:  # kept from a forward pass: deepcopy refuses
                memo[id(x)] = x.detach().clone()
        # deepcopy shares a function, and with it all that the function refers to.
        functions = [x for x in found if isinstance(x, FunctionType) and _has_state(x)]
        for function in functions:
            memo[id(function)] = _blank(function, memo)
        try:
            self.module = copy.deepcopy(original, memo)
            for function in functions:
                _fill(function, memo)
        except Exception as error:
            raise ValueError(
                f"The module, or something that its hooks refer to, cannot be copied: {error!r}. "
                "Pass `recover` a function that calls the module itself."
            ) from error
        for x in found:
            if isinstance(x, nn.Module) and "_orig_mod" in x._modules and id(x) in memo:
                # torch.compile's wrapper is rebuilt when it is copied, and loses its hooks.
                hooks = {name: v for name, v in vars(x).items() if name.startswith("_forward_")}
                vars(memo[id(x)]).update(copy.deepcopy(hooks, memo))
        self._parts = [memo[id(x)] for x in found if memo.get(id(x), x) is not x]
        methods = [vars(type(x)).get("forward") for x in found]
        self.compiled = any(
            isinstance(x, FunctionType) and hasattr(x, "_torchdynamo_orig_callable")
            for x in (*found, *methods)
        )

    @property
    def tensors(self) -> list[Tensor]:
        """Those that are the copy's own, registered with a module or not."""
        return [x for x in self._parts if isinstance(x, Tensor)]

    def prepare(self, dtype: torch.dtype | None, device: torch.device | None) -> None:
        """Turn training off, and convert every real tensor, registered with a module or not."""
        modules = [x for x in self._parts if isinstance(x, nn.Module)]
        for module in modules:
            if module.training:
                module.eval()
            if isinstance(module, nn.TransformerEncoderLayer):
                # This turns its fused kernel off, which would skip any part that was overridden.
                module.activation_relu_or_gelu = 0
        self.module.eval()
        # `Module.to` would miss the loose ones, and drop the imaginary part of complex ones.
        for x in (*self.tensors, *self.module.parameters(), *self.module.buffers()):
            x.requires_grad_(False)
            if dtype or device:
                x.data = x.data.to(device, dtype if x.is_floating_point() else None)


def _reachable(root: object) -> Iterator[object]:
    seen, stack = {}, [root]
    while stack:
        if id(x := stack.pop()) not in seen:
            seen[id(x)] = x
            yield x
            stack.extend(_children(x))


def _children(x: object) -> Iterable[object]:
    match x:
        case dict():
            return (*x, *x.values())
        case list() | tuple() | set():
            return x
        case partial():
            return x.func, x.args, x.keywords
        case MethodType():
            return (x.__self__,)
        case FunctionType():
            return x.__closure__, x.__defaults__, x.__kwdefaults__, *_globals(x).values()
        case CellType():
            with suppress(ValueError):  # the variable may be unset
                return (x.cell_contents,)
        case type() | ModuleType() | Tensor():
            pass
        case _ if isinstance(x, nn.Module) or not _in_library(type(x).__module__):
            return getattr(x, "__dict__", {}).values()
    return ()


def _in_library(name: object) -> bool:
    return str(name).partition(".")[0] in LIBRARIES


def _globals(function: FunctionType) -> dict[str, object]:
    def names(code: CodeType) -> set[str]:
        inner = (names(x) for x in code.co_consts if isinstance(x, CodeType))
        return set(code.co_names).union(*inner)

    scope = function.__globals__
    if _in_library(scope.get("__name__")):
        return {}
    return {name: scope[name] for name in names(function.__code__) if name in scope}


def _has_state(x: object) -> bool:
    return any(isinstance(part, nn.Module | Tensor) for part in _reachable(x))


def _blank(function: FunctionType, memo: dict[int, Any]) -> FunctionType:
    """The same code, with room for variables of its own. They may refer back to it."""
    cells = tuple(
        memo.setdefault(id(cell), CellType()) if _has_state(cell) else cell
        for cell in function.__closure__ or ()
    )
    scope = function.__globals__
    scope = dict(scope) if _has_state(_globals(function)) else scope
    return FunctionType(function.__code__, scope, function.__name__, None, cells)


def _fill(function: FunctionType, memo: dict[int, Any]) -> None:
    def copied(x: object) -> object:
        return copy.deepcopy(x, memo) if _has_state(x) else x

    twin = memo[id(function)]
    vars(twin).update(vars(function))
    twin.__defaults__ = tuple(map(copied, function.__defaults__ or ()))
    twin.__kwdefaults__ = {k: copied(x) for k, x in (function.__kwdefaults__ or {}).items()}
    twin.__globals__.update({k: copied(x) for k, x in _globals(function).items()})
    for cell in function.__closure__ or ():
        if id(cell) in memo:
            memo[id(cell)].cell_contents = copied(cell.cell_contents)
