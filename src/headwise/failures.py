"""What went wrong in a run's attempts, and the error that says so."""

from dataclasses import dataclass, field
from statistics import mode

from headwise.errors import RecoveryError
from headwise.result import Recovery


@dataclass
class Failures:
    rejected: list[tuple[Recovery, str]] = field(default_factory=list)  # with the objection
    setbacks: list[str] = field(default_factory=list)
    advice: str = ""

    def best(self) -> Recovery | None:
        return min((result for result, _ in self.rejected), key=lambda r: r.error, default=None)

    def error(self, queries: int) -> RecoveryError:
        if not self.rejected:
            message = f"No model was found in {queries:,} queries: {mode(self.setbacks)}."
            return RecoveryError(f"{message} {self.advice}".strip())
        best, objection = min(self.rejected, key=lambda pair: pair[0].error)
        return RecoveryError(
            f"No model passed the check, in {queries:,} queries: {objection}. {self.advice} "
            "`.partial` on this error holds the best model, and `tol` sets what passes.",
            best,
        )
