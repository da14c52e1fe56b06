"""From labels to values: bisection finds sequences whose output is zero."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import EPSILON, Array, norm, svd
from headwise.errors import OracleError, RecoveryError, Setback
from headwise.oracle.access import Access
from headwise.oracle.domain import Domain

SAMPLES = 128
BITS = 50  # past this, float64 tokens have no room between them
SCALES = 2.0 ** np.arange(-7, 8)  # token sizes that suit weights from 1e-4 to 1e4
EMPHASES = 2.0 ** np.arange(-1, 10, 0.5)
# The share of labels that the last token alone should predict. With less, layers whose output is
# small everywhere fit the boundary too well, and with more, the last token cannot vary along Σv.
PREDICTED = 0.9
NO_SUM = (
    "Refused, since {}. So it is when the values sum to zero, or nearly: labels then give no "
    "scale to measure the heads by, and |Σv| cannot be made 1."
)


@dataclass(frozen=True)
class Brackets:
    """Pairs of sequences, labelled False and True, with the decision boundary between them."""

    below: Array
    above: Array

    @property
    def middle(self) -> Array:
        return np.asarray((self.below + self.above) / 2)

    def __add__(self, other: "Brackets") -> "Brackets":
        return Brackets(np.vstack([self.below, other.below]), np.vstack([self.above, other.above]))

    def narrowed(self, access: Access, bits: int) -> "Brackets":
        """Halve them all, side by side, so many times."""
        below, above = self.below, self.above
        for _ in range(bits):
            middle = (below + above) / 2
            high = label(access, middle)[:, None, None]
            below, above = np.where(high, below, middle), np.where(high, middle, above)
        return Brackets(below, above)


def label(access: Access, X: Array) -> Array:
    return np.asarray(access.ask(X)[:, 0] > 0)


def straddle(access: Access, draw: Callable[[int], Array], count: int) -> Brackets:
    """So many pairs of fresh sequences with opposite labels."""
    X = draw(2 * count)
    high = label(access, X)
    while (have := min(high.sum(), (~high).sum())) < count:
        if len(X) > 40 * count:
            raise Setback("nearly all labels are the same, as under a large offset")
        X = np.concatenate([X, more := draw(min(3 * (count - have) + 8, len(X)))])
        high = np.append(high, label(access, more))
    return Brackets(X[~high][:count], X[high][:count])


@dataclass(frozen=True)
class LabelFindings:
    """A single token's output is q·linear + offset, in the unit that makes |linear| = 1."""

    linear: Array
    offset: float
    noise: float
    domain: Domain
    scale: float = 1.0  # entries of this size give scores of order one
    emphasis: float = 1.0  # multiplies the last token, and divides the others' distance from it

    @property
    def bits(self) -> int:
        """The halvings that are worth their labels."""
        return min(BITS, int(-np.log2(self.noise)) + 2)

    def shaped(self, Z: Array) -> Array:
        """Standard normal sequences, made to suit the layer."""
        q = Z[:, -1:] * self.emphasis
        X = self.scale * np.concatenate([q + Z[:, :-1] / self.emphasis, q], axis=1)
        return self.domain.project(X - self.offset * self.linear)  # the shift cancels the offset

    def draw(self, count: int, length: int, rng: np.random.Generator) -> Array:
        sizes = 2 ** rng.uniform(0.5, 2, (count, 1, 1))
        return self.shaped(sizes * rng.standard_normal((count, length, len(self.linear))))


def probe_labels(access: Access, rng: np.random.Generator) -> LabelFindings:
    Z = rng.standard_normal((SAMPLES, 3, access.dim))
    _require_sound(access, access.domain.project(Z))
    findings = _hyperplane(access, rng)

    for emphasis in EMPHASES:
        X = (findings := replace(findings, emphasis=emphasis)).shaped(Z)
        alone = X[:, -1] @ findings.linear + findings.offset > 0
        if np.mean(label(access, X) == alone) >= PREDICTED:
            break
    else:
        raise RecoveryError(NO_SUM.format("a last token, however long, does not decide the label"))

    # Scaling a sequence changes its label only by moving the attention.
    sizes = SCALES[max(2 * access.domain.largest_scale, SCALES[0]) >= SCALES]
    labels = np.array([label(access, replace(findings, scale=s).shaped(Z)) for s in sizes])
    flips = (labels[1:] != labels[:-1]).sum(axis=1) ** 2
    middle = np.exp(np.average(np.log(sizes[:-1]), weights=flips)) if flips.any() else 1.0
    findings = replace(findings, scale=float(min(middle, access.domain.largest_scale)))
    _add_spot_check(access, findings, rng)
    return findings


def _add_spot_check(access: Access, findings: LabelFindings, rng: np.random.Generator) -> None:
    """Keep labels so near the boundary that another oracle would change them, but no rounding."""
    with suppress(Setback):
        wide = straddle(access, lambda count: findings.draw(count, 3, rng), 8)
        near = wide.narrowed(access, max(findings.bits - 14, 8))
        access.replay.spot_check_next("boundary")
        label(access, np.vstack([near.below, near.above]))
        access.replay.record_noise(0, 0)


def _require_sound(access: Access, X: Array) -> None:
    labels = label(access, X)
    if np.mean(label(access, X) != labels) > 0.02:
        raise OracleError(
            "The oracle's labels for the same batch differ. Dropout or noise is probably on, "
            "and bisection needs labels that repeat."
        )
    other = X.copy()
    other[::2] = X[::2, ::-1]
    if np.mean((label(access, other) != labels)[1::2]) > 0.02:
        raise OracleError(
            "Rows of a batch affect each other's labels. The input is (batch, n, dim)."
        )
    if np.ptp(labels.astype(int)) == 0 and np.all(
        label(access, access.domain.project(1e6 * X)) == labels
    ):
        raise RecoveryError(
            f"The oracle is constant: every label is {bool(labels[0])}, so there is no boundary "
            "to find. It must return `output > 0` for a layer whose output takes both signs."
        )


def _hyperplane(access: Access, rng: np.random.Generator) -> LabelFindings:
    """The boundary among single tokens."""
    d = access.dim

    def draw(count: int) -> Array:
        return access.domain.project(4 * rng.standard_normal((count, 1, d)))

    try:
        wide = straddle(access, draw, 2 * d + 8)
    except Setback:
        raise RecoveryError(
            NO_SUM.format("single tokens all get one label") + " A large offset does that too."
        ) from None
    points = wide.narrowed(access, BITS + 2).middle[:, 0]
    _, sizes, turn = svd(np.column_stack([points, np.ones(len(points))]))
    plane = turn[-1] / norm(turn[-1, :-1])
    plane *= np.sign(np.sum((wide.above - wide.below) @ plane[:-1]))
    noise = max(sizes[-1] / norm(turn[-1, :-1]) / norm(wide.above) * np.sqrt(d), 8 * EPSILON)
    if noise > 1e-3:
        raise RecoveryError(
            NO_SUM.format("no hyperplane parts the labels of single tokens")
            + " Or the oracle is too coarse, or not an attention layer alone."
        )
    return LabelFindings(plane[:-1], float(plane[-1]), float(noise), access.domain)
