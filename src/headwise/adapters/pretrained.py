"""Oracles from Hugging Face models."""

import os

from numpy.typing import ArrayLike

from headwise.adapters.choices import is_zero, part_name
from headwise.adapters.runners import StackRunner, choose
from headwise.adapters.saved import saved_blocks
from headwise.adapters.torch import TorchOracle, float_type, from_torch
from headwise.arguments import whole


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    layer: int | range = 0,
    *,
    part: str = "attention",
    readout: ArrayLike | None = None,
    dtype: object = None,
    positions: str | None = None,
) -> TorchOracle:
    """An oracle for one layer of a Hugging Face model, counted from 0.

    `part` is "attention", "sublayer" (with its norm and residual) or "block". With "block", `layer`
    may be a range of consecutive layers. The other keywords are as in `from_torch`. A repository's
    own code is never run.
    """
    asked, part, at_zero = float_type(dtype), part_name(part), is_zero(positions)
    layers = layer if isinstance(layer, range) else range(whole("layer", layer, 0), layer + 1)
    if not layers or layers.start < 0 or layers.step != 1:
        raise ValueError(
            f"layer must hold one or more consecutive layers, as range(0, 2) does, not {layer}"
        )
    if layers[1:] and part != "block":
        raise ValueError('Several layers run as whole blocks: pass part="block" (--part block).')
    _host, blocks = saved_blocks(name_or_folder, layers, part, at_zero)
    if not layers[1:]:
        return from_torch(blocks[0], part=part, readout=readout, dtype=asked, positions=positions)
    runners = [runner for block in blocks if (runner := choose(block, part, at_zero)[1])]
    return TorchOracle(blocks, StackRunner(runners), readout, asked)
