"""The one loop that learns, checks and retries. It names no method, part or kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from statistics import mode

import numpy as np

from headwise.arguments import Claims
from headwise.checking.verdict import Verdict
from headwise.errors import BudgetExceeded, LateSetback, RecoveryError, Setback
from headwise.learners.protocol import Learner, Problem, priority, ruled_out
from headwise.models.base import Model, attention_of
from headwise.parts.part import Part
from headwise.reasons import Cause, Reason
from headwise.recovery.methods import name_of
from headwise.recovery.result import Recovery, ranks, result_of

BUILT_IN = "headwise.learners."
WHOLE_RUNS = 3  # attempts of one method that may end in a rejected model or a `LateSetback`


@dataclass(frozen=True)
class Goal:
    kind: type[Model]  # that a learner must return
    check: Callable[[Model, Problem], Verdict]
    finish: Callable[[Model], Model] = lambda model: model  # makes it a model of the whole oracle
    part: Part | None = None  # looks for the cause of a failure, with further queries


@dataclass
class _Failures:
    """The failed attempts of one method."""

    method: str
    rejected: list[tuple[Recovery, str]] = field(default_factory=list)  # with the objection
    setbacks: list[str] = field(default_factory=list)
    advice: str = ""
    tried: bool = False  # it asked queries or gave a model, and did not merely decline

    def reason(self, advising: bool) -> Reason:
        best = min(self.rejected, key=lambda pair: pair[0].error, default=None)
        why, advice = best[1] if best else mode(self.setbacks), f" {self.advice}".rstrip()
        return Cause.METHOD_FAILED(method=self.method, why=why, advice=advice * advising)


def learn_and_check(methods: Sequence[Learner], problem: Problem, goal: Goal) -> Recovery:
    """Try each method in turn, until one returns a model that passes the check."""
    failures, outline, cause = list[_Failures](), problem.outline(), None
    try:
        ordered = _in_order(methods, problem)
        for done, method in enumerate(ordered):
            # Looking for a cause now is worth its queries only if that may spare a method its run.
            any_left = len(methods) > 1 and not all(ruled_out(x, outline) for x in ordered[done:])
            if goal.part and any_left and (cause := goal.part.foresee(problem, done)):
                break
            failures.append(failed := _Failures(name_of(method)))
            if why := ruled_out(method, outline):
                failed.setbacks.append(why)
            elif result := _attempts(method, replace(problem, method=method), goal, failed):
                return as_claimed(result, problem.claims)
        if goal.part and not cause and any(failed.tried for failed in failures):
            cause = goal.part.explain(problem)
        advising = not cause or cause.cause is Cause.NO_SIGN  # guesses mislead beside a known cause
        raise RecoveryError(Cause.NO_MODEL(queries=problem.access.ledger.queries)).add(
            *(failed.reason(advising) for failed in failures),
            *[Cause.PARTIAL()] * any(failed.rejected for failed in failures),
            *filter(None, [cause]),
        )
    except RecoveryError as error:
        rejected = (result for failed in failures for result, _ in failed.rejected)
        error.partial = error.partial or min(rejected, key=lambda x: x.error, default=None)
        raise


def _in_order(methods: Sequence[Learner], problem: Problem) -> Sequence[Learner]:
    if len(methods) == 1:
        return methods
    ranked = [(rank, x) for x in methods if (rank := priority(x, problem)) is not None]
    return [method for _, method in sorted(ranked, key=lambda pair: -pair[0])]


def _attempts(method: Learner, problem: Problem, goal: Goal, failed: _Failures) -> Recovery | None:
    """The method's first result that passes. Its other attempts are noted in `failed`."""
    ledger, late = problem.access.ledger, 0
    before = ledger.queries
    while True:
        try:
            ledger.stage = "learn"
            model = goal.finish(_valid(method.learn(problem), problem, goal.kind, failed.method))
            ledger.stage = "check"
            result, verdict = _checked(model._canonical(), problem, goal)
        except Setback as setback:
            failed.setbacks.append(str(setback))
            late += isinstance(setback, LateSetback)
        except np.linalg.LinAlgError as error:  # answers that are no attention can be singular
            if ledger.stage == "learn" and not type(method).__module__.startswith(BUILT_IN):
                raise  # a user's own fault, which they need to see
            failed.setbacks.append(f"its linear algebra failed on these answers ({error})")
            late += 1
        else:
            if not verdict.objection:
                return result
            if verdict.final:
                raise rejection(result, verdict)
            failed.rejected.append((result, verdict.objection))
        failed.advice = problem.advice
        failed.tried = bool(failed.rejected) or ledger.queries > before
        problem.attempt += 1
        if problem.attempt >= problem.attempts or late + len(failed.rejected) == WHOLE_RUNS:
            return None


def _valid(returned: object, problem: Problem, kind: type[Model], name: str) -> Model:
    if not isinstance(returned, kind):
        raise TypeError(
            f"{name}.learn must return a headwise.{kind.__name__}, not {type(returned).__name__}"
        )
    layer = attention_of(returned)
    if (layer.dim, layer.outputs) != (problem.dim, problem.outputs):
        raise ValueError(
            f"{name}.learn returned a model of the wrong shape: it has dim={layer.dim} and "
            f"outputs={layer.outputs}, but the oracle has dim={problem.dim} and "
            f"outputs={problem.outputs}"
        )
    return returned


def _checked(model: Model, problem: Problem, goal: Goal) -> tuple[Recovery, Verdict]:
    ledger = problem.access.ledger
    try:
        verdict = goal.check(model, problem)
    except BudgetExceeded as error:  # the queries that learnt the model should not be lost
        unchecked = Verdict(np.inf, np.full(model.heads, np.inf), problem.noise, 0, None)
        if wired := model._wired_network():
            unchecked = replace(unchecked, unit_uncertainty=np.full(wired[0].units, np.inf))
        error.partial = result_of(model, unchecked, ledger, problem.method)
        raise
    return result_of(model, verdict, ledger, problem.method), verdict


def rejection(result: Recovery, verdict: Verdict) -> RecoveryError:
    return RecoveryError(Cause.REJECTED(objection=verdict.objection), result).add(*verdict.advice)


def as_claimed(result: Recovery, claims: Claims) -> Recovery:
    """The result, unless it contradicts what the user said of the layer."""
    try:
        claims.require_heads(result.model.heads)
        if claims.rank is not None:
            claims.require_rank(max(ranks(result), default=0))
    except RecoveryError as error:
        error.partial = replace(result, verified=False)
        raise
    return result
