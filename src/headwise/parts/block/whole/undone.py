"""The view of a block with its known network undone, which leaves the heads to read and check."""

import numpy as np

from headwise.arrays import Array, floats, norm, rms
from headwise.models.feed_forward import FeedForward, after_norm
from headwise.models.sphere import Sphere
from headwise.oracle.access import Access, Ask
from headwise.oracle.domain import INSIDE
from headwise.parts.block.whole.reach import PAST_GAIN, ROWS, Reach
from headwise.parts.normed import SurfaceDomain, norm_undone
from headwise.probing import measure
from headwise.probing.findings import Findings

DIGITS = 7  # the learner steers in float32, so finer answers are held to no more
ROUNDS, SOLVED = 40, 3e-8  # of the search for h, and the relative step at which it ends


def network_undone(
    access: Access, reach: Reach, network: FeedForward, rng: np.random.Generator
) -> Access:
    """What the heads give, on normalised tokens. The last is sent large, so h can be solved for."""
    d, size = access.dim, reach.size
    if not reach.parallel:
        Z, step = Sphere(d, False, rng).random(2 * ROWS).reshape(2, ROWS, d)
        gain = rms(after_norm(network, Z + step / 10) - after_norm(network, Z)) * 10 / np.sqrt(d)
        size = max(size, PAST_GAIN * gain)
        # Newton's method, with the network's mean slopes. Outlying weights would slow a plain step.
        Z = Sphere(d, False, rng).random(8 * d)
        change = network(size * Z) - network(-size * Z)
        inverse = np.linalg.inv(np.eye(d) + np.linalg.lstsq(2 * size * Z, change)[0])

    def heads(ask: Ask, X: Array) -> Array:
        X[:, -1] = size * domain.as_last(X[:, -1])
        q = X[:, -1].copy()
        y = floats(ask(X))
        h = y - network(q if reach.parallel else reach.half(q))
        for _ in range(ROUNDS * (not reach.parallel)):
            h += (step := (y - network(h) - h) @ inverse)
            if not norm(step) > SOLVED * norm(h):
                break
        return np.asarray(h - q - reach.offset)

    domain = SurfaceDomain(
        d, np.sqrt(d) / INSIDE, max_length=access.domain.max_length, under=reach.before
    )
    return norm_undone(access.through(heads), reach.before, largest=8 * size).within(domain)


def findings_of(view: Access, rng: np.random.Generator) -> tuple[Findings, Array]:
    """With the last token at which the noise was measured."""
    X = view.domain.sample(ROWS, 3, 0.5, rng)
    added = rms(view.ask(X) - view.ask(X[:, -1:]))
    return measure.findings_at_fixed_last(view, X, added, rng).limited_to(DIGITS), X[0, -1]
