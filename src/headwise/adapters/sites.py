"""A layer's site: the layout of its block, and what its model gives it beside the tokens."""

from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn

from headwise.adapters.layouts import Layout, layout_of, torch_layout
from headwise.adapters.modules import (
    attention_paths,
    forward_owner,
    is_attention,
    is_block,
    is_hugging_face,
    require_plain,
    unwrapped,
)
from headwise.adapters.positions import Positions

if TYPE_CHECKING:
    from headwise.adapters.hosts import Host
    from headwise.adapters.stacks import Stack


class Site(NamedTuple):
    """torch's own layers have a layout alone."""

    layout: Layout
    host: "Host | None" = None
    positions: Positions | None = None

    def given(self, x: Tensor) -> list[Tensor]:
        """The masks and tables for these tokens, unless they hold any of the model's weights."""
        if not self.host or self.host.learned:
            return []
        paths = "", self.layout.heads_path
        return [tensor for path in paths for tensor in self.host.call(path, x).tensors]


def site_of(module: nn.Module, at_zero: bool) -> Site | None:
    """For a block or its self-attention, if their code is torch's or transformers' own."""
    if not is_hugging_face(module):
        attention = module.get_submodule("self_attn") if is_block(module) else module
        owner = forward_owner(attention)  # torch has a quantizable one too
        known = owner.__name__ == "MultiheadAttention" and owner.__module__.startswith("torch.")
        return Site(torch_layout(module)) if known else None
    from headwise.adapters.stacks import place_of  # which imports transformers

    if is_attention(module):
        require_plain(module)
    if not (is_block(module) or is_attention(module)) or not (place := place_of(module)):
        return None
    block = place[0].blocks[place[1]]
    if not (site := site_at(*place, at_zero)):
        return None
    own = block if is_block(module) else block.get_submodule(site.layout.attention)
    # A stack that was rebuilt from the config holds a layer of the same class.
    held = unwrapped(module) in block.modules()
    same = unwrapped(own) is unwrapped(module) if held else type(own) is forward_owner(module)
    return site if same else None


def site_at(stack: "Stack", layer: int, at_zero: bool) -> Site | None:
    from headwise.adapters.hosts import Host

    if not (is_hugging_face(block := stack.blocks[layer]) and attention_paths(block)):
        return None
    host = Host(stack, layer, at_zero)
    layout = layout_of(host)
    parts = [(x, x.get_submodule(layout.attention)) for x in (block, host.block)]
    if any(forward_owner(ours) is not type(fresh) for ours, fresh in zip(*parts, strict=True)):
        return None
    return Site(layout, host, Positions(host, layout.heads_path))
