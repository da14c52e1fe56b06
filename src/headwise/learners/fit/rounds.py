"""From answers to a model: grow until the noise is reached, then ask until each head is sure."""

from collections.abc import Callable

import numpy as np

from headwise.errors import Setback
from headwise.learners.fit.growth import FALLING, LEG, better, grown, headless, pruned
from headwise.least_squares.covariance import Fitted, with_uncertainty
from headwise.least_squares.dense import SMALL, Data, converged, converging
from headwise.least_squares.samples import Samples
from headwise.least_squares.size import FINISHING, MAX_HEADS, SEARCHING, most_heads, queries_for
from headwise.least_squares.tangent import parameter_count
from headwise.models.canonical import canonical, has_twins
from headwise.models.layer import Layer

Source = Callable[[int], Data]  # all the answers so far, with more if there are under so many

MAX_ENTRIES = 20_000_000  # in the Jacobian
MAX_ANSWERS = 100_000
REGROWN = 20_000  # the most answers on which growth is tried again
AT_NOISE = 8  # the largest misfit that the probe's rough figure for the noise allows
CLOSE = 2  # the largest misfit that it usually leaves
COSTLY = 400  # parameters at which a round takes about a second; it grows as their square
PATIENCE = 6  # rounds of growth that may fail in a row; fewer for large models
NEARLY = (2 / MAX_HEADS) ** 0.5  # below this share of the residual, one more round should do
FALL = 2 / 3  # a round that finds a true head leaves about this share of the residual, or less
IDLE = 4.5  # the work allowed on rounds that leave more, in rounds at `COSTLY` parameters
SURE = 7e-3  # the uncertainty past which more answers are asked
SURELY_KEPT = 0.1  # a head this sure stands far above the noise, so pruning would keep it
UNDETERMINED = 1  # the uncertainty at which the answers do not fix a head at all
SINGULAR = 100  # an uncertainty that even `MAX_ANSWERS` cannot bring below `UNDETERMINED`


def search(
    best: Layer,
    source: Source,
    scale: float,
    noisy: bool,
    rng: np.random.Generator,
    most_idle: float = np.inf,
) -> Layer:
    """Grow from `best`. `scale` is the size of entry that gives scores of one.

    Each new head fits a little more of a function that is not attention. `most_idle` limits the
    work that is spent on such small gains.
    """
    failures, idle, misfit, before = 0, 0.0, np.inf, np.inf
    simpler, seen = best, 0  # the fit before the last round, and the answers that round had
    while True:
        # One head is enough to confirm a good fit, and at d = 1 a second only mimics the first.
        single = misfit < CLOSE or (best.dim == 1 and not failures)
        count = min(2 - single, most_heads(*best.skip.shape) - len(best.heads))
        data = source(queries_for(best, len(best.heads) + count, SEARCHING))
        # The last round is judged here, where new answers show what it merely overfitted.
        if misfit < AT_NOISE and _overfitted(best, simpler, data, seen):
            return simpler
        if (now := data.misfit(best)) < FALL * before or misfit < CLOSE:
            idle = 0.0
        elif most_idle < np.inf and now < NEARLY * data.misfit(headless(best, data)):
            # In a tiny layer the work is in the loops over heads.
            idle += max((parameter_count(best) / COSTLY) ** 2, len(best.heads) / MAX_HEADS)
        if idle > most_idle and misfit < AT_NOISE:
            return best
        if idle > most_idle or (not count and AT_NOISE <= misfit < np.inf):
            break
        simpler, seen = best, len(data.X)
        before, layer = now, pruned(grown(best, data, count, scale, rng), data, floor=not noisy)
        if better(layer, best, data) and count:
            best, failures = layer, 0
        else:
            failures += 1
        # Noise hides weak heads, so there a round must also fail to find one.
        if (misfit := data.misfit(best)) < AT_NOISE and (failures or not noisy):
            return best
        if failures > PATIENCE // (1 + parameter_count(best) // COSTLY) or not count:
            break
    raise Setback(
        f"the best fit, of {len(best.heads)} heads, stays {misfit:.1e} times above the noise"
    )


def _overfitted(layer: Layer, simpler: Layer, data: Data, seen: int) -> bool:
    """Whether the heads that `simpler` lacks made the answers past the first `seen` no better."""
    if len(layer.heads) <= len(simpler.heads) or len(data.X) == seen or layer.dim == 1:
        return False
    new = Data(data.X[seen:], data.answers[seen:], data.weights[seen:])
    return data.misfit(simpler) < AT_NOISE and new.misfit(simpler) <= new.misfit(layer)


def finish(
    layer: Layer, samples: Samples, scale: float, noisy: bool, rng: np.random.Generator
) -> Fitted:
    """Fit with each answer weighted by its rounding, on more answers while a head is unsure."""
    count = searched = queries_for(layer, len(layer.heads), FINISHING if noisy else SEARCHING)
    expected = np.inf  # the most that the last top-up should have left of the uncertainty
    while True:
        data = samples.reweighted(layer, samples.at_least(count))
        layer = _settled(layer, data, noisy)
        found = with_uncertainty(layer, data, rng)
        worst = _worst(found)
        # A head that fits the noise, or one of two that share a true head's work, shows here.
        merged = len(canonical(found.layer).heads) < len(layer.heads)
        if worst > (SURELY_KEPT if noisy else SURE) or merged:
            fewer = pruned(layer, data, floor=not noisy)
            if len(fewer.heads) < len(layer.heads):
                layer = fewer
                continue
        most = min(MAX_ANSWERS, MAX_ENTRIES // parameter_count(layer)) // layer.outputs
        if worst <= SURE or not noisy or len(data.X) >= most:
            return found
        # Like heads have false minima, whose misfit passes for noise until there are more answers.
        if searched < len(data.X) <= REGROWN and (layer.dim == 1 or has_twins(layer)):
            searched, spare = len(data.X), min(2, most_heads(*layer.skip.shape) - len(layer.heads))
            if better(other := pruned(grown(layer, data, spare, scale, rng), data, 0), layer, data):
                layer = other
                continue
        # A head that fits only rounding or outliers is no surer on more answers.
        if worst > max(expected, UNDETERMINED):
            return found
        count = min(most, int(len(data.X) * 1.3 * min(2, worst / SURE) ** 2))
        # This is half the usual fall, in logarithms.
        expected = min(worst * (len(data.X) / count) ** 0.25, SINGULAR)


def _settled(layer: Layer, data: Data, noisy: bool) -> Layer:
    """Descend to the minimum, but stop a costly descent that has stalled on noise."""
    if parameter_count(layer) <= (SMALL if noisy else COSTLY):
        return converged(layer, data)
    before = data.misfit(layer)
    for step, moved in enumerate(converging(layer, data), 1):
        layer = moved
        if noisy and step % LEG:
            continue
        if (now := data.misfit(layer)) > FALLING * before:
            if not noisy and now < 1:
                break
            # Well above the noise, an unsure head is only chasing what no head can fit.
            unsure = SURELY_KEPT if now > CLOSE else UNDETERMINED
            # With a generator of its own, so that looking changes no query.
            if noisy and _worst(with_uncertainty(layer, data, np.random.default_rng(0))) > unsure:
                break
        before = now
    return layer


def _worst(found: Fitted) -> float:
    return max(found.errors.values(), default=0.0)
