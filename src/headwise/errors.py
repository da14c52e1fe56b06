"""The errors."""

from typing import Any, Self

from headwise.reasons import Cause, Reason


class HeadwiseError(Exception):
    """The base of every error that headwise raises for an oracle, a recovery or a file."""

    reasons: tuple[Reason, ...] = ()

    def __init__(self, *reasons: Reason | str) -> None:
        self.add(*reasons)

    def add(self, *reasons: Reason | str) -> Self:
        self.reasons += tuple(x if isinstance(x, Reason) else Cause.OTHER(text=x) for x in reasons)
        gap = "\n" if self.because(Cause.METHOD_FAILED) else " "  # a line for each method
        self.args = (gap.join(map(str, self.reasons)),)
        return self

    def because(self, *causes: Cause) -> bool:
        return any(cause in causes for reason in self.reasons for cause in reason.causes())


class OracleError(HeadwiseError):
    """The oracle gives a wrong shape or NaN, is random, mixes a batch's sequences, or raises."""


class RecoveryError(HeadwiseError):
    """No model passed the check.

    `partial` is the best unverified `Recovery`, or None. `queries` is how many the whole run asked.
    """

    def __init__(self, message: Reason | str, partial: Any = None) -> None:
        super().__init__(message)
        self.partial, self.queries = partial, 0


class BudgetExceeded(RecoveryError):
    """The next queries would pass `max_queries`, so they were not asked.

    If that happens in the check, `partial` holds the model, with an infinite `error`.
    """


class FormatError(HeadwiseError, ValueError):
    """A file is damaged, foreign, or in a newer format."""


class CheckpointError(HeadwiseError, ValueError):
    """A checkpoint is another oracle's or problem's, damaged, in use, or cannot be written."""


class Unsuitable(RecoveryError, ValueError):
    """No method at hand can take the problem, which is known before the first query."""


class Setback(Exception):
    """A learner raises this to give up an attempt. Its message says why."""


class LateSetback(Setback):
    """A setback after most of an attempt's queries. The driver allows only a few of these."""


class OutsideDomain(Setback):
    """A query is past a limit on the inputs, so it was not asked."""


class Overflow(Setback):
    """The oracle's answers to very large tokens are not finite."""


def without_frames(error: Exception) -> Exception:
    """The error without its traceback, which would keep a failed run's arrays in memory."""
    link: BaseException | None = error
    while link:
        link = link.with_traceback(None).__context__
    return error
