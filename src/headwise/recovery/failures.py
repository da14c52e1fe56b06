"""Retries, what went wrong in them, and the error that says so."""

from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import mode

from headwise.errors import LateSetback, RecoveryError, Setback
from headwise.recovery.result import Recovery

Checked = tuple[Recovery, str | None]  # a result, and the check's objection if it has one

RUNS = 3  # attempts that may go all the way and then fail
HINT = "`.partial` on this error holds the best model, and `tol` sets what passes."


@dataclass
class Failures:
    """One method's."""

    method: str
    rejected: list[tuple[Recovery, str]] = field(default_factory=list)  # with the objection
    setbacks: list[str] = field(default_factory=list)
    advice: str = ""

    def __str__(self) -> str:
        best = min(self.rejected, key=lambda pair: pair[0].error, default=None)
        return f"{self.method}: {best[1] if best else mode(self.setbacks)}. {self.advice}".strip()


def retry(attempt: Callable[[int], Checked], most: int, failed: Failures) -> Recovery | None:
    """The first result that passes. The other attempts are noted in `failed`."""
    runs = 0
    for number in range(most):
        try:
            result, objection = attempt(number)
        except Setback as setback:
            failed.setbacks.append(str(setback))
            runs += isinstance(setback, LateSetback)
        else:
            if not objection:
                return result
            failed.rejected.append((result, objection))
            runs += 1
        if runs == RUNS:
            break
    return None


def best_rejected(failures: list[Failures]) -> Recovery | None:
    results = (result for each in failures for result, _ in each.rejected)
    return min(results, key=lambda result: result.error, default=None)


def no_model(failures: list[Failures], queries: int) -> RecoveryError:
    lines = [f"No model passed the check, in {queries:,} queries.", *map(str, failures)]
    if best := best_rejected(failures):
        lines.append(HINT)
    return RecoveryError("\n".join(lines), best)
