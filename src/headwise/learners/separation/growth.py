"""Counting the heads on a slice: add heads while they explain more than noise would."""

import numpy as np

from headwise.arrays import Array, lengths, norm
from headwise.learners.separation.slices import SliceFit
from headwise.probing.findings import COARSEST

CANDIDATES = 12  # random keys tried for each head that is added
MULTIPLES = (-1, 0.5, 2)  # of each known key are tried too, since keys may be parallel
PENALTY = 2.5  # a head must explain this many times what its parameters would fit of pure noise
AT_NOISE = 30  # the largest misfit that the probe's rough figure for the noise allows
ROUGH, FINE = (12, 0.97), (40, 0.999)  # steps of descent, and the share of misfit that ends it


def search(fit: SliceFit, most: int, soft: float, rng: np.random.Generator) -> SliceFit:
    """Grow up to `most` heads, until some tries in a row gain nothing. Then prune.

    `soft` is the length of a random step that scores about one.
    """
    failures = 0
    while failures < _patience(fit) and len(fit.keys) < most:
        trial = fit
        for _ in range(min(1 + failures, most - len(fit.keys))):
            trial = _with_one_more(trial, soft, rng)
        if better(trial := trial.descended(*ROUGH), fit):
            fit, failures = trial, 0
            # A spare head opens a way out of a false minimum, and is then no longer needed.
            if fit.removal_costs().min() < _threshold(fit) * fit.misfit**2:
                fit = pruned(fit)
        else:
            failures += 1
    fit = fit.descended(*FINE)
    return pruned(fit).descended(*FINE) if fit.over_noise < AT_NOISE else fit


def pruned(fit: SliceFit) -> SliceFit:
    while len(fit.keys):
        keys = np.delete(fit.keys, fit.removal_costs().argmin(), axis=0)
        if better(fit, trial := SliceFit(fit.data, keys).descended(*ROUGH)):
            break
        fit = trial
    return fit


def _patience(fit: SliceFit) -> int:
    """Each failed try adds one more head at once, since some heads help only together."""
    return 1 if _exact(fit) else 2 if fit.over_noise < AT_NOISE else 4


def _exact(fit: SliceFit) -> bool:
    return fit.data.precision < COARSEST and fit.over_noise < AT_NOISE


def better(fit: SliceFit, than: SliceFit, hidden: int = 0) -> bool:
    """Whether the fit gains more than its extra heads would, with `hidden` more than it shows."""
    extra = len(fit.keys) + hidden - len(than.keys)
    left = max(fit.misfit, fit.data.noise / AT_NOISE)  # any less is luck, as on a linear oracle
    return bool(than.misfit**2 > (1 + extra * _threshold(fit)) * left**2)


def _threshold(fit: SliceFit) -> float:
    """The share of the squared misfit that one head must explain."""
    count, p = fit.data.steps.shape
    if _exact(fit):  # rounding has patterns of its own, which a head could partly fit
        return 1.0
    if fit.over_noise < AT_NOISE:
        energy = lengths(fit.residual) ** 2  # a few noisy answers are easier to fit than many
        count = energy.sum() ** 2 / (energy @ energy)
        return float(PENALTY * (p + 1) / count * len(energy) / (len(energy) - fit.span.shape[1]))
    return float(PENALTY * (p + 1) / max(count - fit.span.shape[1], p))


def _with_one_more(fit: SliceFit, soft: float, rng: np.random.Generator) -> SliceFit:
    steps, keys = fit.data.steps, fit.keys
    # Each random key has scores of about one on some step, whatever the steps' shape.
    drawn: Array = rng.standard_normal((CANDIDATES, steps.shape[1])) / np.sqrt(np.mean(steps**2, 0))
    drawn *= norm(steps) / np.sqrt(steps.size) / rng.choice(lengths(steps), (CANDIDATES, 1))
    drawn *= min(1, 3 * lengths(steps).max() / soft)  # or less, if all the heads are faint
    near = keys + 0.3 * lengths(keys)[:, None] * rng.standard_normal(keys.shape) / np.sqrt(
        keys.shape[1]
    )
    candidates = np.vstack([drawn, near, *(factor * keys for factor in MULTIPLES)])
    return SliceFit(fit.data, np.vstack([keys, candidates[fit.gains(candidates).argmax()]]))
