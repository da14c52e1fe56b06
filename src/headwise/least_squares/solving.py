"""Small pieces of linear algebra in torch."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

Map = Callable[[Tensor], Tensor]

LARGE = 500_000  # entries of a matrix that repays the conversion of what it multiplies


def rough(matrix: Tensor) -> Tensor:
    """In the quickest type that can steer a search. With AMX, bfloat16 is five times as fast."""
    amx = hasattr(torch.cpu, "get_capabilities") and torch.cpu.get_capabilities().get("amx_bf16")
    return matrix.bfloat16() if amx and matrix.is_cpu and matrix.numel() > LARGE else matrix.float()


def unit(x: Tensor) -> Tensor:
    return normalize(x, dim=-1, eps=torch.finfo(x.dtype).tiny)


def with_one(Z: Tensor) -> Tensor:
    return pad(Z, (0, 1), value=1)


def solved(gram: Tensor, target: Tensor, ridge: float = 1e-12) -> Tensor:
    damped = gram + torch.diag_embed(ridge * gram.diagonal(0, -2, -1) + 1e-300)
    solution: Tensor = torch.linalg.solve(damped, target)
    return solution


def conjugate_gradients(
    matrix: Map, target: Tensor, conditioned: Map, steps: int, gain: float = 1e-2
) -> Tensor:
    """A separate system for each row, until every residual has fallen to the share `gain`."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).flatten(1).sum(1).view(-1, *[1] * (a.ndim - 1))

    x, rest, way = torch.zeros_like(target), target, conditioned(target)
    first = size = dot(rest, way)
    for _ in range(steps):
        if not (size > gain**2 * first).any():
            break
        length = (size / dot(way, bent := matrix(way))).nan_to_num(0, 0, 0)
        x, rest = x + length * way, rest - length * bent
        last, size = size, dot(rest, scaled := conditioned(rest))
        way = scaled + (size / last).nan_to_num(0, 0, 0) * way
    return x
