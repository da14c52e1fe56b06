"""The units that the slopes left unsure are fitted alone, while the others stay as they are.

In a fit of all the units at once, the good ones would bend to make up for a few wrong ones.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headwise.learners.network.growth import grown
from headwise.learners.network.polish import DAMPING, NetworkGuess, Values
from headwise.learners.network.units import Hidden, Inputs
from headwise.least_squares.driver import descended
from headwise.least_squares.solving import unit

ROUNDS, STEPS = 8, 3
STALL = 0.99  # the other units' errors stay in the misfit, so it falls slowly
MOVING = 0.05  # the relative change of a unit that is worth another round
RARE = 2.5  # random points seldom reach a unit that bends so far out
SEEN = 1.25  # points aimed at such a unit, for each of its weights
ALIKE = 0.98  # the cosine within which points aimed at one unit serve another
CALM = 0.75  # the share of the residual's directions that keep their full weight
LOUD = 20  # times the usual direction of the residual: one that stays so loud is a missing unit's


def mended(
    f: Hidden, inputs: Inputs, outputs: Tensor, unsure: Tensor, data: Values
) -> tuple[Inputs, Values]:
    """With any units that the unsure ones lack, and with the answers that were asked for."""
    sure, some, outputs = inputs[~unsure], inputs[unsure], outputs[~unsure]
    aimed_at, plain = outputs.new_zeros(1, f.sphere.dim), torch.eye(f.sphere.dim).to(outputs)
    for _ in range(ROUNDS):
        rare = f.tensor(f.sphere.bends(some.first())).abs() > RARE
        if (new := some[rare & ((_axes(some) @ aimed_at.T).amax(1) < ALIKE)]).count:
            count = int(SEEN * f.sphere.dim * new.count / f.sphere.at_once(new.first()))
            data = data.joined(Z := f.tensor(f.sphere.aimed(new.first(), count)), f(Z))
            aimed_at = torch.cat([aimed_at, _axes(new)])
        rest = data.answers - sure.values(data.X @ sure.weights) @ outputs
        before = NetworkGuess(some, alone := replace(data, answers=rest, white=plain))
        after = NetworkGuess(descended(_calmed(before), STEPS, STALL, DAMPING).inputs, alone)
        change = (after.inputs.weights - some.weights).norm(dim=1) / some.weights.norm(dim=1)
        loudness, moving = _loudness(after)[0], int((change > MOVING).any(0).sum())
        missing = int(((loudness > LOUD) & (loudness > _loudness(before)[0] / 2)).sum())
        # A unit that is still on its way may be the one that seems to be missing.
        some = grown(after, missing).inputs if 0 < missing >= moving else after.inputs
        if not (moving or missing):
            break
    return sure.joined(some), data


def _axes(inputs: Inputs) -> Tensor:
    return unit(inputs.weights[0, :-1].T)


def _loudness(guess: NetworkGuess) -> tuple[Tensor, Tensor]:
    """The residual's size along each of its principal axes over the median's, and those axes."""
    energies, axes = torch.linalg.eigh(guess.residual.T @ guess.residual)
    return (energies / energies.median()).abs().sqrt(), axes


def _calmed(guess: NetworkGuess) -> NetworkGuess:
    """Wrong or missing units fill a few directions of the residual, which now count for less."""
    loudness, axes = _loudness(guess)
    white = axes / (loudness / loudness.quantile(CALM)).clamp(min=1)
    return NetworkGuess(guess.inputs, replace(guess.data, white=white))
