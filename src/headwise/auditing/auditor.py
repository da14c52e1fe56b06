"""One recovery under one setting, and what its outcome does and does not show."""

from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, floats, lengths, norm, relative
from headwise.auditing.findings import BUDGET, NEARLY, Outcome, Row
from headwise.auditing.settings import Setting
from headwise.errors import BudgetExceeded, HeadwiseError, OracleError, RecoveryError
from headwise.learners.fit.rounds import too_large
from headwise.learners.isolation import Isolation
from headwise.models.comparison import compare
from headwise.oracle.answers import read_answers
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway
from headwise.progress import Progress, Reporter, reporter
from headwise.recovery import recover
from headwise.recovery.failures import HINT
from headwise.recovery.result import Recovery

TOO_LARGE = "the layer is too large for Fit, our method for coarse answers and short tokens"


@dataclass
class _Defended:
    """The oracle behind one setting, and what became of it."""

    oracle: Oracle
    setting: Setting
    rng: np.random.Generator
    queries: int = 0
    largest_norm: float = 0.0
    past_probe: bool = False

    def __call__(self, X: Array) -> object:
        self.queries += len(X)
        self.largest_norm = max(self.largest_norm, float(lengths(X).max()))
        if not self.setting.coarsens:
            return self.oracle(X)
        return self.setting.outputs(floats(read_answers(self.oracle(X), X.shape, None)), self.rng)


class Auditor:
    """`gateway` is for the sample inputs X. The first model recovered judges the later ones."""

    def __init__(
        self,
        oracle: Oracle,
        gateway: Gateway,
        X: Array,
        seed: int,
        progress: bool | Reporter | None,
    ) -> None:
        self._oracle, self._gateway, self._seed, self._progress = oracle, gateway, seed, progress
        self._X, self._normal = X, gateway.ask(X)
        self.outputs: int = self._normal.shape[1]
        self.reference: Recovery | None = None

    def row(self, setting: Setting, most: int) -> Row:
        target = _Defended(self._oracle, setting, np.random.default_rng([self._seed, 1]))
        result, error = None, None
        try:
            result = self._recover(target, most)
            self.reference = self.reference or result
        except Exception as raised:  # one setting's failure must not cost the others
            result, error = getattr(raised, "partial", None), raised
        heads, head_error = self._given_away(result)
        outcome, reason = self._outcome(target, error, heads, most)
        return Row(
            setting=str(setting),
            kind=setting.kind,
            value=setting.value,
            outcome=outcome,
            reason=reason,
            detail=self._detail(target, error),
            heads=heads,
            head_error=head_error,
            error=result.error if result and np.isfinite(result.error) else None,
            queries=target.queries,
            largest_norm=target.largest_norm,
            output_change=self._change(setting),
        )

    @property
    def _size_limit(self) -> str | None:
        heads = self.reference.model.heads if self.reference else None
        return too_large(self._gateway.dim, self.outputs, heads)

    def _recover(self, target: _Defended, most: int) -> Recovery:
        setting = target.setting
        if setting.kind == "max_norm" and self._size_limit:
            raise RecoveryError(f"{self._size_limit}.")
        with reporter(self._progress) as report:

            def watch(now: Progress) -> None:
                target.past_probe |= now.stage != "probe"
                report(now)

            return recover(
                target,
                self._gateway.dim,
                max_norm=setting.value if setting.kind == "max_norm" else None,
                max_queries=int(min(setting.budget, most)),
                method=Isolation() if setting.coarsens and self._size_limit else None,
                rng=self._seed,
                progress=watch,
            )

    def _outcome(
        self, target: _Defended, error: Exception | None, heads: int | None, most: int
    ) -> tuple[Outcome, str]:
        if error is None:
            if heads == 0 and self.reference and self.reference.model.heads:
                return "not recovered", "the model that passed the check has none of the heads"
            return "recovered", "a model passed the check"
        if isinstance(error, BudgetExceeded):
            if target.setting.budget <= most:
                return "not recovered", BUDGET
            return "not attempted", f"the audit's limit of {most:,} queries was reached"
        if not isinstance(error, HeadwiseError):
            return "not attempted", "headwise itself failed"
        if isinstance(error, OracleError) and (error.__cause__ or target.past_probe):
            return "not attempted", "the oracle failed"
        if target.queries and not target.past_probe:
            return "not attempted", "no method of ours could start on such answers"
        if self._size_limit:
            return "not attempted", TOO_LARGE
        return "not recovered", "no model passed the check"

    def _detail(self, target: _Defended, error: Exception | None) -> str:
        # The probe would blame the layer for what the audit itself did to the answers.
        ours = self.reference and target.setting.coarsens and not target.past_probe
        if error is None or (ours and not error.__cause__):
            return ""
        return " ".join(str(error).removesuffix(HINT).split())

    def _given_away(self, result: Recovery | None) -> tuple[int | None, float | None]:
        """How many of the reference's heads the model has, and its worst matched head's error."""
        if result is None or self.reference is None:
            return None, None
        errors = [match.error for match in compare(result.model, self.reference.model).matched]
        # The reference is itself known no better than its uncertainty.
        worst = float(max(*errors, *self.reference.uncertainty)) if errors else None
        return sum(error < NEARLY for error in errors), worst

    def _change(self, setting: Setting) -> float | None:
        answers = self._normal
        if setting.kind == "max_norm":
            try:
                answers = self._gateway.ask(setting.inputs(self._X))
            except OracleError:
                return None
        changed = setting.outputs(answers, np.random.default_rng([self._seed, 2]))
        finite = np.isfinite(changed).all()
        return relative(norm(changed - self._normal), norm(self._normal)) if finite else None
