"""What each entry point does: the view, the probe and the check that it gives the driver."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np

from headwise.arrays import Array
from headwise.checking import check_attention
from headwise.checking.labels import check_labels
from headwise.checking.network import check_network
from headwise.checking.norms import check_with_norm
from headwise.checking.verdict import LENGTHS, Verdict
from headwise.errors import CheckpointError, OracleError, RecoveryError, Setback
from headwise.learners.labels import FitFromLabels
from headwise.learners.protocol import Problem
from headwise.learners.units import Units
from headwise.learners.units.walk import NOISY, Noise
from headwise.models.attention import Attention, unwrap, wrap
from headwise.models.base import Model
from headwise.models.transformer import Transformer, unwrap_network
from headwise.oracle.access import Access
from headwise.oracle.views import odd_part
from headwise.precision import FLOAT_DIGITS
from headwise.probing import probe
from headwise.probing.findings import Findings
from headwise.probing.labels import probe_labels
from headwise.probing.survey import Survey, survey, survey_block
from headwise.probing.transformer import require_homogeneous
from headwise.recovery.driver import learn_and_check, rejection, result_of
from headwise.recovery.result import Recovery
from headwise.recovery.run import Run

GAINED = 8  # a ratio of noises: more than two probes of one oracle give, less than a new digit


def find_attention(run: Run) -> Recovery:
    return _learn_heads(run, _probed(run))


def find_block(run: Run) -> Recovery:
    return _learn_heads(run, _probed(run, survey_block))


def find_transformer(run: Run) -> Recovery:
    """Learn the heads from the odd part, and then the units from the oracle itself."""
    require_homogeneous(whole := run.gateway.access, run.rng)
    try:
        # The units lose some of the heads' accuracy, so the last digits are not worth their cost.
        odd_problem = replace(_probed(run, _survey_odd_part), accuracy=NOISY)
        # Long sequences are left for the check of the whole network.
        short_run = replace(run, check_length=min(run.check_length, LENGTHS[-1]))
        heads = _learn_heads(short_run, odd_problem)
    except RecoveryError as error:
        error.partial = None  # it is a model of the odd part, and no Transformer
        error.args = (f"Learning the heads from T(X) − T(−X) failed. {error}",)
        raise

    access = whole.within(odd_problem.access.domain)
    findings = odd_problem.findings.limited_to(FLOAT_DIGITS)
    odd, seen = unwrap(heads.model).rounded, list[tuple[Array, Array]]()

    def check(model: Model, _: Problem) -> Verdict:
        network, limited = unwrap_network(model), access.up_to(run.check_length)
        return check_network(
            network, odd, limited, findings, run.tol, heads.uncertainty, seen, run.rng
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
        return check_labels(layer, access.up_to(run.check_length), found, run.tol, errors, run.rng)

    findings = Findings.of_scalar(found.scale, found.noise, FLOAT_DIGITS)
    problem = Problem(access, findings, run.claims, run.rng)
    return learn_and_check([FitFromLabels(found)], problem, Attention, check)


TASKS = {
    "attention": find_attention,
    "block": find_block,
    "transformer": find_transformer,
    "labels": find_from_labels,
}


def verify_attention(run: Run, model: Attention) -> Recovery:
    model = model._canonical()
    problem = _probed(run, survey_block if unwrap(model).of_block else survey)
    if problem.outputs != (outputs := unwrap(model).outputs):
        raise OracleError(f"The oracle has {problem.outputs} outputs, and the model {outputs}.")
    run.gateway.ledger.stage = "check"
    try:
        verdict = _check(run, model, problem)
    except Setback as setback:
        raise RecoveryError(f"The check could not be run: {setback}.") from None
    result = result_of(model, verdict, run.gateway.ledger, None)
    if verdict.objection:
        raise rejection(result, verdict)
    return result


def _survey_odd_part(access: Access, rng: np.random.Generator) -> Survey:
    return Survey(*probe(odd_part(access), rng))


def _probed(run: Run, look: Callable[[Access, np.random.Generator], Survey] = survey) -> Problem:
    same_rng = deepcopy(run.rng)
    access, found, structure = look(run.gateway.access, run.rng)
    # An oracle that has gained digits agrees with a checkpoint within the old noise.
    if (replay := access.replay).store and replay.stages and not replay.exact:
        now = look(run.gateway.uncounted_access, same_rng).findings
        comparable = now.scale == found.scale or GAINED * now.floor < found.floor
        if comparable and GAINED * now.noise < found.noise:
            raise CheckpointError(
                f"The checkpoint {replay.store.path} holds coarser answers than the oracle now "
                f"gives: their noise is {found.noise:.1e}, and its own is {now.noise:.1e}. "
                "Name another file."
            )
    return Problem(
        access, found, run.claims, run.rng, structure, access.domain.length(run.check_length)
    )


def _check(run: Run, model: Model, problem: Problem) -> Verdict:
    layer, access = unwrap(model), problem.access.up_to(run.check_length)
    if layer.norm or problem.structure.norm:
        access = run.gateway.access.up_to(run.check_length)
        return check_with_norm(layer, access, problem.findings, problem.structure, run.tol, run.rng)
    return check_attention(layer, access, problem.findings, run.tol, run.rng, problem.fit)


def _learn_heads(run: Run, problem: Problem) -> Recovery:
    def finish(model: Model) -> Model:
        layer = problem.structure.around(unwrap(model))
        at_zero = getattr(run.gateway.caller.oracle, "at_position_zero", False) is True
        return wrap(replace(layer, at_position_zero=at_zero))

    # The rules that name a cause assume the answers of attention alone.
    diagnosing = not problem.structure.obstacle
    result = learn_and_check(
        run.methods, problem, Attention, partial(_check, run), diagnosing, finish
    )
    # With one row a call, a layer that takes the batch for the sequence looks like no heads.
    if not result.model.heads and run.gateway.batch_size(1) == 1 and run.claims.heads is None:
        raise OracleError(
            "The oracle ignores all but the last token. With batch_size=1, so does an "
            "nn.MultiheadAttention without `batch_first=True`; headwise.from_torch sees to that. "
            "If the layer really has no heads, pass heads=0."
        )
    return result
