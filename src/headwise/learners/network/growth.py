"""Units that the slopes missed or merged are added from the residual, and needless ones dropped."""

import math
from dataclasses import replace
from itertools import product

import torch
from torch import Tensor

from headwise.learners.network.polish import NetworkGuess
from headwise.least_squares.solving import unit

NEEDED = 10  # a unit must explain this many times what its parameters would fit of pure noise


def grown(guess: NetworkGuess, count: int) -> NetworkGuess:
    """With a new unit for each of the residual's strongest output directions."""
    axes = torch.linalg.eigh(guess.residual.T @ guess.residual)[1][:, -count:].T
    new = torch.stack([_best_unit(guess, axis) for axis in axes], dim=2)
    weights = torch.cat([guess.inputs.weights, new], dim=2)
    return NetworkGuess(replace(guess.inputs, weights=weights), guess.data)


def alike(guess: NetworkGuess, axis: Tensor) -> tuple[Tensor, Tensor]:
    """The unit that writes most nearly along this axis, and the one active where it is loud."""
    loudness = (guess.residual @ axis).square()
    same_points = unit(guess.features.T.square()) @ loudness
    return (unit(guess.outputs) @ axis).abs().argmax(), same_points.argmax()


def _best_unit(guess: NetworkGuess, axis: Tensor) -> Tensor:
    """It reads a direction along which the residual bends, alone or beside an alike unit."""
    Z, weights, r = guess.data.Z, guess.inputs.weights, guess.residual @ axis
    bends = torch.linalg.eigh(Z.T @ (r[:, None] * Z))[1]
    low, high = torch.nn.functional.pad(bends[:, [0, -1]].T, (0, 1))
    size, one = weights[0, :-1].norm(dim=0).median(), torch.eye(len(low))[-1].to(low)
    pairs = [(low, low), (high, high), (high + low, high - low), (high - low, high + low)]
    tried = [
        torch.stack([size * (sign * unit(u) + bias * one), v])[: len(weights)]
        for (u, v), sign, bias in product(pairs, (1, -1), (-4, -3, -2, -1, 0))
    ]
    for j in alike(guess, axis):
        slope = guess.inputs[j[None]].slopes(guess.data.X @ weights[..., j, None])[0, :, 0]
        turn = unit(guess.data.X.T @ (slope * r))  # towards the part of it that differs
        steps = product((low, high, turn), (-0.5, -0.2, 0.2, 0.5))
        tried += [weights[..., j] + step * size * u for u, step in steps]
    stacked = torch.stack(tried, dim=2)
    features = guess.data.curved(guess.inputs.values(guess.data.X @ stacked))
    features -= guess.features @ torch.cholesky_solve(guess.features.T @ features, guess.root)
    return stacked[..., (unit(features.T) @ r).abs().argmax()]


def losses(guess: NetworkGuess) -> Tensor:
    """How far the squared residual would rise without each unit."""
    return guess.outputs.square().sum(1) / torch.cholesky_inverse(guess.root).diagonal()


def pruned(guess: NetworkGuess, most: float = math.inf) -> NetworkGuess:
    """Without the units whose loss the others make up for. Of two equal ones, one stays."""
    inverse, outputs = torch.cholesky_inverse(guess.root), guess.outputs.clone()
    kept = torch.ones_like(inverse[0], dtype=torch.bool)
    by_chance = guess.misfit**2 * (guess.inputs.weights[..., 0].numel() + outputs.shape[1])
    while kept.sum() > 1:
        lost = (outputs.square().sum(1) / inverse.diagonal()).where(kept, torch.inf)
        if lost[j := lost.argmin()] > NEEDED * by_chance and kept.sum() <= most:
            break
        column, kept[j] = inverse[:, j] / inverse[j, j], False
        outputs -= column[:, None] * outputs[j]
        inverse -= column[:, None] * inverse[j]
    if kept.all():
        return guess
    return NetworkGuess(guess.inputs[kept], guess.data)
