"""A feed-forward network from its values on a sphere. See docs/methods.md. It needs torch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from headwise.arrays import Array, lengths
from headwise.arrays import norm as size
from headwise.errors import RecoveryError
from headwise.learners.network.along import whole_inputs
from headwise.learners.network.curves import CURVES
from headwise.learners.network.directions import find_directions
from headwise.learners.network.growth import grown, pruned
from headwise.learners.network.inputs import activation_misfits, input_weights, unit_signals
from headwise.learners.network.mending import mended
from headwise.learners.network.polish import DAMPING, STEPS, NetworkGuess, Values
from headwise.learners.network.slopes import read_slopes
from headwise.learners.network.units import Hidden, Inputs
from headwise.least_squares.driver import descended, descent
from headwise.least_squares.solving import solved
from headwise.models.feed_forward import FeedForward, after_norm
from headwise.models.norms import Norm
from headwise.reasons import Cause

LIKELY = 5  # an activation stays in the running within this many times the best misfit
UNKNOWN = 0.25  # the share of a typical curve that a known activation may miss
RANDOM, AIMED = 3, 1  # points for each unit
STALL, BRISK = 0.9, 0.3  # the share of the misfit that ends a polish, and a refit
UNSURE = 10  # times the share of their curves that the better units miss
SEARCHES, GROWTHS = 3, 8  # for rarely active units; and of the network between two searches
NEAR = 10  # another activation is tried if it leaves at most this many times the misfit
LINEAR = 10  # times the allowed residual
MARGIN = 3  # the learner aims this far below the residual that is allowed

Correction = Callable[[Array, Array], tuple[Array, Array]]

PLAIN = Norm("rms")


@dataclass(frozen=True)
class Learnt:
    guess: NetworkGuess

    def network(self, norm: Norm) -> FeedForward:
        return _signed(self.guess, norm)[0]

    def fits(self, f: Hidden) -> bool:
        """Whether little is left, and no more of a linear term than the attention's error gives."""
        linear = size(_signed(self.guess, PLAIN)[1])
        return _worst(self.guess) <= f.allowed and linear <= LINEAR * f.allowed

    def refitted(self, correct: Correction, f: Hidden) -> "Learnt":
        """To the same answers, once the attention's errors have been taken out of them.

        If that fits worse, the attention is wrong, and must not spoil the network.
        """
        data = self.guess.data
        Z, answers = map(f.tensor, correct(data.Z.cpu().numpy(), data.answers.cpu().numpy()))
        inputs = replace(self.guess.inputs, weights=f.tensor(self.network(PLAIN)._weights().mT))
        guess = NetworkGuess(inputs, Values(Z, answers, data.white, False))
        # A slow gain would come only from the units' mimicking what is left of those errors.
        guess = polished(guess, f.allowed, stall=BRISK)
        return Learnt(guess) if _worst(guess) <= max(f.allowed, 2 * _worst(self.guess)) else self


def learn_network(f: Hidden, max_units: int | None, activation: str | None) -> Learnt:
    """The best fit that was found. The check says whether it lacks units."""
    inputs, data, shown, likely = _from_slopes(f, max_units, activation)
    starts = (NetworkGuess(replace(inputs, activation=name), data) for name in likely)
    guess = _completed(f, min(starts, key=lambda x: x.misfit), shown, likely)
    for search in range(SEARCHES):
        if _worst(guess) > f.allowed:
            break
        more, missed = _searched(f, guess, wide=not search)
        guess = NetworkGuess(guess.inputs, more)
        if MARGIN * missed <= f.allowed:
            break
        guess = _completed(f, guess, shown, likely)
    return Learnt(guess)


def _searched(f: Hidden, guess: NetworkGuess, wide: bool) -> tuple[Values, float]:
    """The data after a search for rarely active units, and the longest residual that it found."""
    network, linear = _signed(guess, PLAIN)

    def predicted(Z: Array) -> Array:
        return np.asarray(after_norm(network, Z) + Z @ linear)

    def residual(Z: Array) -> Array:
        return np.asarray(f.answers(Z) - predicted(Z))

    Z, R = f.sphere.climbed(residual, f.sphere.searching(network, 1, wide))
    return guess.data.joined(f.tensor(Z), f.tensor(R + predicted(Z))), lengths(R).max()


def _from_slopes(
    f: Hidden, max_units: int | None, activation: str | None
) -> tuple[Inputs, Values, int, list[str]]:
    """First inputs, the answers to polish them on, the count of units, and likely activations."""
    slopes = read_slopes(f, max_units)
    found = find_directions(f, slopes)
    if (shown := len(slopes.span) // found.along.shape[1]) > (max_units or shown):
        raise RecoveryError(Cause.MANY_UNITS(units=shown, most=max_units))
    signals = unit_signals(slopes, found)
    misfits = activation_misfits(slopes.points, signals, [activation] if activation else CURVES)
    best = min(misfits, key=misfits.__getitem__)
    if misfits[best] > UNKNOWN:
        raise RecoveryError(Cause.OTHER_ACTIVATION(tried=", ".join(misfits), share=misfits[best]))
    likely = [name for name in misfits if misfits[name] <= LIKELY * misfits[best]]
    W, missed = input_weights(slopes.points, signals, best, tails="relu" not in likely)
    inputs, outputs = whole_inputs(slopes, found, signals, W, best)
    count = max(shown, f.sphere.dim)
    Z = np.vstack([f.sphere.random(RANDOM * count), f.sphere.aimed(inputs.first(), AIMED * count)])
    data = Values(f.tensor(Z), f.tensor(f.answers(Z)), slopes.white, linear=True)
    if (unsure := missed > UNSURE * missed.quantile(0.2)).any():
        inputs, data = mended(f, inputs, outputs @ data.unwhite, unsure, data)
    return inputs, data, shown, likely


def _completed(f: Hidden, guess: NetworkGuess, shown: int, likely: list[str]) -> NetworkGuess:
    """Polished, and grown for as long as the residual is too large and growth helps."""
    guess = _with_best_activation(polished(guess, f.allowed), likely, f.allowed)
    for _ in range(GROWTHS):
        if MARGIN * _worst(guess) <= f.allowed:
            break
        count = int(np.clip(2 * (shown - guess.inputs.count), 4, f.sphere.dim // 4))
        trial = _with_best_activation(polished(grown(guess, count), f.allowed), likely, f.allowed)
        if not trial.misfit < STALL * guess.misfit:
            break
        guess = pruned(trial)
    return _thinned(pruned(guess), shown, f.allowed)


def _thinned(guess: NetworkGuess, shown: int, allowed: float) -> NetworkGuess:
    """Growth can split one unit between two. Without the spare ones, the others merge them."""
    count = guess.inputs.count - shown
    while count > 0:
        trial = polished(pruned(guess, guess.inputs.count - count), allowed)
        if STALL * trial.misfit < guess.misfit or MARGIN**2 * _worst(trial) <= allowed:
            guess, count = trial, min(count, trial.inputs.count - shown)
        else:
            count //= 2
    return guess


def _with_best_activation(guess: NetworkGuess, likely: list[str], allowed: float) -> NetworkGuess:
    """The forms of GELU differ so little that only a close fit tells them apart."""
    for name in likely:
        if name == guess.inputs.activation or MARGIN**3 * _worst(guess) <= allowed:
            continue
        rival = NetworkGuess(replace(guess.inputs, activation=name), guess.data)
        if rival.misfit < NEAR * guess.misfit:
            rival = descended(rival, 2, STALL, DAMPING / 10)
        if rival.misfit < STALL * guess.misfit:
            guess = polished(rival, allowed)
    return guess


def polished(guess: NetworkGuess, allowed: float, stall: float = STALL) -> NetworkGuess:
    """Until it stalls, or every residual is far below what is allowed."""
    for better in chain([guess], descent(guess, STEPS, stall, DAMPING)):
        if MARGIN**2 * _worst(better) <= allowed:
            break
    return better


def _worst(guess: NetworkGuess) -> float:
    return float((guess.residual @ guess.data.unwhite).norm(dim=1).max())


def _signed(guess: NetworkGuess, norm: Norm) -> tuple[FeedForward, Array]:
    """The network with its units' signs settled, and the linear term that is left."""
    data, weights = guess.data, guess.inputs.weights
    outputs = guess.outputs @ data.unwhite
    rest = data.answers - guess.inputs.values(data.X @ weights) @ outputs
    if not data.linear:
        return _network(guess.inputs, outputs, rest.mean(0), norm), np.zeros((len(data.white),) * 2)
    terms = torch.linalg.pinv(data.X, rtol=1e-6) @ rest
    if len(weights) == 1:  # a unit of the wrong sign leaves −t·o in the linear term
        W = weights[0, :-1]
        own, linear = guess.outputs, terms[:-1] @ data.white
        flipped = solved(W.T @ W * (own @ own.T), (W.T @ linear * own).sum(1), 1e-9) < -0.5
        terms = terms + (weights[0] * flipped) @ outputs
        weights = weights * (1 - 2 * flipped)
    network = _network(replace(guess.inputs, weights=weights), outputs, terms[-1], norm)
    return network, terms[:-1].cpu().numpy()


def _network(inputs: Inputs, outputs: Tensor, offset: Tensor, norm: Norm) -> FeedForward:
    weights, *rest = (x.cpu().numpy() for x in (inputs.weights.mT, outputs, offset))
    return FeedForward._of(weights, rest[0], rest[1], inputs.activation, norm)
