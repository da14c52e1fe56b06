"""Where a block keeps each of its parts, as one forward pass shows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from headwise.adapters.families import USUAL, Family, family_of
from headwise.adapters.modules import attention_paths, is_norm

if TYPE_CHECKING:
    from headwise.adapters.hosts import Host


@dataclass(frozen=True)
class Layout:
    """Paths from the block, but `heads` and `projections` are from the attention."""

    attention: str
    norm: str | None  # the attention's
    pre_norm: bool
    network_norm: str | None
    network_end: str | None  # the last module of the feed-forward network, before its residual
    network: tuple[str, ...]  # its matrices, in their order: any gates, the inputs and the outputs
    projections: tuple[str, ...] = ()  # Q, K and V, or one module for all three, and then O
    heads: str = ""  # where they are, if the attention module holds the residual and the norm too
    # What acts on each branch's output before the residual, such as a gain or another norm.
    after_attention: tuple[str, ...] = ()
    after_network: tuple[str, ...] = ()
    family: Family = USUAL

    @property
    def heads_path(self) -> str:
        return f"{self.attention}.{self.heads}".rstrip(".")


def torch_layout(module: Any) -> Layout:
    """Its attention keeps the projections in tensors of its own."""
    pre_norm = bool(getattr(module, "norm_first", True))
    return Layout("self_attn", "norm1", pre_norm, "norm2", "linear2", ("linear1", "linear2"))


def layout_of(host: "Host") -> Layout:
    block, steps = host.block, host.traced()
    parts, order = dict(block.named_modules()), [path for path, _, _ in steps]
    attention = heads = attention_paths(block)[0]
    if f"{(parent := heads.rpartition('.')[0])}.output.dense" in parts:  # as in BERT
        attention = parent
    matrices = [x for x in dict.fromkeys(order) if _has_matrix(parts[x])]
    own = [x for x in matrices if _within(x, attention)]
    network = [x for x in matrices if x not in own]
    norms = [x for x in order if is_norm(parts[x]) and not _within(x, heads)]

    def following(path: str | None) -> tuple[str, ...]:
        """The parts with weights that take this one's very output, one after another."""
        outputs = [y for name, _, y in steps if name == path]
        for name, x, _ in steps[order.index(path) + 1 :] if path else ():
            if x is outputs[0] and name not in matrices and [*parts[name].parameters(False)]:
                return name, *following(name)
        return ()

    # The largest part that ends the network, and holds neither the attention nor a residual's norm.
    ends = [x for x in parts if x and network and _within(network[-1], x)]
    end = next((x for x in ends if not any(_within(y, x) for y in (*norms, heads))), None)
    after = following(attention), following(end)
    norms = [x for x in norms if x not in after[0] + after[1]]
    early = [x for x in norms if order.index(x) < order.index(heads)]
    late = [x for x in norms if x not in early]
    post_norm = bool(not early and late and end and order.index(late[-1]) > order.index(end))
    return Layout(
        attention,
        next(iter(late if post_norm else early), None),
        not post_norm,
        norms[-1] if norms else None,
        end,
        tuple(network),
        _in_order(x.removeprefix(f"{attention}.") for x in own),
        heads.removeprefix(attention).lstrip("."),
        *after,
        family_of(host.config.model_type),
    )


def _in_order(paths: Iterable[str]) -> tuple[str, ...]:
    """Q, K and V by their initials, since some families compute them in another order."""
    *first, last = paths
    return *sorted(first, key=lambda x: "qkv".find(x.rpartition(".")[2].lstrip("w")[:1])), last


def _within(path: str, parent: str) -> bool:
    return f"{path}.".startswith(f"{parent}.")


def _has_matrix(module: nn.Module) -> bool:
    return any(x.ndim > 1 for x in module.parameters(recurse=False))
