"""Choose a method, learn, check, and retry."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from headwise.arguments import Claims
from headwise.checking.check import Verdict, check, check_within
from headwise.errors import BudgetExceeded, OracleError, RecoveryError, Setback
from headwise.learners.attempt import Attempt
from headwise.learners.fit import Fit, Fitter
from headwise.learners.interpolation import AMPLE, Interpolation, Interpolator
from headwise.learners.isolation import Isolation, Isolator
from headwise.models.attention import wrap
from headwise.models.canonical import canonical
from headwise.models.layer import Layer
from headwise.oracle.gateway import Gateway
from headwise.precision import FLOAT_DIGITS
from headwise.probing import Findings
from headwise.recovery.failures import Checked, Failures, best_rejected, no_model, retry
from headwise.recovery.result import Recovery, ranks
from headwise.recovery.run import Method, Run

Learner = Isolator | Interpolator | Fitter


def search(run: Run, findings: Findings) -> Recovery:
    """Try each suitable method until a model passes the check."""
    failures: list[Failures] = []
    try:
        for choice in _methods(run.gateway, findings) if run.method is None else [run.method]:
            failures.append(failed := Failures(type(choice).__name__))
            try:
                learner = _learner(choice, run, findings)
            except Setback as setback:
                failed.setbacks.append(str(setback))
                continue
            failed.advice = learner.advice
            if result := retry(partial(_attempt, learner, run), learner.attempts, failed):
                _require_sequences(result, run.gateway, run.claims)
                return as_claimed(result, run.claims)
        raise no_model(failures, run.gateway.queries)
    except RecoveryError as error:
        error.partial = error.partial or best_rejected(failures)
        raise


def verified(layer: Layer, run: Run, findings: Findings) -> Checked:
    """The check on a model from elsewhere, and its objection if it has one."""
    if not run.gateway.domain.limited:
        with suppress(Setback):  # the oracle overflows on large tokens
            return _checked(Attempt(layer), None, run, findings)
    run.gateway.stage = "check"
    fitter = Fitter(run.gateway, findings, run.claims, run.rng)
    return _checked(fitter.appraise(canonical(layer.rounded)), None, run, findings)


def _methods(gateway: Gateway, findings: Findings) -> list[Method]:
    if gateway.domain.norm < np.inf:
        return [Fit()]
    if findings.digits >= AMPLE and gateway.outputs == 1 and not gateway.domain.limited:
        return [Interpolation(), Isolation(), Fit()]
    return [Isolation(), Fit()]


def _learner(method: Method, run: Run, findings: Findings) -> Learner:
    arguments = run.gateway, findings, run.claims, run.rng
    if isinstance(method, Interpolation):
        return Interpolator(method, *arguments)
    return Fitter(*arguments) if isinstance(method, Fit) else Isolator(*arguments, run.polish)


def _attempt(learner: Learner, run: Run, number: int) -> Checked:
    run.gateway.stage = "learn"
    return _checked(learner.attempt(number), learner.method, run, learner.findings)


def _checked(attempt: Attempt, method: Method | None, run: Run, findings: Findings) -> Checked:
    run.gateway.stage = "check"
    layer = canonical(attempt.layer)
    findings = findings.limited_to(layer.digits or FLOAT_DIGITS)
    fitted, common = (
        attempt.standard_errors(layer),
        (layer, run.gateway, findings, run.tol, run.rng),
    )
    try:
        if attempt.draw is None:
            verdict = check(*common, fitted if attempt.uncertainty else None)
        else:
            verdict = check_within(*common, attempt.draw, attempt.fit or layer, fitted)
    except BudgetExceeded as error:  # the queries that learnt it should not be lost
        unchecked = Verdict(np.inf, np.full(len(layer.heads), np.inf), str(error))
        error.partial = run.result(wrap(layer), unchecked, findings.noise, method)
        raise
    return run.result(wrap(layer), verdict, findings.noise, method), verdict.objection


def _require_sequences(result: Recovery, gateway: Gateway, claims: Claims) -> None:
    """With one row a call, a layer that takes the batch for the sequence looks like no heads."""
    if not result.model.heads and gateway.batch_size(1) == 1 and claims.heads is None:
        raise OracleError(
            "The oracle ignores all but the last token. With batch_size=1, so does an "
            "nn.MultiheadAttention without `batch_first=True`; headwise.from_torch sees to that. "
            "If the layer really has no heads, pass heads=0."
        )


def as_claimed(result: Recovery, claims: Claims) -> Recovery:
    try:
        claims.require_heads(result.model.heads)
        if claims.rank is not None:
            claims.require_rank(max(ranks(result), default=0))
    except RecoveryError as error:
        error.partial = replace(result, verified=False)
        raise
    return result
