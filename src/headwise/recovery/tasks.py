"""What each entry point does: the view, the probe and the check that it gives the driver."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from headwise.arguments import optional_whole
from headwise.arrays import Array
from headwise.checking.labels import check_labels
from headwise.checking.network import check_network
from headwise.checking.verdict import LENGTHS, Verdict
from headwise.errors import CheckpointError, OracleError, RecoveryError, Setback
from headwise.extras import require
from headwise.learners.labels import FitFromLabels
from headwise.learners.protocol import Problem
from headwise.learners.units import Units
from headwise.learners.units.walk import NOISY, Noise
from headwise.models.attention import Attention, unwrap, wrap
from headwise.models.base import Model, attention_of
from headwise.models.block import Block
from headwise.models.feed_forward import activation_name
from headwise.models.transformer import Transformer, unwrap_network
from headwise.oracle.access import Access
from headwise.oracle.views import odd_part
from headwise.parts import survey
from headwise.parts.block import PreNormBlock
from headwise.parts.part import Part, Survey
from headwise.precision import FLOAT_DIGITS
from headwise.probing import probe
from headwise.probing.findings import Findings
from headwise.probing.labels import probe_labels
from headwise.probing.transformer import require_homogeneous
from headwise.recovery.call import Call
from headwise.recovery.driver import Goal, learn_and_check, rejection
from headwise.recovery.options import WholeBlockOptions
from headwise.recovery.result import Recovery, result_of

GAINED = 8  # a ratio of noises: more than two probes of one oracle give, less than a new digit


def find_transformer(call: Call) -> Recovery:
    """Learn the heads from the odd part, and then the units from the oracle itself."""
    require_homogeneous(whole := call.gateway.access, call.rng)
    try:
        # Long sequences are left for the check of the whole network.
        short = replace(call, check_length=min(call.check_length, LENGTHS[-1]))
        part, odd_problem = _probed(short, lambda x, rng: Survey(Part(), *probe(odd_part(x), rng)))
        # The units lose some of the heads' accuracy, so the last digits are not worth their cost.
        heads = _learn_heads(short, part, replace(odd_problem, accuracy=NOISY))
    except RecoveryError as error:  # its `partial` is a model of the odd part, and no Transformer
        failure = "Learning the heads from T(X) − T(−X) failed."
        raise type(error)(failure).add(*error.reasons) from None

    access = whole.within(odd_problem.access.domain)
    findings = odd_problem.findings.limited_to(FLOAT_DIGITS)
    odd, seen = unwrap(heads.model).rounded, list[tuple[Array, Array]]()

    def check(model: Model, _: Problem) -> Verdict:
        network = unwrap_network(model)
        return check_network(network, odd, call.check(access, findings), heads.uncertainty, seen)

    units = Units(odd, Noise(findings.noise, max(heads.error / 3, findings.noise)), heads.method)
    problem = Problem(access, findings, call.claims, call.rng)
    return learn_and_check([units], problem, Goal(Transformer, check))


def find_from_labels(call: Call) -> Recovery:
    found = probe_labels(access := call.gateway.access, call.rng)
    findings = Findings.of_scalar(found.scale, found.noise, FLOAT_DIGITS)

    def check(model: Model, problem: Problem) -> Verdict:
        assert problem.fit
        errors = problem.fit.standard_errors(layer := unwrap(model))
        return check_labels(layer, call.check(access, findings), found, errors)

    problem = Problem(access, findings, call.claims, call.rng)
    return learn_and_check([FitFromLabels(found)], problem, Goal(Attention, check))


def whole_block_task(options: WholeBlockOptions) -> Callable[[Call], Recovery]:
    """The task, once the arguments that it alone takes have been checked."""
    require("torch")
    from headwise.learners.network.units import device_named
    from headwise.parts.block.whole.learning import WholeBlock

    if options.get("method") is not None:
        raise ValueError("A whole block has one method, so leave `method` out.")
    most = optional_whole("max_units", options.get("max_units"), 1)
    activation = None if (name := options.get("activation")) is None else activation_name(name)
    device = device_named(options.get("device"))

    def task(call: Call) -> Recovery:
        # NumPy's idle threads spin, and would slow torch's several times over.
        with threadpool_limits({"libscipy_openblas": 1}):
            part, problem = _probed(call, PreNormBlock.survey)
            assert isinstance(part, PreNormBlock)
            learner = WholeBlock(part.norm, part.spike, most, activation, device)
            goal = Goal(Block, partial(_check, call, part), partial(_marked, call), part)
            return learn_and_check([learner], problem, goal)

    return task


TASKS: dict[str, Callable[[Call], Recovery]] = {
    "attention": lambda call: _learn_heads(call, *_probed(call, survey)),
    "block": lambda call: _learn_heads(call, *_probed(call, PreNormBlock.survey)),
    "whole": lambda call: whole_block_task({})(call),
    "transformer": find_transformer,
    "labels": find_from_labels,
}


def verify_model(call: Call, model: Attention | Block) -> Recovery:
    layer = attention_of(model := model._canonical())
    in_block = layer.of_block or isinstance(model, Block)
    part, problem = _probed(call, PreNormBlock.survey if in_block else survey)
    if problem.outputs != layer.outputs:
        raise OracleError(
            f"The oracle has {problem.outputs} outputs, and the model {layer.outputs}."
        )
    call.gateway.ledger.stage = "check"
    try:
        verdict = _check(call, part, model, problem)
    except Setback as setback:
        raise RecoveryError(f"The check could not be run: {setback}.") from None
    result = result_of(model, verdict, call.gateway.ledger, None)
    if verdict.objection:
        raise rejection(result, verdict)
    return result


def _probed(
    call: Call, look: Callable[[Access, np.random.Generator], Survey]
) -> tuple[Part, Problem]:
    same_rng = deepcopy(call.rng)
    part, access, found = look(call.gateway.access, call.rng)
    # An oracle that has gained digits agrees with a checkpoint within the old noise.
    if (replay := access.replay).store and replay.stages and not replay.exact:
        now = look(call.gateway.uncounted_access, same_rng).findings
        comparable = now.scale == found.scale or GAINED * now.floor < found.floor
        if comparable and GAINED * now.noise < found.noise:
            raise CheckpointError(
                f"The checkpoint {replay.store.path} holds coarser answers than the oracle now "
                f"gives: their noise is {found.noise:.1e}, and its own is {now.noise:.1e}. "
                "Name another file."
            )
    longest = access.domain.length(call.check_length)
    return part, Problem(access, found, call.claims, call.rng, part.obstacle(), longest)


def _check(call: Call, part: Part, model: Model, problem: Problem) -> Verdict:
    return part.check(model, call.check(call.gateway.access, problem.findings), problem)


def _marked(call: Call, model: Model) -> Model:
    """With what the oracle declares: whether it puts every token at position 0."""
    if isinstance(model, Block):
        return replace(model, attention=wrap(unwrap(_marked(call, model.attention))))
    at_zero = getattr(call.gateway.caller.oracle, "at_position_zero", False) is True
    return wrap(replace(unwrap(model), at_position_zero=at_zero))


def _learn_heads(call: Call, part: Part, problem: Problem) -> Recovery:
    goal = Goal(
        Attention, partial(_check, call, part), lambda x: part.around(_marked(call, x)), part
    )
    result = learn_and_check(call.methods, problem, goal)
    # With one row a call, a layer that takes the batch for the sequence looks like no heads.
    if not result.model.heads and call.gateway.batch_size(1) == 1 and call.claims.heads is None:
        raise OracleError(
            "The oracle ignores all but the last token. With batch_size=1, so does an "
            "nn.MultiheadAttention without `batch_first=True`; headwise.from_torch sees to that. "
            "If the layer really has no heads, pass heads=0."
        )
    return result
