"""The true model, read from a layer's weights. For comparison only: no learner imports this."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from headwise.adapters.modules import family_of, unsupported
from headwise.adapters.projections import read_network, read_norm, read_projections
from headwise.adapters.runners import AttentionRunner, BlockRunner, SublayerRunner, choose
from headwise.adapters.torch import TorchOracle
from headwise.arguments import readout_vector
from headwise.arrays import Array
from headwise.models.attention import Attention, wrap
from headwise.models.block import Block
from headwise.models.feed_forward import ACTIVATIONS, FeedForward
from headwise.models.folding import with_norm
from headwise.models.layer import Layer
from headwise.models.projections import from_projections
from headwise.models.rotary import LONGEST

# Both sides compute in float64. This leaves room for scores of 1e7, which magnify its rounding.
TOLERANCE = 1e-8
LENGTHS = (1, 3, 9, LONGEST + 1)
SCALES = (0.03, 1.0, 30.0)  # of the tokens, so that sharp and flat heads both show their scores

Read = TypeVar("Read", Layer, Block)


def weights_of(
    module: torch.nn.Module, part: str, at_zero: bool, readout: ArrayLike | None
) -> Attention:
    module, known = _runner(module, part, at_zero)
    read = confirmed_layer(module, known)
    if part == "block":
        read = replace(read, offset=np.zeros(known.dim), of_block=True)
    vector = readout_vector(readout, len(read.offset))
    return wrap(read, scalar=False) if vector is None else wrap(read.projected(vector[:, None]))


def block_of(module: torch.nn.Module, at_zero: bool) -> Block:
    """The activation is the one that gives the block's outputs."""
    module, known = _runner(module, "block", at_zero)
    half, family = wrap(confirmed_layer(module, known), scalar=False), known.family

    def read(copy: torch.nn.Module) -> list[Block]:
        *weights, outputs = read_network(family, copy, known.dim)[0]
        norm = read_norm(copy.get_submodule(family.network_norm), True, known.dim)
        arrays = np.array(weights), outputs[:, :-1].T, outputs[:, -1]
        parallel = bool(getattr(copy, "use_parallel_residual", False))
        return [Block(half, FeedForward._of(*arrays, name, norm), parallel) for name in ACTIVATIONS]

    runner = BlockRunner(module, family, at_zero)
    return _confirmed(module, runner, read, "A block's network may also have another activation. ")


def confirmed_layer(module: torch.nn.Module, runner: AttentionRunner) -> Layer:
    return _confirmed(module, runner, lambda copy: [layer_of(copy, runner)])


def _runner(
    module: torch.nn.Module, part: str, at_zero: bool
) -> tuple[torch.nn.Module, AttentionRunner]:
    """For a block, that of its sublayer."""
    module, known = choose(module, "sublayer" if part == "block" else part, at_zero)
    if not known:
        raise unsupported(module, "The weights of any other cannot be read.")
    if part == "block" and not known.family.norm_first(module):
        raise ValueError(
            "This block has its norms after the residuals, so no attention half can be told from "
            'its network. Use part="sublayer" (--part sublayer).'
        )
    return module, known


def _confirmed(
    module: torch.nn.Module,
    runner: AttentionRunner,
    read: Callable[[torch.nn.Module], list[Read]],
    hint: str = "",
) -> Read:
    """The one of the models read from a float64 copy that gives the copy's outputs."""
    oracle = TorchOracle(module, runner, None, torch.float64, device=torch.device("cpu"))
    longest = runner.positions.max_length if runner.positions else np.inf
    rng, scales = np.random.default_rng(0), np.array(SCALES)[:, None, None]
    trials = [scales * rng.standard_normal((3, int(min(n, longest)), runner.dim)) for n in LENGTHS]
    # This comes first, since pruning and `weight_norm` bring `weight` up to date in a forward pass.
    answers = np.vstack([oracle(X) for X in trials])
    models: list[Read] = oracle.run(trials[0], lambda copy, _: read(copy))
    errors = [_error(np.vstack([model(X) for X in trials]), answers) for model in models]
    if not min(errors) <= TOLERANCE:
        raise ValueError(
            "This module's weights do not give its outputs: the relative error is "
            f"{min(errors):.1e}. Its forward pass does more than attend with four affine "
            f"projections. {hint}Look for a hook, a patched `forward`, quantisation or a window of "
            "its own."
        )
    return models[np.argmin(errors)]


def _error(found: Array, expected: Array) -> float:
    if found.shape != expected.shape:
        return np.inf
    sizes = np.linalg.norm(expected, axis=1).clip(np.finfo(float).tiny)
    return float((np.linalg.norm(found - expected, axis=1) / sizes).max())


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


def true_block(oracle: TorchOracle) -> Block | None:
    """Likewise, if the oracle is one whole block whose weights can be read."""
    try:
        return block_of(oracle.every_position()._module, oracle.at_position_zero)
    except (TypeError, ValueError):
        return None
