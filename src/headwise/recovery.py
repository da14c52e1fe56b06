"""Probe, learn, check."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from headwise.arguments import Claims, Seed, run_seed, tolerance
from headwise.checking.check import check, check_within
from headwise.errors import LateSetback, OracleError, RecoveryError, Setback
from headwise.failures import Failures, best_rejected, no_model
from headwise.learners.attempt import Attempt
from headwise.learners.fit import Fit, Fitter
from headwise.learners.fit.search import too_large
from headwise.learners.interpolation import AMPLE, Interpolation, Interpolator
from headwise.learners.isolation import Isolation, Isolator
from headwise.models.attention import Attention, unwrap, wrap
from headwise.models.canonical import canonical
from headwise.models.layer import Layer
from headwise.oracle.gateway import Gateway, Oracle
from headwise.oracle.probe import Findings, probe
from headwise.precision import FLOAT_DIGITS
from headwise.progress import Reporter, reporter
from headwise.result import Recovery, ranks

Method = Isolation | Interpolation | Fit
Learner = Isolator | Interpolator | Fitter

RUNS = 3  # attempts that may go all the way and then fail


def recover(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int | None = None,
    max_heads: int | None = None,
    rank: int | None = None,
    max_norm: float | None = None,
    max_length: int | None = None,
    tol: float | None = None,
    method: Method | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
) -> Recovery:
    """Recover an attention layer from its answers, and check the result on fresh queries.

    Args:
        oracle: maps a float64 array (batch, n, dim) to the last token's output, (batch,) or
            (batch, k). It must accept tokens of any size, up to `max_norm`.
        dim: the tokens' dimension, unless the oracle has a `dim` attribute.
        heads, max_heads, rank: the head count, a bound on it, and a bound on each W's rank.
            None is needed. A layer that contradicts one is refused.
        max_norm: a limit on each token's norm. Only `Fit` works within one.
        max_length: the longest sequence to send, at least 3.
        tol: the largest `.error` to accept. None: the cube root of the noise, at most 0.1.
        method: the learner. None chooses from the measured precision and the limits, and
            falls back on the next when one fails.
        max_queries: a limit on the sequences asked, which is never passed.
        batch_size: the most sequences in one call. None: about 2 MB of them.
        rng: a seed or a NumPy generator.
        progress: None for a bar on a terminal only, False, True, or a callback.

    Raises:
        OracleError: the oracle breaks the convention.
        RecoveryError: no model passed the check; `BudgetExceeded` if `max_queries` ran out.

    >>> hidden = Attention.random(dim=4, heads=3, rng=0)
    >>> recover(lambda X: hidden(X), dim=4, rng=1).model
    Attention(dim=4, heads=3)
    """
    claims, generator = Claims(heads, max_heads, rank), np.random.default_rng(run_seed(rng))
    tol = None if tol is None else tolerance(tol)
    if method is not None and not isinstance(method, Method):
        raise TypeError(
            f"method must be None, Isolation(), Interpolation() or Fit(): not {method!r}"
        )
    with reporter(progress) as report:
        gateway = Gateway(oracle, dim, max_length, max_queries, batch_size, report, max_norm)
        bounded = gateway.bounds.norm < np.inf
        if bounded and isinstance(method, Isolation | Interpolation):
            raise ValueError(f"{type(method).__name__} cannot work within max_norm; use Fit")
        if (bounded or isinstance(method, Fit)) and (reason := too_large(gateway.dim, 1, heads)):
            raise RecoveryError(f"{reason}.{' No other method works within max_norm.' * bounded}")
        return _search(method, gateway, claims, tol, generator)


def verify(
    model: Attention,
    oracle: Oracle,
    *,
    max_norm: float | None = None,
    max_length: int | None = None,
    tol: float | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
) -> Recovery:
    """Run `recover`'s probe and check on a model from anywhere. The keywords are `recover`'s.

    Returns a `Recovery` with the same promises. A model that fails raises `RecoveryError`,
    whose `.partial` holds the measured error.
    """
    layer, generator = unwrap(model), np.random.default_rng(rng)
    tol = None if tol is None else tolerance(tol)
    with reporter(progress) as report:
        gateway = Gateway(oracle, layer.dim, max_length, max_queries, batch_size, report, max_norm)
        findings = probe(gateway, generator)
        if gateway.outputs != layer.outputs:
            raise OracleError(
                f"The oracle has {gateway.outputs} outputs, and the model {layer.outputs}."
            )
        try:
            result, objection = _verified(layer, gateway, findings, tol, generator)
        except Setback as setback:
            raise RecoveryError(f"The check could not be run: {setback}.") from None
    if objection:
        raise RecoveryError(f"The model does not pass: {objection}.", result)
    return result


def _verified(
    layer: Layer, gateway: Gateway, findings: Findings, tol: float | None, rng: np.random.Generator
) -> tuple[Recovery, str | None]:
    if not gateway.bounds.limited:
        with suppress(Setback):  # it overflows on large tokens
            return _checked(Attempt(layer), None, gateway, findings, tol, rng)
    gateway.stage = "check"
    attempt = Fitter(gateway, findings, Claims(), rng).appraise(canonical(layer.rounded))
    return _checked(attempt, None, gateway, findings, tol, rng)


def _search(
    method: Method | None,
    gateway: Gateway,
    claims: Claims,
    tol: float | None,
    rng: np.random.Generator,
) -> Recovery:
    """Try each suitable method until a model passes the check."""
    findings = probe(gateway, rng)
    failures: list[Failures] = []
    try:
        for choice in _methods(gateway, findings) if method is None else [method]:
            failures.append(failed := Failures(type(choice).__name__))
            try:
                learner = _learner(choice, gateway, findings, claims, rng)
            except Setback as setback:
                failed.setbacks.append(str(setback))
                continue
            failed.advice = learner.advice
            if result := _attempts(learner, gateway, tol, failed, rng):
                _require_sequences(result, gateway, claims)
                return as_claimed(result, claims)
        raise no_model(failures, gateway.queries)
    except RecoveryError as error:
        error.partial = error.partial or best_rejected(failures)
        raise


def _methods(gateway: Gateway, findings: Findings) -> list[Method]:
    if gateway.bounds.norm < np.inf:
        return [Fit()]
    if findings.digits >= AMPLE and gateway.outputs == 1 and not gateway.bounds.limited:
        return [Interpolation(), Isolation(), Fit()]
    return [Isolation(), Fit()]


def _learner(
    method: Method, gateway: Gateway, findings: Findings, claims: Claims, rng: np.random.Generator
) -> Learner:
    if isinstance(method, Interpolation):
        return Interpolator(method, gateway, findings, claims, rng)
    return (Fitter if isinstance(method, Fit) else Isolator)(gateway, findings, claims, rng)


def _attempts(
    learner: Learner,
    gateway: Gateway,
    tol: float | None,
    failed: Failures,
    rng: np.random.Generator,
) -> Recovery | None:
    runs = 0
    for number in range(learner.attempts):
        if runs == RUNS:
            break
        gateway.stage = "learn"
        try:
            attempt = learner.attempt(number)
            result, objection = _checked(
                attempt, learner.method, gateway, learner.findings, tol, rng
            )
        except Setback as setback:
            failed.setbacks.append(str(setback))
            runs += isinstance(setback, LateSetback)
            continue
        if not objection:
            return result
        failed.rejected.append((result, objection))
        runs += 1
    return None


def _checked(
    attempt: Attempt,
    method: Method | None,
    gateway: Gateway,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
) -> tuple[Recovery, str | None]:
    gateway.stage = "check"
    layer = canonical(attempt.layer)
    findings = findings.limited_to(layer.digits or FLOAT_DIGITS)
    # Heads that have just been merged were not told apart, so they have no figure.
    fitted = np.array([attempt.uncertainty.get(head, np.inf) for head in layer.heads])
    if attempt.draw is None:
        verdict = check(layer, gateway, findings, tol, rng, fitted if attempt.uncertainty else None)
    else:
        verdict = check_within(layer, gateway, findings, tol, attempt.draw, fitted)
    result = Recovery(
        model=wrap(layer),
        queries=gateway.queries,
        tokens=gateway.tokens,
        largest_norm=gateway.largest_norm,
        queries_by_stage=dict(gateway.by_stage),
        verified=verdict.objection is None,
        error=verdict.error,
        noise=findings.noise,
        uncertainty=verdict.uncertainty,
        method=method,
    )
    return result, verdict.objection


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
