"""Sites: the heads at one last token, for layers in which steps cannot simply start from it.

At a site every query is [x, q, q], with x near a centre. Each head is then a logistic unit in x,
with an unknown shift in its score and in its value.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from headwise.arrays import Array
from headwise.learners.scores.differences import Differences
from headwise.learners.separation.keys import find_keys
from headwise.learners.separation.slices import COPIES
from headwise.learners.separation.values import find_values
from headwise.models.matrix import Matrix
from headwise.oracle.access import Access, Ask
from headwise.oracle.domain import Domain

Added = Callable[[Ask, Array], Array]  # from sequences, what the heads add, up to a constant


def site(
    g: Differences, q: Array, centre: Array, added: Added = lambda ask, X: ask(X)
) -> Differences:
    """Differences from the answer at `centre`."""

    def answers(ask: Ask, X: Array) -> Array:
        return added(ask, np.hstack([X[:, :1], np.broadcast_to(q, (len(X), COPIES, len(q)))]))

    domain = g.access.domain
    access: Access = g.access.through(answers, Domain(domain.dim, domain.norm, domain.entry))
    start = access.ask(centre[None, None])[0]
    access = access.through(lambda ask, X: ask(X) - start)
    findings = replace(g.findings, offset=np.zeros(len(start)))
    return Differences(access, findings, np.zeros(g.linear.shape), centre, g.basis, g.rng, True)


def values_at(g: Differences, soft: float) -> list[Matrix]:
    keys = find_keys(g, soft)
    return find_values(g, keys, soft) if len(keys.vectors) else []
