"""What each entry point does: the view, the probe and the check that it gives the driver."""

from dataclasses import replace
from functools import partial

import numpy as np

from headwise.arrays import Array
from headwise.checking import check_attention
from headwise.checking.labels import check_labels
from headwise.checking.network import check_network
from headwise.checking.verdict import Verdict
from headwise.errors import OracleError, RecoveryError, Setback
from headwise.learners.labels import FitFromLabels
from headwise.learners.protocol import Problem
from headwise.learners.units import Units
from headwise.learners.units.walk import NOISY, Noise
from headwise.models.attention import Attention, unwrap
from headwise.models.base import Model
from headwise.models.transformer import Transformer, unwrap_network
from headwise.oracle.access import Access
from headwise.oracle.views import odd_part
from headwise.precision import FLOAT_DIGITS
from headwise.probing import probe
from headwise.probing.findings import Findings
from headwise.probing.labels import probe_labels
from headwise.probing.transformer import require_homogeneous
from headwise.recovery.driver import learn_and_check, result_of
from headwise.recovery.result import Recovery
from headwise.recovery.run import Run


def find_attention(run: Run) -> Recovery:
    return _heads(run, _probed(run, run.gateway.access))


def find_transformer(run: Run) -> Recovery:
    """Learn the heads from the odd part, and then the units from the oracle itself."""
    require_homogeneous(whole := run.gateway.access, run.rng)
    try:
        # The units lose some of the heads' accuracy, so the last digits are not worth their cost.
        heads = _heads(run, of_odd := replace(_probed(run, odd_part(whole)), accuracy=NOISY))
    except RecoveryError as error:
        error.partial = None  # it is a model of the odd part, and no Transformer
        error.args = (f"Learning the heads from T(X) − T(−X) failed. {error}",)
        raise

    access, findings = whole.within(of_odd.access.domain), of_odd.findings.limited_to(FLOAT_DIGITS)
    odd, seen = unwrap(heads.model).rounded, list[tuple[Array, Array]]()

    def check(model: Model, _: Problem) -> Verdict:
        network = unwrap_network(model)
        return check_network(
            network, odd, access, findings, run.tol, heads.uncertainty, seen, run.rng
        )

    units = Units(odd, Noise(findings.noise, max(heads.error / 3, findings.noise)), heads.method)
    return learn_and_check(
        [units], Problem(access, findings, run.claims, run.rng), Transformer, check
    )


def find_from_labels(run: Run) -> Recovery:
    found = probe_labels(access := run.gateway.access, run.rng)

    def check(model: Model, problem: Problem) -> Verdict:
        layer = unwrap(model)
        errors = problem.fit.standard_errors(layer) if problem.fit else np.full(model.heads, np.inf)
        return check_labels(layer, access, found, run.tol, errors, run.rng)

    findings = Findings.of_scalar(found.scale, found.noise, FLOAT_DIGITS)
    problem = Problem(access, findings, run.claims, run.rng)
    return learn_and_check([FitFromLabels(found)], problem, Attention, check)


TASKS = {"attention": find_attention, "transformer": find_transformer, "labels": find_from_labels}


def verify_attention(run: Run, model: Attention) -> Recovery:
    problem, model = _probed(run, run.gateway.access), model._canonical()
    if problem.outputs != (outputs := unwrap(model).outputs):
        raise OracleError(f"The oracle has {problem.outputs} outputs, and the model {outputs}.")
    run.gateway.ledger.stage = "check"
    try:
        verdict = _check(run, model, problem)
    except Setback as setback:
        raise RecoveryError(f"The check could not be run: {setback}.") from None
    result = result_of(model, verdict, run.gateway.ledger, None)
    if verdict.objection:
        raise RecoveryError(f"The model does not pass: {verdict.objection}.", result)
    return result


def _probed(run: Run, access: Access) -> Problem:
    return Problem(*probe(access, run.rng), run.claims, run.rng)


def _check(run: Run, model: Model, problem: Problem) -> Verdict:
    return check_attention(
        unwrap(model), problem.access, problem.findings, run.tol, run.rng, problem.fit
    )


def _heads(run: Run, problem: Problem) -> Recovery:
    result = learn_and_check(run.methods, problem, Attention, partial(_check, run))
    # With one row a call, a layer that takes the batch for the sequence looks like no heads.
    if not result.model.heads and run.gateway.batch_size(1) == 1 and run.claims.heads is None:
        raise OracleError(
            "The oracle ignores all but the last token. With batch_size=1, so does an "
            "nn.MultiheadAttention without `batch_first=True`; headwise.from_torch sees to that. "
            "If the layer really has no heads, pass heads=0."
        )
    return result
