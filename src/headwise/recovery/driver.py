"""The one loop that learns, checks and retries. It names no method and no kind of model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from headwise.arguments import Claims
from headwise.checking.verdict import Verdict, unconfirmed
from headwise.errors import BudgetExceeded, LateSetback, RecoveryError, Setback
from headwise.learners.protocol import Learner, Problem, priority, ruled_out
from headwise.models.base import Model, attention_of
from headwise.oracle.ledger import Ledger
from headwise.probing import diagnose
from headwise.probing.blocks import inside_block
from headwise.recovery.failures import Failures, best_rejected, no_model
from headwise.recovery.methods import name_of
from headwise.recovery.result import Recovery, ranks

Check = Callable[[Model, Problem], Verdict]
Finish = Callable[[Model], Model]

BUILT_IN = "headwise.learners."
WHOLE_RUNS = 3  # attempts of one method that may end in a rejected model or a `LateSetback`


def learn_and_check(
    methods: Sequence[Learner],
    problem: Problem,
    kind: type[Model],
    check: Check,
    diagnosing: bool = False,
    finish: Finish = lambda model: model,
) -> Recovery:
    """Try each method in turn, until one returns a model of this kind that passes the check.

    With `diagnosing`, further queries look for a variant of attention that explains a failure.
    `finish` makes a learner's model into one of the whole oracle.
    """
    failures: list[Failures] = []
    ledger, cause = problem.access.ledger, None
    outline = problem.outline()
    try:
        ordered = _in_order(methods, problem)
        for done, method in enumerate(ordered):
            # Looking for a cause now is worth its queries only if that may spare a method its run.
            any_left = len(methods) > 1 and not all(ruled_out(x, outline) for x in ordered[done:])
            if diagnosing and any_left and (cause := _fatal_cause(problem, done)):
                break
            failures.append(failed := Failures(name_of(method)))
            if reason := ruled_out(method, outline):
                failed.setbacks.append(reason)
            elif result := _attempts(
                method, replace(problem, method=method), kind, finish, check, failed
            ):
                return as_claimed(result, problem.claims)
        explicable = diagnosing or problem.structure.spike
        if explicable and not cause and any(failed.tried for failed in failures):
            cause = _cause(problem)
        raise no_model(failures, ledger.queries, cause)
    except RecoveryError as error:
        error.partial = error.partial or best_rejected(failures)
        raise


def _cause(problem: Problem) -> str:
    """Why every method has failed."""
    if (before := problem.structure.norm) and (spike := problem.structure.spike):
        view = inside_block(problem.access, before, spike)
        return diagnose.inside_block(view, problem.findings, problem.rng)
    seen = problem.access, problem.findings, problem.rng
    normed = problem.structure.norm and diagnose.behind_norm(*seen)
    return normed or diagnose.after_learning(*seen)


def _fatal_cause(problem: Problem, failed: int) -> str | None:
    """A cause that would defeat the next method and all the rest, after so many have failed."""
    if failed > 1:
        return None
    look = diagnose.before_another_method if failed else diagnose.before_learning
    # With a generator of its own, so that the next method asks what it would have anyway.
    return look(problem.access, problem.findings, problem.rng.spawn(1)[0])


def _in_order(methods: Sequence[Learner], problem: Problem) -> Sequence[Learner]:
    if len(methods) == 1:
        return methods
    ranked = [(rank, x) for x in methods if (rank := priority(x, problem)) is not None]
    return [method for _, method in sorted(ranked, key=lambda pair: -pair[0])]


def _attempts(
    method: Learner,
    problem: Problem,
    kind: type[Model],
    finish: Finish,
    check: Check,
    failed: Failures,
) -> Recovery | None:
    """The method's first result that passes. Its other attempts are noted in `failed`."""
    ledger = problem.access.ledger
    before = ledger.queries
    while True:
        try:
            ledger.stage = "learn"
            model = _valid(method.learn(problem), problem, kind, failed.method)
            model = finish(model)._canonical()
            ledger.stage = "check"
            result, verdict = _checked(model, problem, check)
        except Setback as setback:
            failed.setbacks.append(str(setback))
            failed.whole_runs += isinstance(setback, LateSetback)
        except np.linalg.LinAlgError as error:  # answers that are no attention can be singular
            if ledger.stage == "learn" and not type(method).__module__.startswith(BUILT_IN):
                raise  # a user's own fault, which they need to see
            failed.setbacks.append(f"its linear algebra failed on these answers ({error})")
            failed.whole_runs += 1
        else:
            if not verdict.objection:
                return result
            if verdict.final:
                raise rejection(result, verdict)
            failed.rejected.append((result, verdict.objection))
            failed.whole_runs += 1
        failed.advice = problem.advice
        failed.tried = bool(failed.rejected) or ledger.queries > before
        problem.attempt += 1
        if problem.attempt >= problem.attempts or failed.whole_runs == WHOLE_RUNS:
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


def _checked(model: Model, problem: Problem, check: Check) -> tuple[Recovery, Verdict]:
    ledger = problem.access.ledger
    try:
        verdict = check(model, problem)
    except BudgetExceeded as error:  # the queries that learnt the model should not be lost
        unchecked = unconfirmed(model.heads, np.inf, problem.noise, str(error))
        error.partial = result_of(model, unchecked, ledger, problem.method)
        raise
    return result_of(model, verdict, ledger, problem.method), verdict


def rejection(result: Recovery, verdict: Verdict) -> RecoveryError:
    return RecoveryError(f"The model does not pass: {verdict.objection}.", result)


def result_of(model: Model, verdict: Verdict, ledger: Ledger, method: object) -> Recovery:
    return Recovery(
        model=model,
        queries=ledger.queries,
        tokens=ledger.tokens,
        largest_norm=ledger.largest_norm,
        queries_by_stage=dict(ledger.by_stage),
        verified=verdict.objection is None,
        error=verdict.error,
        noise=verdict.noise,
        uncertainty=verdict.uncertainty,
        method=method,
        checked_length=verdict.length,
        input_limit=verdict.input_limit,
    )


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
