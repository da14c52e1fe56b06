"""A torch module's architecture with none of its weights, for imitation to train."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from headwise.adapters.copies import Copy
from headwise.adapters.settings import plain_settings
from headwise.adapters.torch import TorchOracle
from headwise.adapters.weights import layers_in
from headwise.arrays import Array
from headwise.models.attention import Attention

MASKED = -1e4  # a score that is lowered by this much is hidden


@dataclass(frozen=True)
class Blank:
    """`forward` maps (batch, n, dim) to (batch, n or 1, k), and reads no weights but `weights`."""

    forward: Callable[[Tensor], Tensor]
    weights: list[tuple[str, Tensor]]  # with their names, where they have any
    layers: Callable[[], list[Attention]]  # the attention that it holds now, where that can be read
    parameters: int
    # Those that short sequences reach. None if an erased tensor may have been the architecture's.
    active: int | None


@torch.inference_mode(False)
@torch.enable_grad()
def blank_of(oracle: TorchOracle, device: torch.device, X: Array) -> Blank | None:
    """None unless a trial on X shows that every weight was erased, and that they can be trained.

    The oracle must be one from `every_position`.
    """
    dtype = torch.promote_types(oracle._asked or oracle._own, torch.float32)
    copied = Copy(oracle._module)
    copied.prepare(dtype, device)
    module, names = copied.module, _names(copied.module)
    fixed = [x for x in copied.tensors if not isinstance(x, nn.Parameter) and _is_pattern(x)]
    erased = [x for x in copied.tensors if not any(x is y for y in fixed)]
    readout = None
    if oracle._readout is not None:
        erased.append(readout := torch.zeros(len(oracle._readout), 1, dtype=dtype, device=device))
    weights, generator = [], torch.Generator(device).manual_seed(0)
    for tensor in erased:
        name = names.get(id(tensor), "")
        tensor.data = torch.full_like(tensor, name.endswith("running_var"))
        if "running_" in name:  # a batch norm takes no gradient there, and its gain stands in
            fixed.append(tensor)
        elif tensor.is_floating_point():
            tensor.data.uniform_(0.1, 0.2, generator=generator)  # so that gradients get through
            weights.append((name, tensor.requires_grad_()))

    def forward(x: Tensor) -> Tensor:
        with plain_settings(device, dtype, copied.compiled):
            y = oracle._forward(module, x.to(dtype))
        return y if readout is None else y @ readout

    def layers() -> list[Attention]:
        return layers_in(oracle, module, None if readout is None else readout.detach()[:, 0])

    x = torch.tensor(X, device=device)
    try:
        # Masks and rotary tables are the architecture's, unless they hold learned weights.
        sites = oracle.runner.sites if oracle.runner else []
        given = [tensor for site in sites for tensor in site.given(x.to(dtype))]
        with _Reads([x, *given, *fixed, *(tensor for _, tensor in weights)]) as reads:
            output = forward(x)
        output.sin().sum().backward()  # type: ignore[no-untyped-call]
    except Exception:  # as from a quantised part, or a step that goes through NumPy
        return None
    used = [(name, tensor) for name, tensor in weights if tensor.grad is not None]
    if reads.foreign or not used:
        return None
    declared: list[Tensor] = [x for _, x in used if isinstance(x, nn.Parameter)]
    active = sum(int(x.grad.count_nonzero()) for x in declared if x.grad is not None)
    plain = len(declared) + (readout is not None) == len(used)
    count = sum(x.numel() for x in declared or [x for _, x in used])
    return Blank(forward, used, layers, count, active if plain else None)


def _names(module: nn.Module) -> dict[int, str]:
    loose = [pair for part in module.modules() for pair in vars(part).items()]
    return {
        id(x): name for name, x in (*loose, *module.named_buffers(), *module.named_parameters())
    }


def _is_pattern(tensor: Tensor) -> bool:
    """Whether a tensor is a mask by distance, or positions, or their angles or sinusoids."""
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_complex():
        return False
    x = tensor.detach().squeeze().cpu().double()
    if x.ndim == 2:
        two_valued = ((x == 0) | (x == 1) | (x <= MASKED)).all() and x.min() < x.max()
        return (bool(two_valued) and torch.equal(x[1:, 1:], x[:-1, :-1])) or _are_waves(x)
    if x.ndim != 1 or len(x) < 3:
        return False
    ratios = x[1:] / x[:-1]
    geometric = x[0] == 1 and 0 < ratios[0] < 0.99 and ratios.allclose(ratios[0], rtol=1e-2)
    return bool(geometric or (x.diff() == 1).all())


def _are_waves(x: Tensor) -> bool:
    """Whether each column is a sinusoid of height 1, which obeys x[t+1] + x[t−1] = c·x[t]."""
    if len(x) < 8 or x.abs().max() != 1:
        return False
    middle, sums = x[1:-1], x[2:] + x[:-2]
    c = (sums * middle).sum(0) / middle.square().sum(0)
    return sums.allclose(c * middle, atol=2e-2)  # bfloat16's rounding


class _Reads(TorchDispatchMode):
    """Notes whether any step reads a tensor that is not `known`, and that no earlier step made.

    That finds weights which a copy cannot reach: in a global, a class, an array or a list.
    """

    def __init__(self, known: list[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # The tensors are kept alive, so that no other can take an address over.
        self._known = {_address(x): x for x in known}
        self.foreign = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # torch.tensor(1e-5) is a number of the architecture's, as 1e-5 itself would be.
        number = func is torch.ops.aten.lift_fresh.default and args[0].ndim == 0
        for x in tree_leaves((args, kwargs)):
            unknown = isinstance(x, Tensor) and _address(x) not in self._known
            packed = isinstance(x, torch.ScriptObject)
            self.foreign |= packed or (unknown and not (number or _is_pattern(x)))
        result = func(*args, **kwargs or {})
        self._known |= {_address(x): x for x in tree_leaves(result) if isinstance(x, Tensor)}
        return result


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
