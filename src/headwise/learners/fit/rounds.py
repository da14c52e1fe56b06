"""From answers to a model: grow until the noise is reached, then ask until each head is sure."""

from collections.abc import Callable

import numpy as np

from headwise.errors import Setback
from headwise.learners.fit.growth import better, grown, headless, pruned
from headwise.least_squares.covariance import Fitted, with_uncertainty
from headwise.least_squares.descent import Data, converged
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
COSTLY = 400  # parameters at which a round takes about a second; it grows as their square
PATIENCE = 6  # rounds of growth that may fail in a row; fewer for large models
NEARLY = (2 / MAX_HEADS) ** 0.5  # of the residual is left when one round should find all the rest
FALL = 2 / 3  # of the residual is about the most that the stronger of two heads leaves
IDLE = 4.5  # rounds at COSTLY parameters that may leave more: three at d = 8 with 6 heads
SURE = 7e-3  # the uncertainty past which more answers are asked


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
    while True:
        # One head is enough to confirm a good fit, and at d = 1 a second only mimics the first.
        single = misfit < 2 or (best.dim == 1 and not failures)
        count = min(2 - single, most_heads(*best.skip.shape) - len(best.heads))
        data = source(queries_for(best, len(best.heads) + count, SEARCHING))
        # The last round is judged here, where new answers show what it merely overfitted.
        if (now := data.misfit(best)) < FALL * before or misfit < AT_NOISE:
            idle = 0.0
        elif most_idle < np.inf and now < NEARLY * data.misfit(headless(data)):
            # In a tiny layer the work is in the loops over heads.
            idle += max((parameter_count(best) / COSTLY) ** 2, len(best.heads) / MAX_HEADS)
        if idle > most_idle or (not count and AT_NOISE <= misfit < np.inf):
            break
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


def finish(
    layer: Layer, samples: Samples, scale: float, noisy: bool, rng: np.random.Generator
) -> Fitted:
    """Fit with each answer weighted by its rounding, on more answers while a head is unsure."""
    count = searched = queries_for(layer, len(layer.heads), FINISHING if noisy else SEARCHING)
    while True:
        data = samples.reweighted(layer, samples.at_least(count))
        layer = converged(layer, data)
        found = with_uncertainty(layer, data, rng)
        worst = max(found.errors.values(), default=0.0)
        # A head that fits the noise, or one of two that share a true head's work, shows here.
        if worst > SURE or len(canonical(found.layer).heads) < len(layer.heads):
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
        count = min(most, int(len(data.X) * 1.3 * min(2, worst / SURE) ** 2))
