"""Recovery from a plan and the answers to it."""

from decimal import Decimal

import numpy as np

from headwise.arguments import Claims
from headwise.arrays import Array, floats, norm
from headwise.checking.residuals import judge
from headwise.checking.sampling import sampler
from headwise.errors import FormatError, RecoveryError, Setback
from headwise.learners.interpolation import Interpolation
from headwise.learners.interpolation.solving import solve
from headwise.models.attention import wrap
from headwise.models.canonical import canonical
from headwise.oracle.ledger import Ledger
from headwise.paper.plan import Plan, fingerprint
from headwise.precision import balls, objects
from headwise.probing.digits import right_digits
from headwise.probing.findings import Findings, noise_at
from headwise.recovery.driver import as_claimed
from headwise.recovery.result import Recovery, result_of

ADVICE = (
    "The layer may have more heads or a higher rank than planned, or fewer heads (plan with "
    "--max-heads), or a query bias, skip or offset (--affine), or weights that need another --t. "
    "Or the answers may have too few digits, as about six are lost a head, or a mistake. "
    "Where digits are short, a plan with another --seed, or with --direct, may pass."
)


def solve_plan(plan: Plan, written: list[Decimal], tol: float | None) -> Recovery:
    try:
        return _solved(plan, written, tol)
    except RecoveryError as error:
        error.queries = plan.count
        raise


def _solved(plan: Plan, written: list[Decimal], tol: float | None) -> Recovery:
    answers, schedule = balls(objects(written)), plan.schedule

    def ask(X: Array) -> Array:
        try:
            return answers[[plan.rows[fingerprint(x)] for x in X]]
        except KeyError:
            raise FormatError("The plan is damaged: a query's numbers have been changed.") from None

    once, twice = (floats(ask(X)) for X in plan.batches("witness"))
    if norm(once - twice) > 0.01 * norm(once - once.mean()) + 1e-6 * norm(once):
        raise FormatError(
            "Queries that attention must answer alike have different answers. These are answers "
            "to another plan, or are out of order, or the oracle is not attention."
        )
    longest = max(len(number.as_tuple().digits) for number in written)
    most = min(plan.digits, longest if any(written) else plan.digits)
    right = min(right_digits([ask(X) for X in plan.batches("noise")], most), plan.digits)
    digits, noise = max(round(right), 1), noise_at(right)
    findings = Findings.of_scalar(plan.scale, noise, digits)

    heads = None if plan.bounded else schedule.heads
    try:
        layer = canonical(solve(schedule, ask, digits, heads))
    except Setback as setback:
        raise RecoveryError(
            f"No model was found in answers right to {digits} digits: {setback}. {ADVICE}"
        ) from None
    sample = sampler(layer)
    batches = plan.batches("check")  # at each scale, a short batch and a long one
    short, long = np.concatenate(batches[::2]), np.concatenate(batches[1::2])
    samples = [sample(X, ask(X)[:, None]) for X in (short, long)]
    labels = np.arange(len(short)) // len(batches[0])
    verdict = judge(layer, samples, labels, findings, tol, None, np.random.default_rng(0))
    checks = sum(map(len, plan.roles["check"]))
    ledger = Ledger()
    ledger.by_stage = {"probe": len(plan.extras) - checks, "learn": len(schedule), "check": checks}
    ledger.add(0, plan.tokens, plan.largest_norm)
    result = result_of(wrap(layer), verdict, ledger, Interpolation(digits, schedule.direct))
    if verdict.objection:
        raise RecoveryError(
            f"The model does not pass: {verdict.objection}. {ADVICE}", partial=result
        )
    return as_claimed(result, Claims(heads, schedule.heads, schedule.rank))
