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
SHARP = 2  # times the median size of a unit
SEEN = 0.6  # points within one spread of a unit's bend, for each of its weights
HELPINGS = 6  # of aimed points in a round, since those for one unit often serve others
PARENTS = 32  # the points at which a stuck unit is most active
CALM = 0.75  # the share of the residual's directions that keep their full weight
# A missing unit's direction is so many times the usual one, and keeps this share through a round.
LOUD, LASTING = 30, 0.7


def mended(
    f: Hidden, inputs: Inputs, outputs: Tensor, unsure: Tensor, data: Values
) -> tuple[Inputs, Values]:
    """With any units that the unsure ones lack, and with the answers that were asked for."""
    sure, some, outputs = inputs[~unsure], _blunted(inputs, unsure)[unsure], outputs[~unsure]
    plain = torch.eye(f.sphere.dim).to(outputs)
    rest = replace(data, answers=data.answers - sure(data.Z) @ outputs, white=plain)

    def ask(Z: Tensor) -> None:
        nonlocal data, rest
        answers = f(Z)
        data, rest = data.joined(Z, answers), rest.joined(Z, answers - sure(Z) @ outputs)

    first, moving, helped, unmet, idle = some.count, unsure[unsure], set[int](), math.inf, 0
    for _ in range(ROUNDS):
        for _ in range(HELPINGS):
            if len(Z := _aimed_at_the_unseen(f, some, data.Z)):
                ask(Z)
        guess = _moved(before := NetworkGuess(some, rest), moving)
        change = (guess.inputs.weights - some.weights).norm(dim=1) / some.weights.norm(dim=1)
        moving, was = (change > MOVING).any(0), _principal(before)[0]
        now, axes = _principal(guess)
        loud = now > LOUD * now.median()
        suspects = [int(j) for axis in axes.T[loud] for j in alike(guess, axis)]
        # A unit that is still on its way may be the one that seems to be missing.
        missing = int((loud & (now > LASTING * was)).sum())
        missing *= bool(moving.sum() <= 2 * missing)
        if missing and (stuck := sorted({*suspects[-2:]} - helped)):
            # It may only pass through its few points. Those aim better than it does.
            for activity in *guess.features.T[stuck], (guess.residual @ axes[:, -1]).abs():
                ask(_bred(f, guess.data.Z[activity.topk(PARENTS).indices]))
            some, moving[suspects], helped = _blunted(guess.inputs, stuck), True, {*helped, *stuck}
            continue
        missing *= missing < unmet  # growth is not repeated unless it has helped
        idle = 0 if missing or now[-1] < LASTING * was[-1] else idle + 1
        hopeful = loud.any() and idle < IDLE  # of the units that were added
        if not (missing or (moving if hopeful else moving[:first]).any()):
            break
        moving[suspects] = True
        if missing:
            guess, unmet = grown(guess, missing), missing
        some, moving = guess.inputs, torch.cat([moving, moving.new_ones(missing)])
    # The other units' errors can pass for a missing unit, but a new one explains little of them.
    while guess.inputs.count > first and losses(guess).min() < _principal(guess)[0].max() ** 2:
        guess = pruned(guess, guess.inputs.count - 1)
    return sure.joined(guess.inputs), data


def _aimed_at_the_unseen(f: Hidden, inputs: Inputs, Z: Tensor) -> Tensor:
    """Points for the units whose bends have too few near them."""
    gaps = Z @ unit(inputs.weights[0, :-1].T).T - f.tensor(f.sphere.bends(inputs.first()))
    wanted = SEEN * f.sphere.dim
    if not len(unseen := inputs[(gaps.abs() < 1).sum(0) < wanted].first()):
        return Z[:0]
    return f.tensor(
        f.sphere.aimed(unseen, int(wanted / 2 * len(unseen) / f.sphere.at_once(unseen)))
    )


def _bred(f: Hidden, parents: Tensor) -> Tensor:
    """Points that keep what these have in common, and are otherwise random."""
    chosen = f.sphere.rng.integers(len(parents), size=(int(SEEN * f.sphere.dim), 4))
    return f.tensor(f.sphere.filled(parents.cpu().numpy()[chosen].mean(axis=1)))


def _blunted(inputs: Inputs, units: Tensor | list[int]) -> Inputs:
    """A unit that is too sharp only gets sharper, but one that is too blunt finds its size."""
    weights, sizes = inputs.weights.clone(), inputs.weights[0, :-1].norm(dim=0)
    weights[0, :, units] /= (sizes[units] / (SHARP * sizes.median())).clamp(min=1)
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


def _principal(guess: NetworkGuess) -> tuple[Tensor, Tensor]:
    """The residual's size along each of its principal axes, and those axes."""
    energies, axes = torch.linalg.eigh(guess.residual.T @ guess.residual)
    return energies.abs().sqrt(), axes
