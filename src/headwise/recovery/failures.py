"""What went wrong in each attempt, and the error that says so."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import mode

from headwise.errors import BudgetExceeded, RecoveryError
from headwise.learners.protocol import Problem
from headwise.probing.diagnose import NO_SIGN, after_learning, before_another_method
from headwise.recovery.result import Recovery

NO_MODEL = "No model passed the check"
HINT = "`.partial` on this error holds the best model, and `tol` sets the output error that passes."


@dataclass
class Failures:
    """The failed attempts of one method."""

    method: str
    rejected: list[tuple[Recovery, str]] = field(default_factory=list)  # with the objection
    setbacks: list[str] = field(default_factory=list)
    advice: str = ""
    whole_runs: int = 0  # attempts that failed only after all their queries

    def __str__(self) -> str:
        best = min(self.rejected, key=lambda pair: pair[0].error, default=None)
        return f"{self.method}: {best[1] if best else mode(self.setbacks)}. {self.advice}".strip()


def best_rejected(failures: list[Failures]) -> Recovery | None:
    results = (result for each in failures for result, _ in each.rejected)
    return min(results, key=lambda result: result.error, default=None)


def no_model(failures: list[Failures], queries: int) -> RecoveryError:
    lines = [f"{NO_MODEL}, in {queries:,} queries.", *map(str, failures)]
    if best := best_rejected(failures):
        lines.append(HINT)
    return RecoveryError("\n".join(lines), best)


def require_hope(problem: Problem, failures: list[Failures]) -> None:
    """After one method has failed, refuse now if a few queries show that all would."""
    rng = problem.rng.spawn(1)[0]  # so that the next method asks what it would have anyway
    if cause := before_another_method(problem.access, problem.findings, rng):
        error = no_model(failures, problem.access.ledger.queries)
        raise _Diagnosed(f"{error}\n{cause}", error.partial)


class _Diagnosed(RecoveryError):
    """Its message has the cause already."""


@contextmanager
def diagnosed(problem: Problem) -> Iterator[None]:
    """Add to a refusal what a few more queries show of its cause."""
    try:
        yield
    except BudgetExceeded:
        raise
    except _Diagnosed as error:
        raise RecoveryError(str(error), error.partial) from None
    except RecoveryError as error:
        cause = after_learning(problem.access, problem.findings, problem.rng)
        # Any other refusal, such as that of a wrong `heads`, has given its own reason.
        if cause != NO_SIGN or str(error).startswith(NO_MODEL):
            error.args = (f"{error}\n{cause}",)
        raise
