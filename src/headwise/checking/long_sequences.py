"""The check on long sequences, for behaviour that short ones do not show, such as a window."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from headwise.arrays import Array, dots, lengths, norm, relative, safe_lengths, unit
from headwise.checking.sampling import Sampler, finite_sample, sampler
from headwise.checking.ties import error_at_ties
from headwise.checking.verdict import NOISE_SLACK, Check, Verdict
from headwise.errors import OracleError
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain
from headwise.oracle.calls import not_finite
from headwise.oracle.domain import Domain
from headwise.reasons import Cause

ROWS = 10  # sequences at each length
STEP = 3  # each length is this many times the one before, so the longest is 2/3 of the cost
OUTLIERS = 1  # rows that may fall on the other side of a sharp head's boundary
LEAD = 6  # a score this far above all the others together takes 99.75% of the attention
FARTHEST = 8  # the first token moves by at most this many times the others' norm
SUMMING = 0.1  # a sum that loses more than this share to rounding is another function

# The relative error at a length. It is zero if noise explains it, and None if there is no answer.
ErrorAt = Callable[[int], float | None]


def with_ties_and_long(
    layer: Layer, short: Verdict, check: Check, sample: Sampler | None = None
) -> Verdict:
    """Take a verdict on short sequences further, for as long as the model passes."""
    sample = sample or sampler(layer)
    if not short.objection:
        short = short.with_error(error_at_ties(layer, sample, check, short.uncertainty))
    if short.objection:
        return short
    long = LongSequences(layer, short, check)
    return long.verdict(partial(long.error_at, sample))


@dataclass(frozen=True)
class LongSequences:
    """Long sequences for a model that has passed on short ones, and the residuals to allow."""

    layer: Layer
    short: Verdict
    check: Check

    def allowed(self, X: Array) -> Array:
        """The largest residual that noise, rounding and the model's known error can give."""
        gain, findings = rounding_gain(self.layer.rounded, X), self.check.findings
        if self.layer.digits is None:
            precision, noise = findings.precision, findings.expected_noise(gain)
        else:
            precision, noise = findings.noise, findings.noise * gain
        summing = min(X.shape[1] * precision, SUMMING)  # at worst, every term is rounded alike
        return np.asarray(NOISE_SLACK * np.hypot(noise, self.short.error * gain) + summing * gain)

    def error_at(self, sample: Sampler, length: int) -> float | None:
        domain, layer = self.check.domain, self.layer.rounded
        X = aimed_at_first(
            layer, domain.sample(ROWS, length, self.check.findings.scale, self.check.rng), domain
        )
        finite, found = finite_sample(self.check.access, sample, X)
        aimed = np.arange(ROWS) < _aimed_rows(ROWS)
        if found is None or not (finite | aimed).all():  # high scores alone may overflow
            return None
        missed = safe_lengths(found.residual)
        if np.sum(missed > self.allowed(found.X)) <= OUTLIERS:
            return 0.0
        # An offset or a skip must not make the heads' error look small.
        attended = np.sum([head(found.X) for head in layer.heads] or [found.answers], axis=0)
        return max(
            relative(norm(missed[rows]), min(norm(found.answers[rows]), norm(attended[rows])))
            for rows in (aimed[finite], ~aimed[finite])
        )

    def verdict(self, error_at: ErrorAt) -> Verdict:
        """Extend the verdict to the domain's `max_length`, or as far as the oracle answers."""
        result, exact = self.short, self.short.length  # up to `exact`, noise explains every error
        ladder = _ladder(result.length, self.check.domain.max_length or 0)
        refused = False
        self.check.access.ledger.expect(ROWS * len(ladder))
        while ladder:
            if (error := _unless_oracle_fails(error_at, length := ladder.pop(0))) is None:
                longest = self._longest_answered(result.length, length)
                if refused:  # it answers one such sequence, but not a batch of them
                    longest = min(longest, (result.length + length) // 2)
                ladder, refused = [longest] * (longest > result.length), True
                continue
            result = replace(result, error=max(result.error, error), length=length)
            if not error <= result.limit:
                # Coarse answers can hide a fault once, and the length that is named must pass.
                last = _last_good_length(
                    lambda n: all(_unless_oracle_fails(error_at, n) == 0 for _ in range(2)),
                    exact,
                    length,
                )
                refusal = result.refused(_objection(last, length, error), final=True)
                return replace(refusal, advice=(Cause.SHORTER(length=last),))
            exact = length if result.error == self.short.error and not error else exact
        return result

    def _longest_answered(self, answered: int, refused: int) -> int:
        def answers(length: int) -> bool | None:
            X = self.check.domain.sample(1, length, self.check.findings.scale, self.check.rng)
            return None if not_finite(self.check.access.ask_raw(X)).any() else True

        longest = _last_good_length(
            lambda n: bool(_unless_oracle_fails(answers, n)), answered, refused
        )
        # If the oracle now fails on short sequences too, the length was not the cause.
        self.check.access.ask(
            self.check.domain.sample(1, 3, self.check.findings.scale, self.check.rng)
        )
        return longest


def aimed_at_first(layer: Layer, X: Array, domain: Domain) -> Array:
    """Move the first token of the leading rows, so that one head in each attends to it alone.

    A window drops that token first, and otherwise it would have a weight of about 1/n.
    """
    X, heads = X.copy(), sorted(layer.heads, key=lambda head: -head.v.norm)
    for row in range(_aimed_rows(len(X)) if heads else 0):
        x = X[row]
        key = heads[row % len(heads)].keys(x[-1])
        x[0] *= 2
        lacking = max(np.logaddexp.reduce(dots(x[1:] - x[0], key)) + LEAD, 0)
        x[0] += unit(key) * min(relative(lacking, norm(key)), FARTHEST * lengths(x[1:]).mean())
    return domain.project(X)


def _aimed_rows(count: int) -> int:
    """How many rows are aimed. The others meet faults in the tokens of little weight."""
    return 2 * count // 3


def _ladder(shortest: int, longest: int) -> list[int]:
    ladder = [longest] if longest > shortest else []
    while ladder and ladder[0] // STEP >= 2 * shortest:
        ladder.insert(0, ladder[0] // STEP)
    return ladder


def _unless_oracle_fails(measure: ErrorAt, length: int) -> float | None:
    """None if the oracle fails twice running. One failure may be a passing one."""
    for _ in range(2):
        with suppress(OracleError):
            if (found := measure(length)) is not None:
                return found
    return None


def _last_good_length(holds: Callable[[int], bool], good: int, bad: int) -> int:
    """The length after which something stops holding."""
    return good + bisect_left(range(good + 1, bad), True, key=lambda n: not holds(n))


def _objection(last: int, length: int, error: float) -> str:
    size = f", and at length {length} it is off by {error:.1e}" if error < np.inf else ""
    return (
        f"the oracle departs from it from length {last + 1} on{size}. A sliding window does that, "
        "as does any other rule that depends on the length"
    )
