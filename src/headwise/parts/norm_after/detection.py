"""Finding a norm after the residual from single tokens.

The answer to one token x is gain · normalised(x @ linear + offset) + bias. So the answers lie on an
ellipsoid, which gives the gain and the bias, and each then shows x @ linear + offset up to a scale.
"""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, lengths, norm, orthonormal, rms, svd
from headwise.errors import RecoveryError, Setback
from headwise.models.norms import Norm
from headwise.oracle.access import Access
from headwise.probing import measure
from headwise.probing.findings import COARSEST
from headwise.reasons import Cause

HUGE = 2.0**48  # tokens beside which the offset and eps are nothing. Float32 holds its square.
SIZES = 2.0 ** np.arange(-40, 40, 2)
ROUND = 1e-4, 5e-3  # how far eps, and how far bfloat16, may move outputs off an ellipsoid
SHORTFALL = 1e-2  # of an output's square from the sphere's, at which eps is read


def find_norm_after(access: Access, rng: np.random.Generator) -> tuple[Norm, Array, Array] | None:
    """The norm, `linear` and the offset, or None. A norm that cannot be undone raises."""
    X = access.domain.sample(measure.SAMPLES, 1, 1, rng)
    if (noise := noise_on_ellipsoid(access, X, rng)) is None:
        return None
    try:
        if found := _read_norm(access, noise, rng):
            return found
        long, longer = (access.ask(size * X, extreme=True) for size in (2**10, HUGE))
    except Setback:
        raise RecoveryError(Cause.NO_LARGE_TOKENS()) from None
    if not rms(long - longer) < rms(long) / 10:
        raise RecoveryError(Cause.NO_LARGE_TOKENS())
    raise RecoveryError(Cause.COARSE_NORM(noise=noise) if noise > COARSEST else Cause.POST_NORM())


def noise_on_ellipsoid(access: Access, X: Array, rng: np.random.Generator) -> float | None:
    """The relative noise on single tokens X, if answers lie on an ellipsoid along the axes."""
    answers, d = access.ask(X), access.dim
    if answers.shape[1] != d:
        return None
    noise = measure.noise(access, X[:4], rng) / (rms(answers - answers.mean(axis=0)) or 1)
    sizes = 2 ** rng.uniform(3, 7, (3 * d + 20, 1, 1))
    X = access.domain.sample(len(sizes), 1, sizes, rng)
    if rms(access.ask(X[:8])) > 2 * rms(access.ask(X[:8] / 4)):  # so a few queries rule most out
        return None
    answers = access.ask(X)
    answers = answers - answers.mean(axis=0)
    design = np.hstack([answers, answers**2])
    design /= lengths(design.T).clip(min=1e-300)
    misfit = design @ np.linalg.lstsq(design, np.ones(len(X)))[0] - 1
    return noise if norm(misfit) / np.sqrt(d + 20) < np.clip(3 * noise, *ROUND) else None


def _read_norm(
    access: Access, noise: float, rng: np.random.Generator
) -> tuple[Norm, Array, Array] | None:
    """The norm, `linear` and the offset. It is None if they do not predict other answers."""
    d = access.dim
    basis, extra = orthonormal(d, d, rng), orthonormal(1, d, rng)
    X = np.vstack([basis, basis + extra, extra, -basis[:8]])
    answers = access.ask(HUGE * X[:, None], extreme=True)
    bias = np.mean(answers[: len(basis[:8])] + answers[2 * d + 1 :], axis=0) / 2
    if not (after := _with_gain(answers - bias, bias, noise)):
        return None

    def directions(X: Array) -> Array:
        return after.centred((access.ask(X[:, None], extreme=True) - bias) / after.gain)

    # The answer to a sum lies between those to its terms, which gives the ratio of their scales.
    alone, sums, (pivot, *_) = np.split(after.centred((answers - bias) / after.gain), [d, 2 * d])
    pairs = np.stack([alone, np.broadcast_to(pivot, alone.shape)], axis=2)
    shares = (np.linalg.pinv(pairs) @ sums[:, :, None])[..., 0]
    linear = basis.T @ (alone * (shares[:, 0] / shares[:, 1])[:, None]) / np.sqrt(d)

    rising = directions(SIZES[:, None] * extra)
    along, start = np.linalg.lstsq(np.vstack([extra @ linear, rising[0]]).T, rising.T, 1e-14)[0]
    rung = np.argmin(np.abs(along * norm(extra @ linear) / np.sqrt(d) - 0.6))
    offset = start[rung] * rising[0] * SIZES[rung] / along[rung]

    # Near the token whose output is zero, eps holds the answers inside the sphere.
    X = np.linalg.lstsq(linear.T, -offset, 1e-6)[0] + SIZES[:, None] * extra
    shortfall = 1 - np.mean(directions(X) ** 2, axis=1)
    eps = 0.0
    if len(seen := np.flatnonzero(shortfall > max(SHORTFALL / 4, 10 * noise))):
        rung = seen[-1]
        eps = np.mean((X[rung] @ linear + offset) ** 2) / max(1 / shortfall[rung] - 1, 1e-9)

    X = rng.standard_normal((16, d)) * SIZES[16:24].repeat(2)[:, None]
    predicted = (after := replace(after, eps=eps)).normalised(X @ linear + offset)
    error = rms(directions(X) - predicted) / np.sqrt(d)
    return (after, linear, offset) if error < min(1e3 * noise + 1e-9, 0.1) else None


def _with_gain(centred: Array, bias: Array, noise: float) -> Norm | None:
    """Under a LayerNorm, the answers less the bias lie in a hyperplane whose normal is 1/gain."""
    d, sizes = len(bias), lengths(centred.T)
    if not sizes.all():
        return None
    normal = svd(centred / sizes)[2][-1] / sizes
    squares = centred**2 @ normal**2
    if normal.all() and squares.std() < max(30 * noise, 1e-9) * squares.mean():
        return Norm("layer", "after", 0, np.sqrt(squares.mean() / d) / normal, bias)
    inverse = np.linalg.lstsq((centred / sizes) ** 2, np.full(len(centred), d))[0]
    return Norm("rms", "after", 0, sizes / np.sqrt(inverse), bias) if inverse.min() > 0 else None
