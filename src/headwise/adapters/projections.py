"""Reading and writing the four projections of a block's attention, its network and its norms."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from headwise.adapters.layouts import Layout
from headwise.adapters.modules import class_of, is_bare, is_norm
from headwise.adapters.runners import AttentionRunner, BlockRunner, branch
from headwise.arguments import real_array
from headwise.arrays import Array
from headwise.models.norms import Kind, Norm
from headwise.models.projections import paired_rows

WIDTHS = "head_dim", "head_size", "attention_head_size"  # an attention module's names for it
SCALES = "scaling", "scale"
SOFT_CAP = "attn_logit_softcapping"


@dataclass(frozen=True)
class Projections:
    arrays: list[Array]  # Q, K, V and O, each (out, in + 1), with the bias as its last column
    biased: list[bool]  # whether the module has room for each bias
    width: int  # of a head
    scale: float  # of the scores


def require_formula(runner: AttentionRunner, whole: nn.Module) -> None:
    """Name the step that takes a layer outside the attention formula, where its parts show one."""
    heads, layout, host = runner.heads(whole), runner.layout, runner.host
    if not host:
        return
    fresh = host.block.get_submodule(layout.heads_path)
    inner = " ".join(name for name, x in fresh.named_modules() if is_norm(x))
    names = " ".join([*dict(host.block.named_parameters()), *host.trial.kwargs])
    after = layout.after_attention if isinstance(runner, BlockRunner) else ()
    departures = {
        "has low-rank latent projections": "kv_a_proj" in names,
        "normalises each head's query and key (QK-norm)": re.search(r"\b(q|query)_?\w*norm", inner),
        "normalises inside its heads": inner,
        "passes its scores through a tanh (soft-capping)": vars(heads).get(SOFT_CAP),
        "adds a learned relative position bias to its scores": host.learned or "relative_" in names,
        "adds a bias by distance to its scores (ALiBi)": host.trial.kwargs.get("alibi") is not None,
        "turns its heads by tables that are rounded": runner.positions and runner.positions.rounded,
        "gives weight to attention sinks": "sinks" in names,
        "normalises its attention's output": any(is_norm(whole.get_submodule(x)) for x in after),
        "has other projections than Q, K, V and O": len(layout.projections) not in (2, 4),
    }
    if found := next((text for text, seen in departures.items() if seen), None):
        raise ValueError(f"This {host.name} {found}, which is outside the attention formula.")


def read_projections(runner: AttentionRunner, whole: nn.Module) -> Projections:
    """For a sublayer, O includes any gain on the attention's output."""
    layout, module, heads = runner.layout, runner.attention(whole), runner.heads(whole)
    if not runner.host:
        return _multihead(module)
    width = next(getattr(heads, name) for name in WIDTHS if hasattr(heads, name))
    *first, last = attrgetter(*layout.projections)(module)
    arrays = [_affine(x, module, runner.dim) for x in first]
    size = _inputs_of(
        runner.host.block.get_submodule(f"{layout.attention}.{layout.projections[-1]}")
    )
    if len(first) == 1:  # with grouped queries, K and V have fewer rows than Q
        rows = _fused_rows(layout, len(arrays[0]), width)
        arrays = np.split(arrays[0][rows], [size, (size + len(rows)) // 2])
    arrays[:2] = (x[_halved_rows(runner, len(x), width)] for x in arrays[:2])
    arrays.append(_affine(last, module, size) * _attention_gains(runner, whole))
    biased = [*map(_has_bias, first * (3 // len(first))), _has_bias(last)]
    scale = next((getattr(heads, name) for name in SCALES if hasattr(heads, name)), width**-0.5)
    return Projections(arrays, biased, width, scale)


def write_projections(runner: AttentionRunner, whole: nn.Module, new: Projections) -> None:
    layout, (*first, last) = runner.layout, new.arrays
    first[:2] = (x[np.argsort(_halved_rows(runner, len(x), new.width))] for x in first[:2])
    if len(layout.projections) == 2:
        fused = np.vstack(first)
        first = [fused[np.argsort(_fused_rows(layout, len(fused), new.width))]]
    last = _divided(last, _attention_gains(runner, whole))
    write_linears(runner.attention(whole), layout.projections, [*first, last])


def read_network(layout: Layout, block: nn.Module, dim: int) -> tuple[list[Array], list[bool]]:
    """The network's projections, as `Projections` holds the attention's, and which have biases."""
    if any("expert" in path for path in layout.network):
        raise ValueError("This block's network is a mixture of experts, and not one network.")
    try:
        *first, last = modules = [block.get_submodule(name) for name in layout.network]
    except (AttributeError, ValueError) as error:
        raise ValueError(f"This block's network is not its family's: {error}.") from None
    arrays, biased = [_affine(x, block, dim) for x in first], [*map(_has_bias, modules)]
    if len(arrays[0]) == 2 * (units := _inputs_of(last)):  # one matrix for the gates and the inputs
        arrays, biased = np.split(arrays[0], 2), [biased[0], *biased]
    return [*arrays, _affine(last, block, units) * _gains(block, layout.after_network, dim)], biased


def write_network(layout: Layout, block: nn.Module, arrays: list[Array]) -> None:
    *first, last = arrays
    first = first if len(arrays) == len(layout.network) else [np.vstack(first)]
    last = _divided(last, _gains(block, layout.after_network, len(last)))
    write_linears(block, layout.network, [*first, last])


def _attention_gains(runner: AttentionRunner, whole: nn.Module) -> Array | float:
    joined = isinstance(runner, BlockRunner)
    return _gains(whole, runner.layout.after_attention, runner.dim) if joined else 1.0


def _gains(block: nn.Module, paths: tuple[str, ...], dim: int) -> Array:
    """A column: by how much the block multiplies a branch's output."""
    ones = next(block.parameters()).new_ones(1, 1, dim)
    return real_array("A gain", branch(block, paths, ones).view(dim, 1))


def _divided(array: Array, gains: Array | float) -> Array:
    """What a gain of zero loses shows when the layer is read back."""
    return np.asarray(array / np.where(gains, gains, 1))


def _inputs_of(linear: Any) -> int:
    """Of a projection, which may be inside an adapter."""
    sizes = (getattr(x, "in_features", getattr(x, "nx", 0)) for x in linear.modules())
    return int(next(filter(None, sizes)))


def _halved_rows(runner: AttentionRunner, count: int, width: int) -> Array:
    """The rows of Q or K in the usual order, in which a rotary plane takes one of each half."""
    rows, angles = np.arange(count), runner.positions.angles if runner.positions else None
    if angles is None or not runner.layout.family.adjacent:
        return rows
    return rows.reshape(-1, width).take(np.argsort(paired_rows(width, len(angles))), 1).ravel()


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


def _fused_rows(layout: Layout, count: int, width: int) -> Array:
    """The rows of one matrix for Q, K and V, in that order."""
    rows = np.arange(count)
    return rows.reshape(-1, 3, width).swapaxes(0, 1).ravel() if layout.family.interleaved else rows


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


def read_norm(layout: Layout, block: nn.Module, path: str | None, dim: int) -> Norm:
    module: Any = block.get_submodule(path) if path else nn.Identity()
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if eps is None or not is_norm(module):
        raise ValueError(
            f"The block's norm, a {class_of(module).__name__}, cannot be read. It must be a "
            "LayerNorm or an RMSNorm with a fixed `eps`."
        )
    kind: Kind = "rms" if "RMS" in class_of(module).__name__ else "layer"
    gain, bias = getattr(module, "weight", None), getattr(module, "bias", None)
    found = Norm(kind, "before" if layout.pre_norm else "after", eps, gain, bias)
    gain = found.gain + layout.family.gain_offset
    return replace(found, gain=np.full(dim, gain), bias=np.full(dim, found.bias))


@torch.no_grad()
def write_norm(layout: Layout, block: nn.Module, path: str | None, new: Norm) -> None:
    """Its gain and bias. The eps is the config's, so another would not outlast saving."""
    module = block.get_submodule(path or "")
    for name, values in ("weight", new.gain - layout.family.gain_offset), ("bias", new.bias):
        if (parameter := getattr(module, name, None)) is not None:
            parameter.copy_(torch.tensor(values))
