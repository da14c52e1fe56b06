"""The true model, read from a layer's weights. For comparison only: no learner imports this."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike

from headwise.adapters.modules import is_block, unsupported
from headwise.adapters.projections import read_network, read_norm, read_projections, require_formula
from headwise.adapters.runners import AttentionRunner, BlockRunner, SublayerRunner, choose
from headwise.adapters.sites import Site, site_of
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

OTHER_ATTENTION = (
    "The attention does more than attend with four affine projections in a usual order"
)
OTHER_NETWORK = "The network has another activation than GELU, SiLU and ReLU, or does more"

Read = TypeVar("Read", Layer, Block)


def readable_site(module: torch.nn.Module, at_zero: bool) -> Site:
    if not (site := site_of(module, at_zero)):
        raise unsupported(module, "The weights of any other cannot be read.")
    return site


def weights_of(
    module: torch.nn.Module, part: str, site: Site, readout: ArrayLike | None
) -> Attention:
    module, known = reading_runner(module, part, site)
    read = confirmed_layer(module, known)
    if part == "block":
        read = replace(read, offset=np.zeros(known.dim), of_block=True)
    vector = readout_vector(readout, len(read.offset))
    return wrap(read, scalar=False) if vector is None else wrap(read.projected(vector[:, None]))


def block_of(module: torch.nn.Module, site: Site) -> Block:
    """The activation is the one that gives the block's outputs."""
    module, known = reading_runner(module, "block", site)
    half, layout = wrap(confirmed_layer(module, known), scalar=False), site.layout

    def read(copy: torch.nn.Module) -> list[Block]:
        *weights, outputs = read_network(layout, copy, known.dim)[0]
        norm = read_norm(layout, copy, layout.network_norm, known.dim)
        arrays = np.array(weights), outputs[:, :-1].T, outputs[:, -1]
        networks = [FeedForward._of(*arrays, name, norm) for name in ACTIVATIONS]
        parallel = bool(getattr(copy, "use_parallel_residual", layout.network_norm == layout.norm))
        return [Block(half, network, parallel) for network in networks]

    return _confirmed(module, BlockRunner(module, site), read, OTHER_NETWORK)


def confirmed_layer(module: torch.nn.Module, runner: AttentionRunner) -> Layer:
    return _confirmed(module, runner, lambda copy: [layer_of(copy, runner)])


def reading_runner(
    module: torch.nn.Module, part: str, site: Site
) -> tuple[torch.nn.Module, AttentionRunner]:
    """For a block, that of its sublayer."""
    module, known = choose(module, "sublayer" if part == "block" else part, site)
    require_formula(known, module)
    if part == "block" and not site.layout.pre_norm:
        raise ValueError(
            "This block has its norms after the residuals, so no attention half can be told from "
            'its network. Use part="sublayer" (--part sublayer).'
        )
    return module, known


def _confirmed(
    module: torch.nn.Module,
    runner: AttentionRunner,
    read: Callable[[torch.nn.Module], list[Read]],
    cause: str = OTHER_ATTENTION,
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
            f"{cause}. This module's weights do not give its outputs: the relative error is "
            f"{min(errors):.1e}. Look for a hook, a patched `forward`, quantisation or a window of "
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
    layout = runner.layout
    Q, K, V, out = found.arrays
    layer = from_projections(
        [Q * (turning.gains(len(Q), found.width) if turning else 1), K, V, out],
        len(Q) // found.width,
        scale=found.scale,
        angles=turning.angles if turning else None,
        residual=isinstance(runner, SublayerRunner),
    )
    if isinstance(runner, SublayerRunner) and layout.norm:
        layer = with_norm(layer, read_norm(layout, module, layout.norm, runner.dim))
    if positions:
        return replace(layer, at_position_zero=positions.at_zero, max_length=positions.max_length)
    return layer


def layers_in(oracle: TorchOracle, module: torch.nn.Module, readout: Any) -> list[Attention]:
    """The attention that can be read in a module of the oracle's architecture, block by block."""

    def read(block: torch.nn.Module, site: Site, part: str, readout: Any = None) -> Attention:
        part = "sublayer" if part == "block" and not site.layout.pre_norm else part
        return weights_of(block, part, site, readout)

    try:
        if isinstance(runner := oracle.runner, AttentionRunner):
            return [read(module, runner.site, runner.part, readout)]
        blocks = [*module.children()] if runner else [*filter(is_block, module.modules())]
        sites = runner.sites if runner else [readable_site(x, at_zero=False) for x in blocks]
        return [read(x, site, "block") for x, site in zip(blocks, sites, strict=True)]
    except (TypeError, ValueError):  # a hook or a patch makes it compute something else
        return []


def true_layers(oracle: TorchOracle) -> list[Attention]:
    """The oracle's own. No learner may call this."""
    return layers_in(oracle, oracle.every_position()._module, oracle._readout)


def true_block(oracle: TorchOracle) -> Block | None:
    """Likewise, if the oracle is one whole block whose weights can be read."""
    try:
        module = oracle.every_position()._module
        site = oracle.runner.sites[0] if oracle.runner else readable_site(module, at_zero=False)
        return block_of(module, site) if is_block(module) else None
    except (TypeError, ValueError):
        return None
