"""The units that the slopes left unsure are fitted alone, while the others stay as they are.

In a fit of all the units at once, the good ones would bend to make up for a few wrong ones.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from headwise.learners.network.growth import alike, grown, losses, pruned
from headwise.learners.network.polish import DAMPING, NetworkGuess, Values
from headwise.learners.network.units import Hidden, Inputs
from headwise.least_squares.driver import descended
from headwise.least_squares.solving import unit

ROUNDS, IDLE = 16, 3  # in all; and in a row that may leave the residual as loud
MANY, FEW = 3, 7  # steps in a round, for more units than d/8 and for fewer
MOVING = 0.03  # the relative change of a unit that is worth another round
SHARP = 3  # times the median size of a unit
RARE = 2.5  # random points seldom reach a unit that bends so far out
SEEN = 1.25  # points aimed at such a unit, for each of its weights
SERVED = 0.98  # the cosine within which points aimed at one unit serve another
CALM = 0.75  # the share of the residual's directions that keep their full weight
# A missing unit's direction is so many times the usual one, and keeps this share through a round.
LOUD, LASTING = 30, 0.7


def mended(
    f: Hidden, inputs: Inputs, outputs: Tensor, unsure: Tensor, data: Values
) -> tuple[Inputs, Values]:
    """With any units that the unsure ones lack, and with the answers that were asked for."""
    d, unmet, idle = f.sphere.dim, math.inf, 0
    sure, some, outputs = inputs[~unsure], _blunted(inputs)[unsure], outputs[~unsure]
    aimed_at, plain = outputs.new_zeros(1, d), torch.eye(d).to(outputs)
    rest = replace(data, answers=data.answers - sure(data.Z) @ outputs, white=plain)
    first, moving = some.count, unsure[unsure]
    for _ in range(ROUNDS):
        rare = f.tensor(f.sphere.bends(some.first())).abs() > RARE
        if (new := some[rare & ((_axes(some) @ aimed_at.T).amax(1) < SERVED)]).count:
            count = int(SEEN * d * new.count / f.sphere.at_once(new.first()))
            answers = f(Z := f.tensor(f.sphere.aimed(new.first(), count)))
            data, rest = data.joined(Z, answers), rest.joined(Z, answers - sure(Z) @ outputs)
            aimed_at = torch.cat([aimed_at, _axes(new)])
        guess = _moved(before := NetworkGuess(some, rest), moving)
        change = (guess.inputs.weights - some.weights).norm(dim=1) / some.weights.norm(dim=1)
        moving, was, (now, axes) = (
            (change > MOVING).any(0),
            _principal(before)[0],
            _principal(guess),
        )
        loud = now > LOUD * now.median()
        # A unit that is still on its way may be the one that seems to be missing. And growth
        # is not repeated unless it has helped.
        missing = int((loud & (now > LASTING * was)).sum())
        missing *= bool(moving.sum() <= 2 * missing < 2 * unmet)
        idle = 0 if missing or now[-1] < LASTING * was[-1] else idle + 1
        hopeful = loud.any() and idle < IDLE  # of the units that were added
        if not (missing or (moving if hopeful else moving[:first]).any()):
            break
        moving[[int(j) for axis in axes.T[loud] for j in alike(guess, axis)]] = True
        if missing:
            guess, unmet = grown(guess, missing), missing
        some, moving = guess.inputs, torch.cat([moving, moving.new_ones(missing)])
    # The other units' errors can pass for a missing unit, but a new one explains little of them.
    while guess.inputs.count > first and losses(guess).min() < _principal(guess)[0].max() ** 2:
        guess = pruned(guess, guess.inputs.count - 1)
    return sure.joined(guess.inputs), data


def _blunted(inputs: Inputs) -> Inputs:
    """A unit that starts too sharp only gets sharper, but one that is too blunt finds its size."""
    weights, sizes = inputs.weights.clone(), inputs.weights[0, :-1].norm(dim=0)
    weights[0] /= (sizes / (SHARP * sizes.median())).clamp(min=1)
    return replace(inputs, weights=weights)


def _moved(guess: NetworkGuess, moving: Tensor) -> NetworkGuess:
    """After some steps in the inputs of those units.

    Wrong or missing units fill a few directions of the residual, which count for less meanwhile.
    """
    (sizes, axes), inputs = _principal(guess), guess.inputs
    white = axes / (sizes / sizes.quantile(CALM)).clamp(min=1)
    start = NetworkGuess(inputs[moving], replace(guess.data, white=white, still=inputs[~moving]))
    steps, weights = MANY if 8 * moving.sum() > len(axes) else FEW, inputs.weights.clone()
    # The other units' errors stay in the misfit, so a small gain is no stall.
    weights[..., moving] = descended(start, steps, 1, DAMPING).inputs.weights
    return NetworkGuess(replace(inputs, weights=weights), guess.data)


def _axes(inputs: Inputs) -> Tensor:
    return unit(inputs.weights[0, :-1].T)


def _principal(guess: NetworkGuess) -> tuple[Tensor, Tensor]:
    """The residual's size along each of its principal axes, and those axes."""
    energies, axes = torch.linalg.eigh(guess.residual.T @ guess.residual)
    return energies.abs().sqrt(), axes
