"""How to run the attention, the sublayer or the whole of a family's block."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from headwise.adapters.families import Family
from headwise.adapters.modules import class_of, family_of, is_bare, is_unchanged, require_plain
from headwise.adapters.positions import EVERY, LAST, Positions
from headwise.adapters.trial import agree, gap

OnCopy = Callable[[Callable[[Any, Tensor], Any]], Any]  # calls a function on the copy and tokens


class AttentionRunner:
    """`runner(module, x, at)` maps (batch, n, dim) to the outputs at LAST or EVERY position."""

    part = "attention"

    def __init__(self, module: nn.Module, family: Family, at_zero: bool) -> None:
        self.family = family
        require_plain(attention := self.attention(module))
        self.dim: int = getattr(attention, "embed_dim", 0) or self.heads(module).config.hidden_size
        self.positions = Positions(attention, family, at_zero) if family.rotary else None
        self._axis = int(getattr(attention, "batch_first", True))  # of a sequence's tokens

    def __call__(self, module: Any, x: Tensor, at: slice = LAST) -> Tensor:
        x, keywords = self.positions(x, at) if self.positions else (x, {})
        heads = self.heads(module)
        if at == EVERY and getattr(heads, "is_causal", False):
            causal = getattr(heads.config, "is_causal", None) is not False
            window = self.positions.window if self.positions else None
            keywords["attention_mask"] = _host_mask(x, causal, window)
        if x.dtype == torch.float64 and getattr(heads, "reorder_and_upcast_attn", False):
            heads.reorder_and_upcast_attn = False  # GPT-2's same scores, but only in float32
        return self._forward(module, x, at, keywords)

    def attention(self, module: Any) -> Any:
        return module

    def heads(self, module: Any) -> Any:
        return self.attention(module).get_submodule(self.family.heads)

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        """Confirm, on the finished copy, whatever this runner assumes about the module."""

        def both(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
            return module(x)[0], module.output.LayerNorm(self._attend(module, x, EVERY, {}) + x)

        if self.family.heads and not agree(*run(both)):
            raise ValueError(
                "A hook or a patched `forward`, on this module or on its `output`, changes what "
                "it computes. Both are left out with the LayerNorm. Move the change to the "
                "module's `self` or `output.dense`."
            )

    def _attend(self, module: Any, x: Tensor, at: slice, keywords: dict[str, Any]) -> Tensor:
        """Other positions are left out only where nothing was added that might look at them."""
        heads, y = self.heads(module), x.movedim(1, self._axis)
        if not self.family.projections:
            query = y.narrow(self._axis, -1, 1) if at == LAST and is_bare(heads) else y
            y = heads(query, y, y, need_weights=False)[0]
        else:
            y = heads(y, **keywords)[0]
        if self.family.heads:  # the module's own forward would add the residual and the norm
            last = self.attention(module).get_submodule(self.family.projections[-1])
            y = last(y[:, at] if is_bare(last) else y)
        output: Tensor = y.movedim(self._axis, 1)[:, at]
        return output

    _forward = _attend


class BlockRunner(AttentionRunner):
    part = "block"

    def attention(self, module: Any) -> Any:
        return module.get_submodule(self.family.attention)

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        """Save most of the work: give the steps after the heads only the last position."""
        if not (self.family.norm_first(copy) and is_unchanged(copy)):
            return
        expected, steps = run(self), [copy.get_submodule(self.family.network_norm)]
        steps += map(self.attention(copy).get_submodule, self.family.projections[-1:])
        for step in steps:
            step.register_forward_pre_hook(partial(_keep_last, self._axis))
        if not _close(expected, run(self)):
            drop_shortcut(copy)

    def _forward(self, module: Any, x: Tensor, at: slice, keywords: dict[str, Any]) -> Tensor:
        if getattr(module, "chunk_size_feed_forward", 0):
            module.chunk_size_feed_forward = 0  # the same outputs, but chunks fit only some lengths
        output: Tensor = module(x.movedim(1, self._axis), *self.family.arguments, **keywords)
        return output.movedim(self._axis, 1)[:, at]


class SublayerRunner(BlockRunner):
    """The block's own attention and norm, joined by the residual."""

    part = "sublayer"

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        if not _close(*run(self._without_network)):
            raise ValueError(
                "This block does more than join its attention, its norm and its network. Look for "
                "a hook or a patched `forward` on the block, which the sublayer would leave out."
            )

    def _forward(self, module: Any, x: Tensor, at: slice, keywords: dict[str, Any]) -> Tensor:
        norm = module.get_submodule(self.family.norm)
        if self.family.norm_first(module):
            return x[:, at] + self._attend(module, norm(x), at, keywords)
        output: Tensor = norm(x[:, at] + self._attend(module, x, at, keywords))
        return output

    def _without_network(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """The block's output while its network adds nothing, and the same from the sublayer."""
        found = self(module, x)
        if not self.family.norm_first(module):
            found = module.get_submodule(self.family.network_norm)(found)
        end = module.get_submodule(self.family.network_end)
        with end.register_forward_hook(lambda _, __, y: torch.zeros_like(y)):
            x, keywords = self.positions(x, LAST) if self.positions else (x, {})
            return super()._forward(module, x, LAST, keywords), found


class StackRunner:
    """Consecutive blocks, which an `nn.ModuleList` holds."""

    def __init__(self, runners: list[AttentionRunner]) -> None:
        self._runners, self.dim, self.positions = runners, runners[0].dim, runners[0].positions

    def __call__(self, module: Any, x: Tensor, at: slice = LAST) -> Tensor:
        for runner, block in zip(self._runners, module, strict=True):
            x = runner(block, x, EVERY)
        return x[:, at]

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        """Each block runs whole, so nothing is assumed of it."""


def choose(
    module: nn.Module, part: str | None, at_zero: bool
) -> tuple[nn.Module, AttentionRunner | None]:
    """The module to copy, and how to run it if it is supported. `part=None` is all of it."""
    block = family_of(module, "block")
    attention = module.get_submodule(block.attention) if block else module
    if not (family := family_of(attention, "attention")):
        return module, None
    if block and part != "attention":
        return module, (SublayerRunner if part == "sublayer" else BlockRunner)(
            module, block, at_zero
        )
    if part not in (None, "attention"):
        raise ValueError(
            f"A {class_of(module).__name__} is the attention alone. For part={part!r}, pass the "
            "block that holds it."
        )
    return attention, AttentionRunner(attention, family, at_zero)


def _keep_last(axis: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A pre-hook. The residual broadcasts the one position that is left, so the last is right."""
    return inputs[0].narrow(axis, -1, 1)


def drop_shortcut(module: nn.Module) -> None:
    for hooks in (part._forward_pre_hooks for part in module.modules()):
        for key in [key for key, x in hooks.items() if getattr(x, "func", None) is _keep_last]:
            del hooks[key]


def _host_mask(x: Tensor, causal: bool, window: int | None) -> Tensor:
    """What the host adds to the scores. The last position needs none, as it sees every token."""
    places = torch.arange(n := x.shape[1], device=x.device)
    distances = places[:, None] - places
    hidden = (causal & (distances < 0)) | (distances.abs() >= (window or n))
    return x.new_zeros(1, 1, n, n).masked_fill(hidden, -torch.inf)


def _close(a: Tensor, b: Tensor) -> bool:
    """Whether two runs agree, whose sums were taken in different orders."""
    return agree(a, b, 64 * torch.finfo(a.dtype).eps * gap(a, 0 * a))
