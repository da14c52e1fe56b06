"""One recovery under one setting, and what its outcome does and does not show."""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import Array, floats, lengths, norm, relative
from headwise.auditing.findings import BUDGET, NEARLY, Outcome, Row
from headwise.auditing.settings import Setting
from headwise.errors import BudgetExceeded, HeadwiseError, OracleError
from headwise.learners.protocol import Outline, ruled_out
from headwise.models.comparison import compare
from headwise.oracle.access import Access
from headwise.oracle.answers import read_answers
from headwise.oracle.calls import Oracle
from headwise.progress import Progress, Reporter, reporter
from headwise.recovery.failures import HINT
from headwise.recovery.methods import DEFAULTS, able
from headwise.recovery.result import Recovery
from headwise.recovery.run import started
from headwise.recovery.tasks import find_attention

TOO_LARGE = "the layer is too large for our methods that work with noisy outputs or short inputs"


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
    """`access` is for the sample inputs X. The first model recovered judges the later ones."""

    def __init__(
        self,
        oracle: Oracle,
        access: Access,
        X: Array,
        seed: int,
        progress: bool | Reporter | None,
    ) -> None:
        self._oracle, self._access, self._seed, self._progress = oracle, access, seed, progress
        self._X, self._normal = X, access.ask(X)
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
    def _outline(self) -> Outline:
        heads = self.reference.model.heads if self.reference else None
        return Outline(self._access.dim, self.outputs, heads=heads)

    def _recover(self, target: _Defended, most: int) -> Recovery:
        setting = target.setting
        # A method that cannot hold the true number of heads would only waste time.
        methods = able(DEFAULTS, replace(self._outline, max_norm=setting.max_norm))
        with reporter(self._progress) as report:

            def watch(now: Progress) -> None:
                target.past_probe |= now.stage != "probe"
                report(now)

            with started(
                "attention",
                target,
                self._access.dim,
                max_norm=setting.max_norm,
                max_queries=int(min(setting.budget, most)),
                rng=self._seed,
                progress=watch,
            ) as run:
                return find_attention(replace(run, methods=methods))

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
        if all(ruled_out(x, replace(self._outline, max_norm=1)) for x in DEFAULTS):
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
                answers = self._access.ask(setting.inputs(self._X))
            except OracleError:
                return None
        changed = setting.outputs(answers, np.random.default_rng([self._seed, 2]))
        finite = np.isfinite(changed).all()
        return relative(norm(changed - self._normal), norm(self._normal)) if finite else None
