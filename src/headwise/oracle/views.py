"""Views: other functions whose answers are made from the oracle's."""

from headwise.arrays import Array
from headwise.oracle.access import Access, Ask
from headwise.precision import difference


def odd_part(access: Access) -> Access:
    """T(X) − T(−X), which is attention if T is a Transformer (Theorem 5.3)."""

    def answers(ask: Ask, X: Array) -> Array:
        negated = -X  # before the oracle can write to X
        return difference(ask(X), ask(negated))

    return access.through(answers)
