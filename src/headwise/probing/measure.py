"""The probe's measurements. They give numbers, and draw no conclusions."""

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative, rms
from headwise.oracle.access import Access
from headwise.oracle.domain import Domain
from headwise.probing.findings import LARGE, Findings

SAMPLES = 12
RUNGS = 4.0 ** np.arange(-5, 6)  # token sizes that suit weights from 1e-6 to 1e6
LEAP = 1e9  # the most that tokens grow at once, in search of answers that vary
LARGEST = 1e18  # squares of larger tokens would overflow in float32
SINGLE = 2.0**-23  # float32's rounding
ORDERED = 6  # times the noise: a swap that moves the answers by more is no mere rounding


def offset_rounding(
    access: Access, variation: float, offset: Array, rng: np.random.Generator
) -> float:
    """The offset's own rounding, where so little varies beside it that this can matter."""
    if variation > SINGLE * 1e3 * norm(offset):
        return 0.0
    precision = large_scale(access, LARGE, norm(offset), rng)[1]
    return 4 * norm(offset) * float(np.clip(precision, EPSILON, SINGLE))


def large_scale(
    access: Access, size: float, background: float, rng: np.random.Generator
) -> tuple[float, float]:
    """Find a token size, from `size` up, whose answers dwarf `background`, and the noise there."""
    bend, varied = nonlinearity(access, size, rng, may_overflow=True)
    while varied <= 30 * background and size < LARGEST:
        larger = size * (min(LARGE * background / varied, LEAP) if varied else LEAP)
        if larger > access.domain.largest_scale:
            break
        far = nonlinearity(access, larger, rng, may_overflow=True)
        clipped = far[1] < 4 * varied or relative(*far) > 4 * relative(bend, varied) + 1e-6
        if far[0] == np.inf or (varied and clipped):
            break
        size, (bend, varied) = larger, far
    return size, relative(bend, varied)


def row_mixing(access: Access, X: Array, answers: Array, rng: np.random.Generator) -> float:
    """How far answers move when the other rows of their batch are replaced."""
    other = X.copy()
    other[::2] = access.domain.shrink(rng.standard_normal(other[::2].shape))
    return rms((access.ask(other) - answers)[1::2])


def nonlinearity(
    access: Access, scale: float, rng: np.random.Generator, may_overflow: bool = False
) -> tuple[float, float]:
    """How far answers to single tokens are from linear, and how far they vary."""
    coordinates = rng.standard_normal((SAMPLES, 2))
    tokens = scale * (coordinates @ rng.standard_normal((2, access.dim)))[:, None] / np.sqrt(2)
    ask = access.ask_unchecked if may_overflow else access.ask
    answers = ask(access.domain.shrink(tokens))
    if not np.isfinite(answers).all():
        return np.inf, 1.0
    design = np.column_stack([np.ones(SAMPLES), coordinates])
    return _misfit(design, answers), rms(answers - answers.mean(axis=0))


def soft_scale(access: Access, X: Array, offset: Array, floor: float) -> float:
    """The least token size at which attention moves fast, from uniform towards hard."""
    X, largest = X / rms(X.ravel()), access.domain.largest_scale
    rungs = np.array([rung for rung in RUNGS if access.domain.contains(rung * X)])
    if len(rungs) < 2:
        return float(largest)
    answers = access.ask_unchecked(np.concatenate([rung * X for rung in rungs]))
    slopes = (answers - offset).reshape(len(rungs), -1) / rungs[:, None]
    slopes[~np.isfinite(slopes)] = np.nan
    moves = np.linalg.norm(np.diff(slopes, axis=0), axis=1) / np.sqrt(len(X))
    clear = np.nan_to_num(moves - 10 * floor / np.minimum(rungs[:-1], 1), nan=0)
    if clear.max() <= 0:
        return min(1.0, largest)
    first = int(np.argmax(clear > clear.max() / 3))
    # If the last step is the first fast one, the domain ends before attention gets any harder.
    cut_short = first == len(clear) - 1 and len(rungs) < len(RUNGS)
    return largest if cut_short else float(min(2 * rungs[first], largest))


def reordering(access: Access, X: Array, answers: Array) -> float:
    """How far answers move when the tokens are shuffled and each is sent three times."""
    order = [1, 0, 2] * (access.domain.length(9) // 3)
    return rms(access.ask(X[:, order]) - answers)


def roughness(access: Access, X: Array, defect: float, rng: np.random.Generator) -> float:
    """The residual of a cubic along short lines, which holds the noise and nothing smooth."""
    t = rng.uniform(-1, 1, 7)
    extent = min(np.sqrt(defect), 0.05)  # many steps of any rounding as large as the defect
    while True:
        lines = X[:, None] + extent * t[:, None, None] * np.roll(X, 1, axis=0)[:, None]
        answers = np.split(access.ask(access.domain.shrink(np.concatenate(lines))), len(X))
        # A line that crosses few steps of a coarse rounding shows little of it.
        tied = np.mean(np.diff(np.sort(answers, axis=1), axis=1) == 0)
        if tied < 0.5 or extent > 0.5:
            break
        extent *= 4
    # One line may cross the place where a sharp head changes its mind.
    return sorted(_misfit(np.vander(t, 4), line) for line in answers)[-2]


def _misfit(design: Array, answers: Array) -> float:
    centred = answers - answers[0]
    residual = centred - design @ np.linalg.lstsq(design, centred)[0]
    return norm(residual) / float(np.sqrt(design.shape[0] - design.shape[1]))


def noise(access: Access, X: Array, rng: np.random.Generator) -> float:
    """The roughness on lines that are short enough for nothing smooth to be left in it."""
    answers = access.ask(X)
    size, defect = rms(answers - answers.mean(axis=0)) or 1, 1e-5
    for _ in range(3):
        rough = roughness(access, X, defect, rng)
        if 0.1 < (found := max(rough / size, EPSILON)) / defect < 10:
            break
        defect = found
    return rough


def findings_at_fixed_last(
    access: Access, X: Array, size: float, rng: np.random.Generator
) -> Findings:
    """Findings from moving only the earlier tokens, for a block or a norm after.

    `probe` needs linear answers to single tokens, which these lack. Answers to X vary by `size`.
    """
    fixed = access.through(lambda ask, Y: ask(np.hstack([Y[:, :-1], X[:1, -1:].repeat(len(Y), 0)])))
    floor = max(noise(fixed.within(Domain(access.dim)), X[:4] / 2, rng), EPSILON * size)
    answers, precision = access.ask(X), floor / size
    rotary = bool(rms(access.ask(X[:, [1, 0, 2]]) - answers) > ORDERED * floor)
    digits, offset = max(round(-np.log10(precision)), 1), np.zeros(answers.shape[1])
    return Findings(0.5, precision, precision, floor, offset, digits, 0.5, size, rotary)
