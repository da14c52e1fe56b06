"""The activations in torch, each with its first two derivatives."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, relu, silu

Curve = Callable[[Tensor], Tensor]


def _with_slopes(curve: Curve, backward: Callable[..., Tensor]) -> tuple[Curve, Curve, Curve]:
    """torch's own backward pass is one fast kernel. The second derivative only steers a search."""

    def slope(t: Tensor) -> Tensor:
        return backward(t.new_ones(()).expand_as(t), t)

    return curve, slope, lambda t: (slope(t + 0.05) - slope(t - 0.05)) * 10


_aten = torch.ops.aten
CURVES = {
    "gelu": _with_slopes(gelu, _aten.gelu_backward),
    "gelu_tanh": _with_slopes(
        partial(gelu, approximate="tanh"), partial(_aten.gelu_backward, approximate="tanh")
    ),
    "silu": _with_slopes(silu, _aten.silu_backward),
    "relu": _with_slopes(relu, partial(_aten.threshold_backward, threshold=0)),
}
# A step has no slope to follow, but a sharp GELU comes close to it.
SMOOTH = CURVES | {"relu": CURVES["gelu"]}
