"""The true model, read from a layer's weights. For comparison only: no learner imports this."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from headwise.adapters.modules import family_of, unsupported
from headwise.adapters.projections import read_norm, read_projections
from headwise.adapters.runners import AttentionRunner, SublayerRunner, choose
from headwise.adapters.torch import TorchOracle
from headwise.arguments import readout_vector
from headwise.arrays import Array
from headwise.models.attention import Attention, wrap
from headwise.models.folding import with_norm
from headwise.models.layer import Layer
from headwise.models.projections import from_projections
from headwise.models.rotary import LONGEST

# Both sides compute in float64. This leaves room for scores of 1e7, which magnify its rounding.
TOLERANCE = 1e-8
LENGTHS = (1, 3, 9, LONGEST + 1)
SCALES = (0.03, 1.0, 30.0)  # of the tokens, so that sharp and flat heads both show their scores


def weights_of(
    module: torch.nn.Module, part: str, at_zero: bool, readout: ArrayLike | None
) -> Attention:
    module, known = choose(module, "sublayer" if part == "block" else part, at_zero)
    if not known:
        raise unsupported(module, "The weights of any other cannot be read.")
    if part == "block" and not known.family.norm_first(module):
        raise ValueError(
            "This block has its norms after the residuals, so no attention half can be told from "
            'its network. Use part="sublayer" (--part sublayer).'
        )

    read = confirmed_layer(module, known)
    if part == "block":
        read = replace(read, offset=np.zeros(known.dim), of_block=True)
    vector = readout_vector(readout, len(read.offset))
    return wrap(read, scalar=False) if vector is None else wrap(read.projected(vector[:, None]))


def confirmed_layer(module: torch.nn.Module, runner: AttentionRunner) -> Layer:
    oracle = TorchOracle(module, runner, None, torch.float64, device=torch.device("cpu"))
    longest = runner.positions.max_length if runner.positions else np.inf
    rng, scales = np.random.default_rng(0), np.array(SCALES)[:, None, None]
    trials = [scales * rng.standard_normal((3, int(min(n, longest)), runner.dim)) for n in LENGTHS]
    # This comes first, since pruning and `weight_norm` bring `weight` up to date in a forward pass.
    answers = [oracle(X) for X in trials]
    read: Layer = oracle.run(trials[0], lambda copy, _: layer_of(copy, runner))
    for X, expected in zip(trials, answers, strict=True):
        _confirm(read(X), expected)
    return read


def _confirm(found: Array, expected: Array) -> None:
    error = np.inf
    if found.shape == expected.shape:
        sizes = np.linalg.norm(expected, axis=1).clip(np.finfo(float).tiny)
        error = (np.linalg.norm(found - expected, axis=1) / sizes).max()
    if not error <= TOLERANCE:
        raise ValueError(
            f"This module's weights do not give its outputs: the relative error is {error:.1e}. "
            "Its forward pass does more than attend with four affine projections. Look for a "
            "hook, a patched `forward`, quantisation or a window of its own."
        )


def layer_of(module: torch.nn.Module, runner: AttentionRunner) -> Layer:
    found, positions = read_projections(runner, module), runner.positions
    turning = None if positions is None or positions.at_zero else positions
    Q, K, V, out = found.arrays
    layer = from_projections(
        [Q * (turning.gains(len(Q), found.width) if turning else 1), K, V, out],
        len(Q) // found.width,
        scale=found.scale,
        angles=turning.angles if turning else None,
        residual=isinstance(runner, SublayerRunner),
    )
    if isinstance(runner, SublayerRunner):
        norm, first = module.get_submodule(runner.family.norm), runner.family.norm_first(module)
        layer = with_norm(layer, read_norm(norm, first, runner.dim))
    if positions:
        return replace(layer, at_position_zero=positions.at_zero, max_length=positions.max_length)
    return layer


def layers_in(oracle: TorchOracle, module: torch.nn.Module, readout: Any) -> list[Attention]:
    """The attention that can be read in a module of the oracle's architecture, block by block."""

    def read(block: torch.nn.Module, part: str, readout: ArrayLike | None = None) -> Attention:
        kind = family_of(block, "block")
        part = "sublayer" if part == "block" and kind and not kind.norm_first(block) else part
        return weights_of(block, part, oracle.at_position_zero, readout)

    try:
        if isinstance(oracle.runner, AttentionRunner):
            return [read(module, oracle.runner.part, readout)]
        return [read(x, "block") for x in module.modules() if family_of(x, "block")]
    except (TypeError, ValueError):  # a hook or a patch makes it compute something else
        return []


def true_layers(oracle: TorchOracle) -> list[Attention]:
    """The oracle's own. No learner may call this."""
    return layers_in(oracle, oracle.every_position()._module, oracle._readout)
