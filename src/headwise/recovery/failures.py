"""What went wrong in each attempt, and the error that says so."""

from dataclasses import dataclass, field
from statistics import mode

from headwise.errors import RecoveryError
from headwise.probing.diagnose import NO_SIGN
from headwise.recovery.result import Recovery

HINT = "`.partial` on this error holds the best model, and `tol` sets the output error that passes."


@dataclass
class Failures:
    """The failed attempts of one method."""

    method: str
    rejected: list[tuple[Recovery, str]] = field(default_factory=list)  # with the objection
    setbacks: list[str] = field(default_factory=list)
    advice: str = ""
    whole_runs: int = 0  # attempts that failed only after all their queries
    tried: bool = False  # it asked queries or gave a model, and did not merely decline

    def line(self, advising: bool) -> str:
        best = min(self.rejected, key=lambda pair: pair[0].error, default=None)
        reason = best[1] if best else mode(self.setbacks)
        return f"{self.method}: {reason}. {self.advice * advising}".strip()


def best_rejected(failures: list[Failures]) -> Recovery | None:
    results = (result for each in failures for result, _ in each.rejected)
    return min(results, key=lambda result: result.error, default=None)


def no_model(failures: list[Failures], queries: int, cause: str | None) -> RecoveryError:
    advising = cause in (None, NO_SIGN)  # a method's guesses would mislead beside a known cause
    lines = [f"No model passed the check, in {queries:,} queries."]
    lines += [failed.line(advising) for failed in failures]
    if best := best_rejected(failures):
        lines.append(HINT)
    return RecoveryError("\n".join([*lines, cause] if cause else lines), best)
