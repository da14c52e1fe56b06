"""The units that the slopes left unsure are fitted alone, while the others stay as they are.

In a fit of all the units at once, a few wrong ones would spoil the rest.
"""

from dataclasses import replace

import torch
from torch import Tensor

from headwise.learners.network.growth import grown
from headwise.learners.network.polish import DAMPING, STEPS, NetworkGuess, Values
from headwise.learners.network.units import Hidden, Inputs
from headwise.least_squares.driver import descended
from headwise.least_squares.solving import unit

ROUNDS = 5
STALL = 0.93  # the other units' errors stay in the misfit, so it falls slowly
RARE = 2.5  # random points seldom reach a unit that bends so far out
SEEN = 1.25  # points aimed at such a unit, for each of its weights
TURNED = 0.15  # points that were aimed at a unit miss it once it has turned so far


def mended(
    f: Hidden, inputs: Inputs, outputs: Tensor, unsure: Tensor, missing: int, data: Values
) -> tuple[Inputs, Values]:
    """With as many more units as are `missing`, and with the answers that were asked for."""
    sure, some = inputs[~unsure], inputs[unsure]
    outputs = outputs[~unsure]
    for _ in range(ROUNDS):
        data = data.joined(*_aimed_at(f, some))
        rest = data.answers - sure.values(data.X @ sure.weights) @ outputs
        guess = descended(NetworkGuess(some, replace(data, answers=rest)), STEPS, STALL, DAMPING)
        before, after = (unit(x.weights[0, :-1].T) for x in (some, guess.inputs))
        unsure = (after - before).norm(dim=1) > TURNED
        if missing > 0 and not unsure.sum() > missing:  # by now they stand out in the residual
            guess = grown(guess, count := min(missing, f.sphere.dim // 4))
            unsure, missing = torch.cat([unsure, unsure.new_ones(count)]), missing - count
        sure, some = sure.joined(guess.inputs[~unsure]), guess.inputs[unsure]
        outputs = torch.cat([outputs, guess.outputs[~unsure] @ data.unwhite])
        if not some.count:
            break
    return sure.joined(some), data


def _aimed_at(f: Hidden, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Points that show the rarely active ones of these units, and the answers there."""
    rare = inputs[f.tensor(f.sphere.bends(inputs.first())).abs() > RARE]
    if not rare.count:
        return (inputs.weights.new_empty(0, f.sphere.dim),) * 2
    count = int(SEEN * f.sphere.dim * rare.count / f.sphere.at_once(rare.first()))
    return (Z := f.tensor(f.sphere.aimed(rare.first(), count))), f(Z)
