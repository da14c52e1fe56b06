"""What two models can be compared on, and how they differ in kind and in their norms."""

from dataclasses import replace

import numpy as np

from headwise.arrays import norm, relative
from headwise.models.base import Model, attention_of
from headwise.models.canonical import canonical, separation
from headwise.models.layer import Layer

STILL = 1e-12  # a head that distance changes by less, as rounding does, is not rotating


def comparable(a: Model, b: Model) -> tuple[Layer, Layer]:
    """Their layers, without what one of them leaves unknown or no answer can show."""
    x, y = attention_of(a), attention_of(b)
    names = " with ".join(repr(model).splitlines()[0] for model in (a, b))  # without caveats
    if a._format != b._format:
        raise TypeError(
            f"cannot compare {names}; a Transformer's heads are in .odd_part(), and a Block's in "
            ".attention"
        )
    if x.skip.shape != y.skip.shape:
        raise ValueError(f"cannot compare {names}: their dimensions or outputs differ")

    def known(layer: Layer) -> Layer:
        if x.at_position_zero or y.at_position_zero:
            layer = layer.at_distance(0)
        if x.of_block or y.of_block:
            layer = replace(layer, offset=np.zeros(layer.outputs))
        if layer.norm and layer.norm.where == "before" and not canonical(layer).heads:
            layer = replace(layer, norm=None)  # only heads see it
        return layer

    return known(x), known(y)


def differences(x: Layer, y: Layer, longest: int) -> tuple[str, ...]:
    """A sentence for each difference that no tolerance excuses."""
    found = []
    if _norm_kind(x) != _norm_kind(y):
        first, second = (layer.norm or "none" for layer in (x, y))
        found.append(f"The norms differ: A has {first}, and B has {second}.")
    if (rotates := _rotates(x, longest)) != _rotates(y, longest):
        first, second = ("A", "B") if rotates else ("B", "A")
        found.append(f"{first} has rotary positions, and {second} has none.")
    return tuple(found)


def norm_error(x: Layer, y: Layer) -> float:
    """The largest error in x's eps, gain and bias, relative to y's; inf for another kind."""
    if _norm_kind(x) != _norm_kind(y):
        return np.inf
    if not (x.norm and y.norm):
        return 0.0
    # Eps shows most on tokens near zero. A norm after then sees the offset, which masks it.
    masking = norm(y.offset) ** 2 / y.outputs if y.norm.where == "after" else 0
    gain, bias = norm(y.norm.gain), norm(y.norm.bias)
    return max(
        relative(abs(x.norm.eps - y.norm.eps), (y.norm.eps + masking) or x.norm.eps),
        relative(norm(x.norm.gain - y.norm.gain), gain),
        relative(norm(x.norm.bias - y.norm.bias), float(np.hypot(gain, bias))),
    )


def _norm_kind(layer: Layer) -> tuple[str, str] | None:
    return (layer.norm.kind, layer.norm.where) if layer.norm else None


def _rotates(layer: Layer, longest: int) -> bool:
    heads = canonical(layer, 0, longest).heads if layer.rotary else ()
    return any(separation(head, head.at_distance(0), longest) > STILL for head in heads)
