"""Putting a recovered layer back into its Hugging Face model."""

from collections.abc import Sized
from dataclasses import replace
from typing import Any

import numpy as np
from transformers import PreTrainedModel

from headwise.adapters.copies import Copy
from headwise.adapters.projections import (
    Projections,
    read_network,
    read_norm,
    read_projections,
    write_network,
    write_norm,
    write_projections,
)
from headwise.adapters.runners import AttentionRunner
from headwise.adapters.sites import Site, site_at
from headwise.adapters.stacks import chosen_stack
from headwise.adapters.weights import block_of, confirmed_layer, layer_of, reading_runner
from headwise.arguments import tolerance, whole
from headwise.arrays import Array, norm, relative
from headwise.models.attention import unwrap
from headwise.models.block import Block
from headwise.models.canonical import separation
from headwise.models.factors import Shape, arranged, to_projections
from headwise.models.feed_forward import FeedForward, after_norm, with_activation
from headwise.models.layer import Layer
from headwise.models.norms import Norm
from headwise.models.rotary import LONGEST
from headwise.models.sphere import Sphere
from headwise.models.unit_matching import network_differences

CHANGES = 1e-2, 0.3  # allowed by default: past a real layer's error in float32, and in any type
QUIET = 1e-4  # the mean square of the smallest tokens on which a norm's eps is judged


def substituted(
    model: Any, recovered: object, layer: int, tol: float | None, tower: str | None
) -> Any:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"expected a Hugging Face model, not {type(model).__name__}")
    given, name = getattr(recovered, "model", recovered), type(model).__name__
    found = (given._attention() if isinstance(given, Block) else unwrap(given)).rounded
    known = np.max(getattr(recovered, "uncertainty", 0), initial=0)
    tol = float(np.clip(known, *CHANGES)) if tol is None else tolerance(tol)
    longest = int(min(getattr(recovered, "checked_length", 0) or LONGEST + 1, found.max_length)) - 1
    twin: Any = Copy(model).module
    stack = chosen_stack(name, twin, tower, index := whole("layer", layer, 0))
    site, block = site_at(stack, index, at_zero=False), stack.blocks[index]
    if not site or list(stack.blocks).count(block) > 1:
        raise ValueError(f"Layer {index} of this {name} is of another class, or is used twice.")
    module, runner = reading_runner(block, "sublayer" if found.norm else "attention", site)
    moved = _misplaced_offset(given, block, site) if isinstance(given, Block) else 0
    found = replace(found, offset=found.offset + moved)
    wanted, layout = _write(found, module, runner, longest)
    written = confirmed_layer(module, runner)
    # A block is known as a function, and its heads may ignore the distances at which they change.
    seen = _output_change(wanted, written, longest + 1) if isinstance(given, Block) else np.inf
    _require_same(wanted, written, longest, tol, layout, seen)
    if isinstance(given, Block):
        _write_network(given, moved, module, site, tol)
    return twin


def _misplaced_offset(found: Block, block: Any, site: Site) -> Array | float:
    """The part of the network's offset that must be the attention's, in a host with no bias there.

    Answers do not show to which of them it belongs.
    """
    network, parallel = found._wired_network()
    if read_network(site.layout, block, found.dim)[1][-1]:
        return 0.0
    return network.offset - (0 if parallel else network.norm.centred(network.offset))


def _write_network(found: Block, moved: Array | float, block: Any, site: Site, tol: float) -> None:
    """Units that the host has to spare become zero."""
    network, parallel = found._wired_network()
    layout = site.layout
    (*own, _), biased = read_network(layout, block, found.dim)
    if (spare := len(own[0]) - network.units) < 0 or len(own) != len(network._weights()):
        raise ValueError(
            f"The recovered network has {network.units:,} units, {_gates(network._weights())}, and "
            f"the host's has {len(own[0]):,}, {_gates(own)}."
        )
    gained = _without_zeros(read_norm(layout, block, layout.network_norm, found.dim))
    write_norm(layout, block, layout.network_norm, gained)

    def written(network: FeedForward) -> Block:
        weights = np.pad(network._weights(), [(0, 0), (0, spare), (0, 0)])
        outputs = np.pad(network.outputs.T, [(0, 0), (0, spare)])
        outputs = np.column_stack([outputs, network.offset - moved])
        write_network(layout, block, [*map(_behind, [gained] * 2, weights, biased), outputs])
        return block_of(block, site)

    host = written(network)  # the host's old weights may not show its activation
    if differences := network_differences((network, parallel), host._wired_network()):
        raise ValueError(
            f"The recovered block, A, does not fit the host, B. {' '.join(differences)}"
        )
    if host.network.activation != network.activation:
        host = written(with_activation(network, host.network.activation))
    sphere = Sphere(found.dim, gained.kind == "layer", np.random.default_rng(0))
    Z = sphere.aimed(network._weights()[0], network.units)
    wanted, got = (after_norm(x._wired_network()[0], Z) for x in (found, host))
    eps = gained.eps
    changes = {
        "its network's outputs": relative(norm(got - wanted), norm(wanted)),
        "its second norm's eps": abs(network.norm.eps - eps) / (eps + QUIET),
    }
    _require_small(changes, tol)


def _gates(weights: Sized) -> str:
    return "with gates" if len(weights) > 1 else "without gates"


def _without_zeros(gained: Norm) -> Norm:
    """The host's norm stays, but a gain of zero would be a loss."""
    return replace(gained, gain=gained.gain + (gained.gain == 0))


def _write(found: Layer, module: Any, runner: AttentionRunner, longest: int) -> tuple[Layer, str]:
    """Gives `found` with its heads in the host's order, and the host's layout in words."""
    own, old, positions = (
        layer_of(module, runner),
        read_projections(runner, module),
        runner.positions,
    )
    _require_kind(found, own, old)
    angles = positions.angles if positions else None
    shape = Shape(len(old.arrays[0]) // len(old.arrays[1]), old.width, angles)
    wanted = arranged(found, own, shape)
    Q, K, V, out = to_projections(wanted, shape, longest)
    Q /= old.scale * (positions.gains(len(Q), old.width) if positions else 1)
    if not old.biased[3]:  # the values' bias can give the offset instead
        columns = out[:, :-1].reshape(len(out), -1, shape.group, old.width).sum(axis=2)
        V[:, -1] = np.linalg.lstsq(columns.reshape(len(out), -1), out[:, -1])[0]
    if new := found.norm:
        if new.where == "before":
            new = _without_zeros(read_norm(runner.layout, module, runner.layout.norm, found.dim))
            Q, K, V = map(_behind, [new] * 3, (Q, K, V), old.biased)
            if np.trace(found.skip) < found.dim / 2:  # it was recovered without the residual
                wanted = replace(wanted, skip=found.skip + np.eye(found.dim))
        write_norm(runner.layout, module, runner.layout.norm, new)
    write_projections(runner, module, replace(old, arrays=[Q, K, V, out]))
    layout = f"The host's heads have a width of {old.width}"
    layout += f", and {shape.group} of them share their keys and values" * (shape.group > 1)
    layout += ". It turns them by its own rotary angles" * (angles is not None)
    return wanted, layout + ". It lacks biases in some projections" * (not all(old.biased))


def _behind(gained: Norm, array: Array, biased: bool) -> Array:
    """A projection of plain normalised tokens, as one of this norm's output."""
    weight, ones = array[:, :-1] / gained.gain, 1 / gained.gain
    # A LayerNorm leaves the direction `ones` free. It can stand in for a missing bias, and else
    # keeps the weights small where a gain is.
    if gained.kind == "layer" and not biased and (shift := ones @ gained.bias):
        weight += np.outer((array[:, -1] - weight @ gained.bias) / shift, ones)
    elif gained.kind == "layer":
        weight -= np.outer(weight @ ones / (ones @ ones), ones)
    return np.column_stack([weight, array[:, -1] - weight @ gained.bias])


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
    if found.norm and not own.norm:
        raise ValueError(f"The recovered model has the norm {found.norm}, and the host has none.")
    if found.max_length not in (np.inf, own.max_length):
        raise ValueError(
            f"The recovered layer has a sliding window, or changes its angles, past "
            f"{found.max_length:,} tokens, and the host's does not."
        )
    if found.of_block and (own.offset.any() or any(projections.biased[2:])):
        raise ValueError(
            "A model recovered from a whole block lacks the attention's constant offset, and the "
            'biases of this host give it one. Recover the layer with part="sublayer".'
        )


def _output_change(wanted: Layer, written: Layer, length: int) -> float:
    """In what the heads give, on ordinary sequences of this length."""
    X = np.random.default_rng(0).standard_normal((32, int(min(length, LONGEST + 1)), wanted.dim))
    a, b = (np.sum([head(X) for head in layer.heads], axis=0) for layer in (wanted, written))
    return relative(norm(a - b), norm(a))


def _require_same(
    wanted: Layer, written: Layer, longest: int, tol: float, layout: str, seen: float
) -> None:
    """Each head counts by its share of the values, and faint scores by their own size.

    The scores count for no more than `seen`.
    """
    pairs = list(zip(wanted.heads, written.heads, strict=True))
    size = max(head.v.norm for head in wanted.heads)
    scores = (separation(a, b, longest) * min(a.strength or 1, 1) * a.v.norm for a, b in pairs)
    shaped = {
        "a head's scores": min(relative(max(scores), size), seen),
        "a head's values": relative(max(norm(a.v.dense() - b.v.dense()) for a, b in pairs), size),
        "its offset": relative(norm(wanted.offset - written.offset), size + norm(wanted.offset)),
    }
    changes = shaped | {"its skip": relative(norm(wanted.skip - written.skip), size)}
    if (a := wanted.norm) and (b := written.norm):
        quietest = QUIET + np.mean(written.offset**2) * (b.where == "after")
        changes["its norm's eps"] = abs(a.eps - b.eps) / (b.eps + quietest)
        changes["its norm's bias"] = relative(norm(a.bias - b.bias), norm(a.gain))
    _require_small(changes, tol, dict.fromkeys(shaped, f" {layout}."))


def _require_small(
    changes: dict[str, float], tol: float, notes: dict[str, str] | None = None
) -> None:
    name = max(changes, key=changes.__getitem__)
    if not changes[name] <= tol:
        raise ValueError(
            f"The recovered model does not fit the host: {name} would change by "
            f"{changes[name]:.1e}, and tol is {tol:.1e}.{(notes or {}).get(name, '')}"
        )
