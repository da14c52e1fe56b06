"""Reading and writing the four projections of a family's attention, and its norm."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from headwise.adapters.families import Family
from headwise.adapters.modules import class_of, is_bare
from headwise.adapters.runners import AttentionRunner
from headwise.arguments import real_array
from headwise.arrays import Array
from headwise.models.norms import Kind, Norm


@dataclass(frozen=True)
class Projections:
    arrays: list[Array]  # Q, K, V and O, each (out, in + 1), with the bias as its last column
    biased: list[bool]  # whether the module has room for each bias
    width: int  # of a head
    scale: float  # of the scores


def read_projections(runner: AttentionRunner, whole: nn.Module) -> Projections:
    family, module, heads = runner.family, runner.attention(whole), runner.heads(whole)
    if not family.projections:
        return _multihead(module)
    width = getattr(heads, family.width)
    *first, last = attrgetter(*family.projections)(module)
    arrays = [_affine(x, module, runner.dim) for x in first]
    if len(first) == 1:
        arrays = np.split(arrays[0][_fused_rows(family, len(arrays[0]), width)], 3)
    arrays.append(_affine(last, module, len(arrays[0])))
    biased = [*map(_has_bias, first * (3 // len(first))), _has_bias(last)]
    return Projections(arrays, biased, width, heads.scaling)


def write_projections(family: Family, module: nn.Module, new: Projections) -> None:
    *first, last = new.arrays
    if len(family.projections) == 2:
        fused = np.vstack(first)
        first = [fused[np.argsort(_fused_rows(family, len(fused), new.width))]]
    write_linears(module, family.projections, [*first, last])


def read_network(family: Family, block: nn.Module, dim: int) -> tuple[list[Array], list[bool]]:
    """The network's projections, as `Projections` holds the attention's, and which have biases."""
    try:
        *first, last = modules = [block.get_submodule(name) for name in family.network]
    except AttributeError as error:
        raise ValueError(f"This block's network is not its family's: {error}.") from None
    arrays = [_affine(x, block, dim) for x in first]
    return [*arrays, _affine(last, block, len(arrays[0]))], [*map(_has_bias, modules)]


def write_linears(module: nn.Module, names: Sequence[str], arrays: list[Array]) -> None:
    """New modules take the old ones' places, and so drop their adapters, hooks and ties."""
    for name, array in zip(names, arrays, strict=True):
        module.set_submodule(name, _linear(array, module.get_submodule(name)))


def _linear(array: Array, old: nn.Module) -> nn.Module:
    from transformers.pytorch_utils import Conv1D

    like, weight = next(old.parameters()), array[:, :-1]

    def parameter(values: Array) -> nn.Parameter:
        return nn.Parameter(torch.tensor(values.copy()).to(like), like.requires_grad)

    new: Any
    with torch.device("meta"):
        if any(isinstance(part, Conv1D) for part in old.modules()):
            new, weight = Conv1D(*weight.shape), weight.T  # type: ignore[no-untyped-call]
        else:
            new = nn.Linear(weight.shape[1], len(weight), _has_bias(old))
    new.weight = parameter(weight)
    if _has_bias(old):
        new.bias = parameter(array[:, -1])
    return cast(nn.Module, new.train(old.training))


def _has_bias(linear: nn.Module) -> bool:
    return any("bias" in name for name, _ in linear.named_parameters())


def _fused_rows(family: Family, count: int, width: int) -> Array:
    """The rows of one matrix for Q, K and V, in that order."""
    rows = np.arange(count)
    return rows.reshape(-1, 3, width).swapaxes(0, 1).ravel() if family.interleaved else rows


def _affine(linear: Any, module: nn.Module, inputs: int) -> Array:
    """What a projection computes, taking it to be affine."""
    if is_bare(linear):
        # transformers' Conv1D stores its weight as (in, out).
        return _joined(linear.weight if type(linear) is nn.Linear else linear.weight.T, linear.bias)
    like = next(module.parameters())
    points = torch.eye(inputs + 1, inputs, dtype=like.dtype, device=like.device)  # the last is 0
    outputs = linear(points[None])[0]
    return _joined((outputs[:-1] - outputs[-1]).T, outputs[-1])


def _joined(weight: Tensor, bias: Tensor | None) -> Array:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return real_array("A projection", torch.column_stack([weight, bias]))


def _multihead(module: Any) -> Projections:
    if hasattr(module, "linear_Q"):  # torch's quantizable layer never uses its `in_proj_weight`
        linears = module.linear_Q, module.linear_K, module.linear_V, module.out_proj
        arrays = [_affine(x, module, module.embed_dim) for x in linears]
    else:  # this one never calls `out_proj`, so the hooks there have no effect
        arrays = np.split(_joined(module.in_proj_weight, module.in_proj_bias), 3)
        arrays.append(_joined(module.out_proj.weight, module.out_proj.bias))
    biased = [module.out_proj.bias is not None] * 4
    return Projections(arrays, biased, module.head_dim, module.head_dim**-0.5)


def read_norm(module: Any, first: bool, dim: int) -> Norm:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    name = class_of(module).__name__
    if eps is None or not name.endswith(("LayerNorm", "RMSNorm")):
        raise ValueError(
            f"The block's norm, a {name}, cannot be read. It must be a LayerNorm or an RMSNorm "
            "with a fixed `eps`."
        )
    kind: Kind = "rms" if name.endswith("RMSNorm") else "layer"
    gain, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    found = Norm(kind, "before" if first else "after", eps, gain, bias)
    return replace(found, gain=np.full(dim, found.gain), bias=np.full(dim, found.bias))


@torch.no_grad()
def write_norm(module: Any, new: Norm) -> None:
    """Its gain and bias. The eps is the config's, so another would not outlast saving."""
    for name, values in ("weight", new.gain), ("bias", new.bias):
        if (parameter := getattr(module, name, None)) is not None:
            parameter.copy_(torch.tensor(values))
