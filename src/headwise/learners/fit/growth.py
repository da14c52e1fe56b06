"""Finding the heads by growing and pruning. Spare heads open ways out of local minima."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, norm
from headwise.least_squares.dense import SMALL, Data, descend, with_values
from headwise.least_squares.size import MAX_PARAMETERS
from headwise.least_squares.tangent import parameter_count
from headwise.models.head import Head
from headwise.models.layer import Layer
from headwise.models.matrix import Matrix
from headwise.models.response import last_with_one

CANDIDATES = 12  # random heads tried for each one added
PENALTY = 3  # a head must lower χ² by this much for each of its parameters
MULTIPLES = (-1, 0.5, 1.02, 2)  # multiples of a head that is known, which it may stand in for
STEPS = 40
LEG = 8  # steps between looks at the residual of the largest layer that may be fitted
FALLING = 0.97  # a leg that leaves more would need over twenty like it to halve the residual


def grown(layer: Layer, data: Data, count: int, scale: float, rng: np.random.Generator) -> Layer:
    """The fit with `count` more heads. `scale` is the size of entry that gives scores of one."""
    d, k = layer.skip.shape
    for _ in range(count):
        sizes = rng.uniform(0.3, 1.5, CANDIDATES) / (scale**2 * d)
        options = [(size * rng.standard_normal((d, d)), np.zeros(d)) for size in sizes]
        # Two tokens cannot tell a head from its negative, so three often settle on the wrong one.
        options += [(f * h.W.dense(), f * h.bias) for h in layer.heads for f in MULTIPLES]
        heads = [Head(Matrix(W), bias, Matrix(np.zeros((d, k)))) for W, bias in options]
        layer = _best(layer, [(*layer.heads, head) for head in heads], data)
    if parameter_count(layer) + d * (d + 1 + k) <= MAX_PARAMETERS:
        return descend(layer, data, 1e-2, _steps(layer), 0.99)
    # Steps cost the most here, and too many heads or another function would use them all.
    for leg in range(STEPS // LEG):
        before, layer = data.misfit(layer), descend(layer, data, 1e-4 if leg else 1e-2, LEG, 0.99)
        if not 1 < data.misfit(layer) < FALLING * before:
            break
    return layer


def headless(layer: Layer, data: Data) -> Layer:
    """The best fit with no heads."""
    return _best(layer, [()], data)


def pruned(layer: Layer, data: Data, floor: float) -> Layer:
    """The fit without the heads that explain too little. A misfit of `floor` is perfect."""
    while layer.heads:
        fewer = [layer.heads[:h] + layer.heads[h + 1 :] for h in range(len(layer.heads))]
        trial = descend(_best(layer, fewer, data), data, 1e-4, _steps(layer) // 3, 0.99)
        if data.misfit(trial) > floor and better(layer, trial, data):
            break
        layer = trial
    return layer


def better(layer: Layer, than: Layer, data: Data) -> bool:
    """Whether `layer` fits better by more than its extra heads, or chance, can explain."""
    d, k = layer.skip.shape
    extra = max(len(layer.heads) - len(than.heads), 0.1) * d * (d + 1 + k)
    margin = 1 + PENALTY * extra / data.answers.size
    return bool(data.misfit(than) > np.sqrt(margin) * data.misfit(layer))


def _steps(layer: Layer) -> int:
    return STEPS * (4 if parameter_count(layer) <= SMALL else 1)


def _best(layer: Layer, choices: list[tuple[Head, ...]], data: Data) -> Layer:
    """The best choice of heads, each with the values, skip and offset that suit it."""
    target = data.weights * data.answers
    means = {head: data.weights * head.mean_token(data.X) for head in set().union(*choices)}
    linear = data.weights * last_with_one(data.X)

    def fitted(heads: tuple[Head, ...]) -> tuple[float, Array]:
        design = np.hstack([*(means[head] for head in heads), linear])
        gram = design.T @ design
        gram += np.diag(1e-12 * gram.diagonal() + 1e-300)
        solution = np.linalg.solve(gram, design.T @ target)
        return norm(target - design @ solution), solution

    fits = [fitted(heads) for heads in choices]
    choice = int(np.argmin([misfit for misfit, _ in fits]))
    return with_values(replace(layer, heads=choices[choice]), fits[choice][1])
