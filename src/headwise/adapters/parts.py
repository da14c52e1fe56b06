"""How to run the attention, the sublayer or the whole of a supported module."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.adapters.blocks import Block, block_of, is_unchanged, keep_last, position_axis
from headwise.adapters.families import (
    EVERY,
    LAST,
    Family,
    class_of,
    family_of,
    require_plain,
    token_dim,
)
from headwise.adapters.positions import Positions
from headwise.adapters.trial import agree, gap

Run = Callable[[Callable[[Any, Tensor], Any]], Any]  # calls a function on the copy and some tokens


class AttentionPart:
    """`part(module, x, at)` maps (batch, n, dim) to the outputs at LAST or EVERY position."""

    name = "attention"

    def __init__(self, attention: nn.Module, family: Family, at_zero: bool) -> None:
        require_plain(attention)
        self.family, self.dim = family, token_dim(attention)
        self.positions = Positions(attention, at_zero) if family.rotary else None

    def __call__(self, module: Any, x: Tensor, at: slice = LAST) -> Tensor:
        x, keywords = self.positions(x, at) if self.positions else (x, {})
        attention = self.attention(module)
        heads = getattr(attention, "self", attention)
        if at == EVERY and getattr(heads, "is_causal", False):
            causal = getattr(getattr(heads, "config", None), "is_causal", None) is not False
            window = self.positions.window if self.positions else None
            keywords["attention_mask"] = _host_mask(x, causal, window)
        if x.dtype == torch.float64 and getattr(attention, "reorder_and_upcast_attn", False):
            attention.reorder_and_upcast_attn = False  # GPT-2's same scores, but only in float32
        return self._forward(module, x, at, keywords)

    def attention(self, module: Any) -> Any:
        return module

    def finish_copy(self, copy: nn.Module, run: Run) -> None:
        """Confirm, on the finished copy, whatever this part assumes about the module."""
        if self.family.whole and not agree(*run(self.family.whole)):
            raise ValueError(
                "A hook or a patched `forward`, on this module or on its `output`, changes what "
                "it computes. Both are left out with the LayerNorm. Move the change to the "
                "module's `self` or `output.dense`."
            )

    def _forward(self, module: Any, x: Tensor, at: slice, keywords: dict[str, Any]) -> Tensor:
        return self.family.forward(module, x, at, **keywords)


class BlockPart(AttentionPart):
    name = "block"

    def __init__(self, module: nn.Module, block: Block, family: Family, at_zero: bool) -> None:
        self.block, self.norm_first = block, block.norm_first(module)
        super().__init__(self.attention(module), family, at_zero)

    def attention(self, module: Any) -> Any:
        return module.get_submodule(self.block.attention)

    def finish_copy(self, copy: nn.Module, run: Run) -> None:
        """Save most of the work: give the steps after the heads only the last position."""
        if not (self.norm_first and is_unchanged(copy)):
            return
        attention, expected = self.attention(copy), run(self)
        steps = [copy.get_submodule(self.block.network_norm)]
        steps += [attention.get_submodule(name) for name in self.family.projections[-1:]]
        hook = partial(keep_last, position_axis(attention))
        handles = [step.register_forward_pre_hook(hook) for step in steps]
        if not _close(expected, run(self)):
            for handle in handles:
                handle.remove()

    def _forward(self, module: Any, x: Tensor, at: slice, keywords: dict[str, Any]) -> Tensor:
        axis = position_axis(self.attention(module))
        if getattr(module, "chunk_size_feed_forward", 0):
            module.chunk_size_feed_forward = 0  # the same outputs, but chunks fit only some lengths
        output: Tensor = module(x.movedim(1, axis), *self.block.arguments, **keywords)
        return output.movedim(axis, 1)[:, at]


class SublayerPart(BlockPart):
    """The block's own attention and norm, joined by the residual."""

    name = "sublayer"

    def norm(self, module: Any) -> Any:
        return module.get_submodule(self.block.norm)

    def finish_copy(self, copy: nn.Module, run: Run) -> None:
        if not _close(*run(self._without_network)):
            raise ValueError(
                "This block does more than join its attention, its norm and its network. Look for "
                "a hook or a patched `forward` on the block, which the sublayer would leave out."
            )

    def _forward(self, module: Any, x: Tensor, at: slice, keywords: dict[str, Any]) -> Tensor:
        norm = self.norm(module)
        attend = partial(self.family.forward, self.attention(module), at=at, **keywords)
        if self.norm_first:
            return x[:, at] + attend(norm(x))
        output: Tensor = norm(x[:, at] + attend(x))
        return output

    def _without_network(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """The block's output while its network adds nothing, and the same from the sublayer."""
        found = self(module, x)
        if not self.norm_first:
            found = module.get_submodule(self.block.network_norm)(found)
        end = module.get_submodule(self.block.network_end)
        with end.register_forward_hook(lambda _, __, y: torch.zeros_like(y)):
            x, keywords = self.positions(x, LAST) if self.positions else (x, {})
            return super()._forward(module, x, LAST, keywords), found


class StackPart:
    """Consecutive blocks, which an `nn.ModuleList` holds."""

    def __init__(self, parts: list[AttentionPart]) -> None:
        self._parts, self.dim, self.positions = parts, parts[0].dim, parts[0].positions

    def __call__(self, module: Any, x: Tensor, at: slice = LAST) -> Tensor:
        for part, block in zip(self._parts, module, strict=True):
            x = part(block, x, EVERY)
        return x[:, at]

    def finish_copy(self, copy: nn.Module, run: Run) -> None:
        """Each block runs whole, so nothing is assumed of it."""


def _host_mask(x: Tensor, causal: bool, window: int | None) -> Tensor:
    """What the host adds to the scores. The last position needs none, as it sees every token."""
    places = torch.arange(n := x.shape[1], device=x.device)
    distances = places[:, None] - places
    hidden = (causal & (distances < 0)) | (distances.abs() >= (window or n))
    return x.new_zeros(1, 1, n, n).masked_fill(hidden, -torch.inf)


def _close(a: Tensor, b: Tensor) -> bool:
    """Whether two runs agree, whose sums were taken in different orders."""
    return agree(a, b, 64 * torch.finfo(a.dtype).eps * gap(a, 0 * a))


def choose(
    module: nn.Module, part: str | None, at_zero: bool
) -> tuple[nn.Module, AttentionPart | None]:
    """The module to copy, and how to run it if it is supported. `part=None` is all of it."""
    block = block_of(module)
    attention = module.get_submodule(block.attention) if block else module
    if not (family := family_of(attention)):
        return module, None
    if block and part != "attention":
        kind = SublayerPart if part == "sublayer" else BlockPart
        return module, kind(module, block, family, at_zero)
    if part not in (None, "attention"):
        raise ValueError(
            f"A {class_of(module).__name__} is the attention alone. For part={part!r}, pass the "
            "block that holds it."
        )
    return attention, AttentionPart(attention, family, at_zero)
