"""The one result type."""

from dataclasses import dataclass

from headwise.arrays import Array
from headwise.models.attention import unwrap
from headwise.models.transformer import Model, attention_of


@dataclass(frozen=True, eq=False)
class Recovery:
    """A model, what it cost, and how well it is known. docs/guarantees.md has the promises."""

    model: Model
    """In canonical form."""
    queries: int
    tokens: int
    largest_norm: float
    """The norm of the longest token sent."""
    queries_by_stage: dict[str, int]
    """For "probe", "learn", "check" and a Transformer's "units". They sum to `queries`."""
    verified: bool
    """True, except on `RecoveryError.partial`."""
    error: float
    """Relative RMS output error on fresh queries that the learner never used."""
    noise: float
    """The oracle's measured relative output noise."""
    uncertainty: Array
    """(H,): each head's estimated relative parameter error."""
    method: object
    """The method that ran, or None from `verify`."""


def ranks(result: Recovery) -> list[int]:
    """For each head, how many singular values of W stand clear of its uncertainty."""
    return [
        int((head.W.singular_values() > 10 * max(uncertainty, 1e-15) * head.strength).sum())
        for head, uncertainty in zip(
            unwrap(attention_of(result.model)).heads, result.uncertainty, strict=True
        )
    ]
