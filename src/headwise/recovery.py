"""Probe, learn, check."""

from dataclasses import replace
from statistics import mode

import numpy as np

from headwise.arguments import Claims, Seed, tolerance
from headwise.checking.check import check
from headwise.errors import OracleError, RecoveryError, Setback
from headwise.learners.isolation import Isolation, Isolator
from headwise.models.attention import Attention, unwrap, wrap
from headwise.oracle.gateway import Gateway, Oracle
from headwise.oracle.probe import Findings, probe
from headwise.progress import Reporter, reporter
from headwise.result import Recovery, ranks

ATTEMPTS = 18  # most setbacks come early, and cost few queries
CHECKS = 3  # a model that fails the check has cost a whole run


def recover(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int | None = None,
    max_heads: int | None = None,
    rank: int | None = None,
    max_length: int | None = None,
    tol: float | None = None,
    method: Isolation | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
) -> Recovery:
    """Recover an attention layer from its answers, and check the result on fresh queries.

    Args:
        oracle: maps a float64 array (batch, n, dim) to the last token's output, (batch,) or
            (batch, k). It must accept tokens of any size.
        dim: the tokens' dimension, unless the oracle has a `dim` attribute.
        heads, max_heads, rank: the head count, a bound on it, and a bound on each W's rank.
            None is needed. A layer that contradicts one is refused.
        max_length: the longest sequence to send, at least 3.
        tol: the largest `.error` to accept. None: the cube root of the noise, at most 0.1.
        method: the learner. None chooses one.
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
    claims, generator = Claims(heads, max_heads, rank), np.random.default_rng(rng)
    tol = None if tol is None else tolerance(tol)
    if method is not None and not isinstance(method, Isolation):
        raise TypeError(f"method must be None or headwise.Isolation(), not {method!r}")
    with reporter(progress) as report:
        gateway = Gateway(oracle, dim, max_length, max_queries, batch_size, report)
        return _search(gateway, probe(gateway, generator), claims, tol, generator)


def verify(
    model: Attention,
    oracle: Oracle,
    *,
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
        gateway = Gateway(oracle, layer.dim, max_length, max_queries, batch_size, report)
        findings = probe(gateway, generator)
        if gateway.outputs != layer.outputs:
            raise OracleError(
                f"The oracle has {gateway.outputs} outputs, and the model {layer.outputs}."
            )
        try:
            result, objection = _checked(model, None, gateway, findings, tol, generator)
        except Setback as setback:
            raise RecoveryError(f"The check could not be run: {setback}.") from None
    if objection:
        raise RecoveryError(f"The model does not pass: {objection}.", result)
    return result


def _search(
    gateway: Gateway,
    findings: Findings,
    claims: Claims,
    tol: float | None,
    rng: np.random.Generator,
) -> Recovery:
    gateway.stage = "learn"
    learner = Isolator(gateway, findings, claims, rng)
    failed: list[tuple[Recovery, str]] = []
    setbacks: list[str] = []
    try:
        for number in range(ATTEMPTS):
            gateway.stage = "learn"
            try:
                model = wrap(learner.attempt(number))
                result, objection = _checked(model, Isolation(), gateway, findings, tol, rng)
            except Setback as setback:
                setbacks.append(str(setback))
                continue
            if not objection:
                return _as_claimed(result, claims)
            failed.append((result, objection))
            if len(failed) == CHECKS:
                break
        raise RecoveryError(_failure(failed, setbacks, gateway.queries))
    except RecoveryError as error:
        if failed and error.partial is None:
            error.partial = min((result for result, _ in failed), key=lambda result: result.error)
        raise


def _checked(
    model: Attention,
    method: Isolation | None,
    gateway: Gateway,
    findings: Findings,
    tol: float | None,
    rng: np.random.Generator,
) -> tuple[Recovery, str | None]:
    gateway.stage = "check"
    model = model.canonical()
    verdict = check(unwrap(model), gateway, findings, tol, rng)
    result = Recovery(
        model=model,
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


def _as_claimed(result: Recovery, claims: Claims) -> Recovery:
    if contradiction := claims.against_rank(max(ranks(result), default=0)):
        raise RecoveryError(contradiction, replace(result, verified=False))
    return result


def _failure(failed: list[tuple[Recovery, str]], setbacks: list[str], queries: int) -> str:
    if failed:
        objection = min(failed, key=lambda pair: pair[0].error)[1]
        return (
            f"No model passed the check, in {queries:,} queries: {objection}. The oracle may be "
            "too noisy or not quite attention. Give it more precision, or raise `tol`; "
            "`.partial` on this error holds the best model."
        )
    return (
        f"No model was found in {len(setbacks)} attempts and {queries:,} queries: "
        f"{mode(setbacks)}. The oracle may not be softmax attention, may limit its inputs, or may "
        "have heads that this precision cannot part. Use float64 if you can."
    )
