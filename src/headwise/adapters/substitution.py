"""Putting a recovered layer back into its Hugging Face model."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from headwise.adapters.pretrained import block_path, require_layer, require_supported
from headwise.adapters.weights import confirmed_layer, layer_of
from headwise.arguments import tolerance, whole
from headwise.arrays import Array, norm, relative
from headwise.extras import require
from headwise.models.agreement import PROMISE
from headwise.models.attention import Attention, unwrap
from headwise.models.base import Model
from headwise.models.canonical import separation
from headwise.models.factors import Shape, arranged, to_projections
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.models.rotary import LONGEST

if TYPE_CHECKING:
    import torch

    from headwise.adapters.parts import AttentionPart
    from headwise.adapters.projections import Projections

Host = TypeVar("Host", bound="torch.nn.Module")

CHANGE = 1e-2  # the least that is allowed: real layers come back from float32 to within 3e-3
QUIET = 1e-4  # the mean square of the smallest tokens on which a norm's eps is judged


class Result(Protocol):
    @property
    def model(self) -> Model: ...


def substitute(
    model: Host, recovered: Attention | Result, layer: int = 0, *, tol: float | None = None
) -> Host:
    """A copy of a Hugging Face model, with `recovered` written into one layer's own projections.

    `recovered` is an `Attention` or a `Recovery`. If it has a norm it stands for the sublayer. A
    `ValueError` says so if the host's shapes would change it by more than `tol`. None allows 1%,
    or ten times a `Recovery`'s uncertainty if that is more.
    """
    require("transformers", "torch")
    from transformers import PreTrainedModel

    from headwise.adapters.blocks import block_of
    from headwise.adapters.copies import Copy
    from headwise.adapters.parts import choose

    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a Hugging Face model, not {type(model).__name__}")
    found, name = unwrap(getattr(recovered, "model", recovered)).rounded, type(model).__name__
    known = PROMISE * np.max(getattr(recovered, "uncertainty", 0), initial=0)
    tol = max(CHANGE, np.nan_to_num(known, posinf=0)) if tol is None else tolerance(tol)
    longest = min(getattr(recovered, "checked_length", 0) or LONGEST + 1, found.max_length) - 1
    require_supported(name, model.config.model_type)
    require_layer(name, model.config, index := whole("layer", layer, 0))
    path = block_path(model.config.model_type, index)
    twin: Any = Copy(model).module
    block = dict(twin.base_model.named_modules()).get(path)
    if block is None or not block_of(block):
        raise ValueError(f"This {name} has no block of its family's own class at `{path}`.")
    module, part = choose(block, "sublayer" if found.norm else "attention", at_zero=False)
    assert part
    wanted, layout = _write(found, module, part, int(longest))
    _require_same(wanted, confirmed_layer(module, part), int(longest), tol, layout)
    result: Host = twin
    return result


def _write(found: Layer, module: Any, part: AttentionPart, longest: int) -> tuple[Layer, str]:
    """Gives `found` with its heads in the host's order, and the host's layout in words."""
    from headwise.adapters.blocks import read_norm, write_norm
    from headwise.adapters.parts import SublayerPart
    from headwise.adapters.projections import read_projections, write_projections

    own, old = layer_of(module, part), read_projections(part.family, part.attention(module))
    _require_kind(found, own, old)
    angles = part.positions.angles if part.positions else None
    shape = Shape(len(old.arrays[0]) // len(old.arrays[1]), old.width, angles)
    wanted = arranged(found, own, shape)
    Q, K, V, out = to_projections(wanted, shape, longest)
    Q /= old.scale * (part.positions.gains(len(Q), old.width) if part.positions else 1)
    if not old.biased[3]:  # the values' bias can give the offset instead
        columns = out[:, :-1].reshape(len(out), -1, shape.group, old.width).sum(axis=2)
        V[:, -1] = np.linalg.lstsq(columns.reshape(len(out), -1), out[:, -1])[0]
    if isinstance(part, SublayerPart) and found.norm and found.norm.where == "after":
        write_norm(part.norm(module), found.norm)
    elif isinstance(
        part, SublayerPart
    ):  # the host's norm stays, but a gain of zero would be a loss
        gained = read_norm(part.norm(module), True, found.dim)
        write_norm(
            part.norm(module), gained := replace(gained, gain=gained.gain + (gained.gain == 0))
        )
        Q, K, V = map(_behind, [gained] * 3, (Q, K, V), old.biased)
        if np.trace(found.skip) < found.dim / 2:  # it was recovered without the residual
            wanted = replace(wanted, skip=found.skip + np.eye(found.dim))
    write_projections(part.family, part.attention(module), replace(old, arrays=[Q, K, V, out]))
    layout = f"The host's heads have a width of {old.width}"
    layout += f", and {shape.group} of them share their keys and values" * (shape.group > 1)
    layout += ". It turns them by its own rotary angles" * (angles is not None)
    return wanted, layout + ". It lacks biases in some projections" * (not all(old.biased))


def _behind(gained: Norm, array: Array, biased: bool) -> Array:
    """A projection of plain normalised tokens, as one of this norm's output."""
    weight = array[:, :-1] / gained.gain
    bias = array[:, -1] - weight @ gained.bias
    # The mean that a LayerNorm's own bias gives its output can stand in for a missing bias.
    if not biased and gained.kind == "layer" and (shift := np.sum(gained.bias / gained.gain)):
        weight += np.outer(bias / shift, 1 / gained.gain)
    return np.column_stack([weight, bias])


def _require_kind(found: Layer, own: Layer, projections: Projections) -> None:
    if found.skip.shape != own.skip.shape:
        raise ValueError(
            f"The host's tokens and outputs have {own.dim} entries, but the recovered model maps "
            f"{found.dim} to {found.outputs}. Recover the layer's whole output, with no read-out."
        )
    if own.rotary and found.heads and not found.rotary:
        raise ValueError(
            "The host has rotary positions, and the recovered model has none, so it holds at "
            'position 0 at most. Recover the layer without positions="zero".'
        )
    if not own.rotary and (found.rotary or found.at_position_zero):
        raise ValueError("The recovered layer has rotary positions, and the host has none.")
    if len(found.heads) > len(own.heads):
        raise ValueError(
            f"The recovered model has {len(found.heads)} heads, and the host {len(own.heads)}."
        )
    if (a := found.norm) and (b := own.norm) and (a.kind, a.where) != (b.kind, b.where):
        raise ValueError(f"The recovered model has the norm {a}, and the host has {b}.")
    if found.of_block and (own.offset.any() or any(projections.biased[2:])):
        raise ValueError(
            "A model recovered from a whole block lacks the attention's constant offset, and the "
            'biases of this host give it one. Recover the layer with part="sublayer".'
        )


def _require_same(wanted: Layer, written: Layer, longest: int, tol: float, layout: str) -> None:
    """Each head counts by its share of the values, and faint scores by their own size."""
    pairs = list(zip(wanted.heads, written.heads, strict=True))
    size = max(head.v.norm for head in wanted.heads)
    scores = (separation(a, b, longest) * min(a.strength or 1, 1) * a.v.norm for a, b in pairs)
    changes = {
        "a head's scores": relative(max(scores), size),
        "a head's values": relative(max(norm(a.v.dense() - b.v.dense()) for a, b in pairs), size),
        "its skip": relative(norm(wanted.skip - written.skip), size),
        "its offset": relative(norm(wanted.offset - written.offset), size + norm(wanted.offset)),
    }
    if (a := wanted.norm) and (b := written.norm):
        quietest = QUIET + np.mean(written.offset**2) * (b.where == "after")
        changes["its norm's eps"] = abs(a.eps - b.eps) / (b.eps + quietest)
        changes["its norm's bias"] = relative(norm(a.bias - b.bias), norm(a.gain))
    name = max(changes, key=changes.__getitem__)
    if not changes[name] <= tol:
        raise ValueError(
            f"The recovered model does not fit the host: {name} would change by "
            f"{changes[name]:.1e}, and tol is {tol:.1e}. {layout}."
        )
