"""How to run the attention, the sublayer or the whole of a block."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from headwise.adapters.modules import (
    attention_paths,
    class_of,
    is_bare,
    is_block,
    is_unchanged,
    require_plain,
)
from headwise.adapters.positions import EVERY, LAST
from headwise.adapters.settings import first
from headwise.adapters.sites import Site
from headwise.adapters.trial import agree, gap

OnCopy = Callable[[Callable[[Any, Tensor], Any]], Any]  # calls a function on the copy and tokens


class AttentionRunner:
    """`runner(module, x, at)` maps (batch, n, dim) to the outputs at LAST or EVERY position."""

    part = "attention"

    def __init__(self, module: nn.Module, site: Site) -> None:
        self.site, self.sites, (self.layout, self.host, self.positions) = site, [site], site
        require_plain(heads := self.heads(module))
        self.dim: int = self.host.dim if self.host else heads.embed_dim
        self._axis = 1 if self.host else int(heads.batch_first)  # of a sequence's tokens

    def __call__(self, module: Any, x: Tensor, at: slice = LAST) -> Tensor:
        self._allow_type(module, x)
        return self._forward(module, x, at)

    def attention(self, module: Any) -> Any:
        return module

    def heads(self, module: Any) -> Any:
        return self.attention(module).get_submodule(self.layout.heads)

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        """Confirm, on the finished copy, whatever this runner assumes about the module."""

        def both(module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
            whole = self._called(self.layout.attention, module, x)
            return whole, module.output.LayerNorm(self._attend(module, x, EVERY) + x)

        self._confirm_with_host(self.layout.heads_path, self.heads(copy), run)
        if self.layout.heads and hasattr(copy.output, "LayerNorm") and not agree(*run(both)):
            raise ValueError(
                "A hook or a patched `forward`, on this module or on its `output`, changes what "
                "it computes. Both are left out with the LayerNorm. Move the change to the "
                "module's `self` or `output.dense`."
            )

    def _allow_type(self, module: Any, x: Tensor) -> None:
        heads = self.heads(module)
        if x.dtype == torch.float64 and getattr(heads, "reorder_and_upcast_attn", False):
            heads.reorder_and_upcast_attn = False  # GPT-2's same scores, but only in float32

    def _confirm_with_host(self, path: str, part: nn.Module, run: OnCopy) -> None:
        """The arguments are kept and shared between sequences, which must change nothing."""
        if not (host := self.host):
            return

        def both(module: Any, x: Tensor) -> list[Tensor]:
            self._allow_type(module, x)
            calls = host.call(path, x), host.own_call(path, x), host.call(path, x)
            return [first(part(*args, **kwargs)) for args, kwargs in calls]

        ours, hosts, again = run(both)
        if not _close(ours, hosts, 4 * gap(ours, again)):
            raise ValueError(f"This {host.name} gives other outputs alone than inside its model.")

    def _called(self, path: str, module: Any, x: Tensor) -> Tensor:
        args, kwargs = self.host.call(path, x) if self.host else ((x,), {})
        output: Tensor = first(module(*args, **kwargs))
        return output

    def _attend(self, module: Any, x: Tensor, at: slice) -> Tensor:
        """Other positions are left out only where nothing was added that might look at them."""
        heads, y = self.heads(module), x.movedim(1, self._axis)
        if self.host:
            y = self._called(self.layout.heads_path, heads, y)
        else:
            query = y.narrow(self._axis, -1, 1) if at == LAST and is_bare(heads) else y
            y = heads(query, y, y, need_weights=False)[0]
        if self.layout.heads:  # the module's own forward would add the residual and the norm
            last = self.attention(module).get_submodule(self.layout.projections[-1])
            y = last(y[:, at] if is_bare(last) else y)
        return y.movedim(self._axis, 1)[:, at]

    _forward = _attend


class BlockRunner(AttentionRunner):
    part = "block"

    def attention(self, module: Any) -> Any:
        return module.get_submodule(self.layout.attention)

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        """Save most of the work: give the steps after the heads only the last position."""
        self._confirm_with_host("", copy, run)
        layout = self.layout
        if not (layout.pre_norm and is_unchanged(copy)):
            return
        expected, paths = run(self), [f"{layout.attention}.{x}" for x in layout.projections[-1:]]
        if layout.network_norm and layout.network_norm != layout.norm:  # which may be shared
            paths.append(layout.network_norm)
        for step in map(copy.get_submodule, paths):
            step.register_forward_pre_hook(partial(_keep_last, self._axis))
        with suppress(RuntimeError):  # a block that reshapes by its input's length
            if _close(expected, run(self)):
                return
        drop_shortcut(copy)

    def _forward(self, module: Any, x: Tensor, at: slice) -> Tensor:
        if getattr(module, "chunk_size_feed_forward", 0):
            module.chunk_size_feed_forward = 0  # the same outputs, but chunks fit only some lengths
        return self._called("", module, x.movedim(1, self._axis)).movedim(self._axis, 1)[:, at]


class SublayerRunner(BlockRunner):
    """The block's own attention and norm, joined by the residual."""

    part = "sublayer"

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        self._confirm_with_host("", copy, run)
        if not (self.layout.network_end and _close(*run(self._without_network))):
            raise ValueError(
                "This block does more than join its attention, its norm and its network. Look for "
                "a hook or a patched `forward` on the block, which the sublayer would leave out."
            )

    def _forward(self, module: Any, x: Tensor, at: slice) -> Tensor:
        layout = self.layout
        norm = module.get_submodule(layout.norm) if layout.norm else nn.Identity()
        added = self._attend(module, norm(x) if layout.pre_norm else x, at)
        y = x[:, at] + branch(module, layout.after_attention, added)
        output: Tensor = y if layout.pre_norm else norm(y)
        return output

    def _without_network(self, module: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        """The block's output while its network adds nothing, and the same from the sublayer."""
        found = self(module, x)
        if not self.layout.pre_norm:
            found = module.get_submodule(self.layout.network_norm)(found)
        end = module.get_submodule((self.layout.network_end, *self.layout.after_network)[-1])
        with end.register_forward_hook(lambda _, __, y: tree_map_only(Tensor, torch.zeros_like, y)):
            return super()._forward(module, x, LAST), found


class StackRunner:
    """Consecutive blocks, which an `nn.ModuleList` holds."""

    def __init__(self, runners: list[AttentionRunner]) -> None:
        self._runners, self.dim, self.positions = runners, runners[0].dim, runners[0].positions
        self.sites = [runner.site for runner in runners]

    def __call__(self, module: Any, x: Tensor, at: slice = LAST) -> Tensor:
        for runner, block in zip(self._runners, module, strict=True):
            x = runner(block, x, EVERY)
        return x[:, at]

    def finish_copy(self, copy: Any, run: OnCopy) -> None:
        """Each block runs whole, so nothing is assumed of it."""


def choose(module: nn.Module, part: str | None, site: Site) -> tuple[nn.Module, AttentionRunner]:
    """The module to copy, and how to run it. `part=None` is all of it."""
    if is_block(module) and part != "attention":
        if site.host and site.host.config.is_encoder_decoder and attention_paths(module)[1:]:
            raise ValueError(
                "This block has cross-attention, and only self-attention is supported."
            )
        return module, (SublayerRunner if part == "sublayer" else BlockRunner)(module, site)
    if part not in (None, "attention"):
        raise ValueError(
            f"A {class_of(module).__name__} is the attention alone. For part={part!r}, pass the "
            "block that holds it."
        )
    attention = module.get_submodule(site.layout.attention) if is_block(module) else module
    return attention, AttentionRunner(attention, site)


def branch(block: Any, paths: tuple[str, ...], y: Tensor) -> Tensor:
    """What the block adds to its tokens, from a branch's output and the parts that follow it."""
    for path in paths:
        y = block.get_submodule(path)(y)
    scaled: Tensor = y * getattr(block, "residual_multiplier", 1)
    return scaled


def _keep_last(axis: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """A pre-hook. The residual broadcasts the one position that is left, so the last is right."""
    return inputs[0].narrow(axis, -1, 1)


def drop_shortcut(module: nn.Module) -> None:
    for hooks in (part._forward_pre_hooks for part in module.modules()):
        for key in [key for key, x in hooks.items() if getattr(x, "func", None) is _keep_last]:
            del hooks[key]


def _close(a: Tensor, b: Tensor, noise: float = 0) -> bool:
    """Whether two runs agree, whose sums were taken in different orders."""
    return agree(a, b, 64 * torch.finfo(a.dtype).eps * gap(a, 0 * a) + noise)
