"""The entry points for torch and Hugging Face. Each imports those libraries when it is called."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol, TypeGuard, TypeVar

from numpy.typing import ArrayLike

from headwise.arguments import whole
from headwise.arrays import Array
from headwise.extras import require
from headwise.models.attention import Attention
from headwise.models.base import Model
from headwise.models.block import Block

if TYPE_CHECKING:
    import torch

    from headwise.adapters.torch import Forward, TorchOracle

Host = TypeVar("Host", bound="torch.nn.Module")
PARTS = ("attention", "sublayer", "block", "whole")


class Result(Protocol):
    @property
    def model(self) -> Model: ...


def from_torch(
    module: torch.nn.Module,
    *,
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
    dim: int | None = None,
    part: str | None = None,
    call: Forward | None = None,
) -> TorchOracle:
    """An oracle that runs a copy of a module, in eval mode on the module's device.

    Args:
        module: an `nn.MultiheadAttention`, an `nn.TransformerEncoderLayer`, a Hugging Face
            model's block or its attention, or any module whose forward maps (batch, n, dim) to
            every position's output or the last one's. It is run on a few tokens, to confirm the
            copy, and is not changed.
        readout: a vector. The answer is then its inner product with the output, a scalar.
        dtype: the type that the copy computes in, such as "float64". None keeps the module's.
        positions: "zero" puts every token of a rotary layer at position 0. None is 0 to n - 1.
        dim: the tokens' dimension, for a module that does not show it.
        part: of such a block, "attention", "sublayer" or "block". None is the whole module.
        call: `call(module, x)` runs the copy, for a forward that needs a mask or other arguments.
    """
    require("torch")
    from headwise.adapters.modules import class_of, require_self_contained
    from headwise.adapters.runners import choose
    from headwise.adapters.sites import site_of
    from headwise.adapters.torch import TorchOracle, float_type

    at_zero = is_zero(positions)
    part = None if part is None else part_name(part)
    class_of(module)  # refuses anything but a torch module
    if call is not None and not callable(call):
        raise TypeError(f"call must be a function of a module and tokens, not {call!r}")
    site = None if call else site_of(module, at_zero)
    module, known = choose(module, part, site) if site else (module, None)
    if (positions or part) and not known:
        raise ValueError(
            f"`{'part' if part else 'positions'}` goes with the blocks of torch and of Hugging "
            "Face models only, and not with `call`"
        )
    if not (known or call):
        require_self_contained(module)
    dim = None if dim is None or known else whole("dim", dim, 1)
    return TorchOracle(module, known, readout, float_type(dtype), dim, call=call)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    layer: int | range = 0,
    *,
    part: str = "attention",
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
    tower: str | None = None,
) -> TorchOracle:
    """An oracle for one layer of a Hugging Face model, counted from 0.

    `part` is "attention", "sublayer" (with its norm and residual) or "block". With "block", `layer`
    may be a range of consecutive layers. `tower` is "text", "vision" or "audio", for a model that
    has several, and None is the text's. The other keywords are as in `from_torch`. Only the layers
    asked for are loaded, and a repository's own code is never run.

    The oracle answers with the last position's output, and its `every_position()` gives the oracle
    that answers with them all.
    """
    require("transformers", "torch")
    from headwise.adapters.runners import StackRunner, choose
    from headwise.adapters.saved import saved_blocks
    from headwise.adapters.torch import TorchOracle, float_type

    asked, part, at_zero = float_type(dtype), part_name(part), is_zero(positions)
    layers = layer if isinstance(layer, range) else range(whole("layer", layer, 0), layer + 1)
    if not layers or layers.start < 0 or layers.step != 1:
        raise ValueError(
            f"layer must hold one or more consecutive layers, as range(0, 2) does, not {layer}"
        )
    if layers[1:] and part != "block":
        raise ValueError('Several layers run as whole blocks: pass part="block" (--part block).')
    blocks, sites = saved_blocks(name_or_folder, layers, part, at_zero, tower)
    chosen = [choose(block, part, site) for block, site in zip(blocks, sites, strict=True)]
    if not layers[1:]:
        return TorchOracle(*chosen[0], readout, asked)
    return TorchOracle(blocks, StackRunner([runner for _, runner in chosen]), readout, asked)


def read_weights(
    module_or_name: torch.nn.Module | str | os.PathLike[str],
    layer: int = 0,
    readout: ArrayLike | None = None,
    *,
    part: str = "attention",
    positions: str | None = None,
    tower: str | None = None,
) -> Attention | Block:
    """The model that `from_torch` or `from_pretrained` answers with, in the layer's order.

    `part="sublayer"` adds the norm and the residual. `part="block"` is what `recover_from_block`
    finds: the sublayer of a pre-norm block, without its offset. `part="whole"` gives the whole
    `Block`. `positions="zero"` reads a rotary layer as it acts with every token at position 0.

    A projection with an adapter or a hook is read as it acts. The result is confirmed against the
    module's own forward pass on up to 256 tokens, and a module that computes anything else raises a
    `ValueError`. If the layer has a sliding window, or changes its angles past some length, the
    result refuses longer sequences.
    """
    require("torch")
    from headwise.adapters.weights import block_of, readable_site, weights_of

    as_block, part, at_zero = part == "whole", part_name(part), is_zero(positions)
    if as_block and readout is not None:
        raise ValueError('A whole block has no read-out, so leave it out with part="whole".')
    if isinstance(module_or_name, str | os.PathLike):
        require("transformers")
        from headwise.adapters.saved import saved_blocks

        layers = range(whole("layer", layer, 0), layer + 1)
        (module,), (site,) = saved_blocks(module_or_name, layers, part, at_zero, tower)
    elif layer != 0 or tower:
        raise ValueError("`layer` and `tower` go with a model's name or folder, not with a module")
    else:
        site = readable_site(module := module_or_name, at_zero)
    return block_of(module, site) if as_block else weights_of(module, part, site, readout)


def substitute(
    model: Host,
    recovered: Attention | Block | Result,
    layer: int = 0,
    *,
    tol: float | None = None,
    tower: str | None = None,
) -> Host:
    """A copy of a Hugging Face model, with `recovered` written into one layer's own projections.

    `recovered` is an `Attention`, a `Block` or a `Recovery`. An attention with a norm stands for
    the sublayer, and a block for the whole block. A `ValueError` says so if the host's shapes would
    change it by more than `tol`. None allows 1%, or a `Recovery`'s largest uncertainty if that is
    more, up to 30%.
    """
    require("transformers", "torch")
    from headwise.adapters.substitution import substituted

    twin: Host = substituted(model, recovered, layer, tol, tower)
    return twin


def activations(
    name: str | os.PathLike[str], texts: Iterable[str], layer: int | range = 0
) -> Array:
    """The sequences (batch, n, dim) that enter a layer, or the first of a range, on these texts.

    n is the texts' median count of tokens, from 3 to 256. A longer text takes several sequences,
    and a sequence that is left short goes on with the next text, so none holds padding. Blank
    texts are left out, and the rest may hold 100,000 tokens and 2,000,000 characters.
    """
    require("transformers", "torch")
    from headwise.adapters.texts import entering

    return entering(name, texts, layer)


def is_module(found: object) -> TypeGuard[torch.nn.Module]:
    torch = sys.modules.get("torch")  # whoever made a module has imported it
    return torch is not None and isinstance(found, torch.nn.Module)


def is_zero(positions: object) -> bool:
    if positions not in (None, "zero"):
        raise ValueError(f'positions must be None or "zero", not {positions!r}')
    return positions == "zero"


def part_name(part: object) -> str:
    if part not in PARTS:
        raise ValueError(f"part must be one of {', '.join(PARTS)}, not {part!r}")
    # "whole" is the same oracle, and differs only in what is read or recovered.
    return "block" if part == "whole" else str(part)
