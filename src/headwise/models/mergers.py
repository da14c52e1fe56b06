"""Heads that only one of two models has: are they missing from the other, or merged there?"""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import norm, relative
from headwise.models.canonical import merge, separation
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import soft_inputs
from headwise.models.rotary import LONGEST

ALIKE = 0.1  # a merger changes the outputs by less than this much of dropping the head


@dataclass(frozen=True)
class Unmatched:
    """A head that only `model` ("a" or "b") has, and its relative RMS effect on the outputs.

    `share` is that effect relative to what the heads make, without the skip and the offset.

    If the other model has it merged with one more head of this one, `merged_with` is that head.
    The effect is then the merger's, and that head's match is judged on the two as one head.
    """

    model: str
    head: int
    effect: float
    merged_with: int | None = None
    share: float = 0.0


def unmatched_heads(
    name: str, layer: Layer, heads: dict[int, Head], partners: dict[int, Head], longest: int
) -> list[Unmatched]:
    """The `heads` that have no partner in the other model, and their effects.

    If a partner stands for several heads together, its match in `heads` becomes their merger.
    """
    layer = replace(layer, norm=None)  # heads are judged on the tokens that they see
    # Whether heads are alike must not turn on a skip or an offset that dwarfs them.
    bare = replace(layer, skip=0 * layer.skip, offset=0 * layer.offset)
    # Rotary heads may be alike at short distances alone.
    lengths = [3, min(longest, LONGEST) + 1] if layer.rotary else [3]

    def effect(on: Layer, group: list[Head], instead: list[Head], partner: Head | None) -> float:
        return max(_effect(on, group, instead, partner, length) for length in lengths)

    def joining(index: int, host: int) -> float:
        pair = [heads[host], heads[index]]
        mergers = _mergers(pair, layer.digits)
        return min(effect(bare, pair, [head], partners[host]) for head in mergers)

    dropped, guests = {}, {host: list[int]() for host in partners}
    for index in sorted(heads.keys() - partners.keys()):
        whole, share = (effect(on, [heads[index]], [], None) for on in (layer, bare))
        dropped[index] = Unmatched(name, index, whole, share=share)
        moved = {host: joining(index, host) for host in partners}
        if moved and min(moved.values()) <= ALIKE * share:
            guests[min(moved, key=moved.__getitem__)].append(index)

    merged: dict[int, Unmatched] = {}
    for host, indices in guests.items():
        if not indices:
            continue
        group, partner = [heads[i] for i in (host, *indices)], partners[host]
        together = min(_mergers(group, layer.digits), key=lambda head: separation(head, partner))
        near, alone = (norm(x.v.dense() - partner.v.dense()) for x in (together, heads[host]))
        if near < alone:  # or they are alike, but the partner does not carry their values
            heads[host] = together
            whole, share = (effect(on, group, [together], partner) for on in (layer, bare))
            merged |= {index: Unmatched(name, index, whole, host, share) for index in indices}
    return list((dropped | merged).values())


def _mergers(group: list[Head], digits: int | None) -> list[Head]:
    """Ways to make one head of a group: sum the values, and take the first or the mean scores.

    The mean is weighted by the values. If they are parallel, it is exact to first order.
    """
    first = merge(group, digits)
    if digits is not None or not first.v.norm or any(len(head.angles) for head in group):
        return [first]
    along = first.v.dense() / first.v.norm
    shares = [np.vdot(head.v.dense(), along) / first.v.norm for head in group]
    mean = np.tensordot(shares, [head.scoring() for head in group], 1)
    return [first, Head(Matrix(mean[:, :-1]), mean[:, -1], first.v)]


def _effect(
    layer: Layer, heads: list[Head], instead: list[Head], partner: Head | None, length: int
) -> float:
    """How far the outputs move if `heads` are replaced, where `partner` or they are soft."""

    def rounded(*group: Head) -> tuple[Head, ...]:
        return replace(layer, heads=group).rounded.heads

    (seen_by,) = rounded(partner or heads[0])
    # A lone head too faint for ordinary tokens is still judged on them.
    spread = 2.0 if partner else min(2.0, seen_by.strength or 1)
    X = soft_inputs(seen_by, max(768 // length, 16), length, spread, np.random.default_rng(0))
    before, after = (sum(head(X) for head in rounded(*group)) for group in (heads, instead))
    return relative(norm(np.subtract(before, after)), norm(layer.rounded(X)))
