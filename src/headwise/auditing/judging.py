"""What a trial does and does not show, in words that need no manual."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headwise.auditing.auditor import Auditor, Trial
from headwise.auditing.rows import (
    BUDGET,
    NEARLY,
    UNCONFIRMED,
    Finding,
    Outcome,
    Row,
    counted,
    relative_error,
)
from headwise.auditing.settings import includes
from headwise.errors import BudgetExceeded, HeadwiseError, OracleError
from headwise.learners.protocol import ruled_out
from headwise.models.comparison import compare
from headwise.probing.blocks import Limited
from headwise.probing.diagnose import NO_SIGN
from headwise.recovery.failures import HINT
from headwise.recovery.methods import DEFAULTS, name_of
from headwise.recovery.result import Recovery

Judgement = tuple[Outcome, str, str]  # with its reason, and a detail

FITS = 0.05  # a model whose outputs are this close may have the heads, confirmed or not
NO_START = "no method of ours could start on such answers"
TOO_LARGE = "the layer is too large for our methods that work with noisy outputs or short inputs"
SIZE_LIMITS = (
    "One of them needs an output for each head, and two more entries in a token than heads. The "
    "other takes only layers with few parameters. A method without these limits may succeed."
)
MISREAD = (
    "Our first queries test whether the answers could be attention, and these were too coarse to "
    "pass. An attacker who knows the architecture can skip that test, and can average noise away."
)
HUGE = (
    "Our method for blocks needs a token with entries of 16,384 or more, to hold the feed-forward "
    "network still. This setting lets none through."
)
LONG = "Our method for a norm after the residual needs huge tokens. This setting lets none through."
PRECISE = (
    "Our method for a norm after the residual needs answers about as precise as float32's. That "
    "is a weakness of this method, and another may not have it."
)
MISLED = "The layer passes our first tests by itself, but this limit misled them."


def row_of(trial: Trial, auditor: Auditor) -> Row:
    """The trial's row, judged by the best that the auditor knows of the layer so far."""
    result = trial.result
    errors = _head_errors(result, auditor.reference) if result else []
    # The check has confirmed every head of a model that passed, if perhaps less closely.
    heads = sum(error < NEARLY or not trial.error for error in errors) if result else None
    outcome, reason, detail = _judgement(trial, auditor, bool(heads))
    if trial.error and not (auditor.heads or heads):
        # An uncertainty can show that a head is right, but never that it is wrong.
        errors, heads = [], None
    elif trial.error and errors:
        measured = "is off by" if auditor.heads else "has an estimated error of"
        detail += f" The best model's closest head {measured} {relative_error(min(errors))}."
    return Row(
        setting=trial.name,
        kind=trial.setting.kind,
        value=trial.setting.value,
        outcome=outcome,
        reason=reason,
        detail=detail,
        heads=heads,
        head_error=max(errors, default=None),
        error=result.error if result and np.isfinite(result.error) else None,
        queries=trial.queries,
        largest_norm=trial.largest_norm,
        output_change=trial.output_change,
        finding="leaks" if heads else _without_leak(outcome, auditor),
        defences=trial.setting.defences,
        closest_error=min(errors, default=None),
    )


def without_luck(rows: Sequence[Row]) -> tuple[Row, ...]:
    """The rows, with "stopped" made "no conclusion" wherever a harsher setting leaked."""
    leaks = [row for row in rows if row.finding == "leaks"]

    def revised(row: Row) -> Row:
        leak = next((x for x in leaks if includes(x.defences, row.defences)), None)
        if row.finding != "stopped" or not leak:
            return row
        detail = f"{row.detail} That may be luck, since heads leaked with {leak.phrase}."
        return replace(row, finding="no conclusion", detail=detail)

    return tuple(map(revised, rows))


def _head_errors(result: Recovery, reference: Recovery | None) -> list[float]:
    if result is reference or not (reference and reference.model.heads):
        return [float(x) for x in result.uncertainty if np.isfinite(x)]
    # A rotary head has leaked even if its angles are too rough to carry it far.
    matched = compare(result.model, reference.model, max_distance=0).matched
    # The reference is itself known no better than its uncertainty, unless that is too rough to use.
    known = np.where(reference.uncertainty < NEARLY, reference.uncertainty, 0)
    return [float(max(match.error, known[match.b])) for match in matched]


def _without_leak(outcome: Outcome, auditor: Auditor) -> Finding:
    """A defence has stopped something only if the layer leaks without it."""
    return "stopped" if outcome == "not recovered" and auditor.heads else "no conclusion"


def _judgement(trial: Trial, auditor: Auditor, exposed: bool) -> Judgement:
    if trial.error:
        outcome, reason, detail = _failure(trial, trial.error, auditor)
        if not (auditor.heads or exposed) and (best := trial.result) and _fits(best):
            detail = f"That model's {counted(best.model.heads, 'head')} may well be right."
            return "not recovered", UNCONFIRMED, detail
        return "not recovered" if exposed else outcome, reason, detail
    if auditor.heads and not exposed:
        reason = "the model that passed the check has none of the heads"
        return "not recovered", reason, "Their effect on the outputs is smaller than the defence's."
    return "recovered", "a model passed the check", ""


def _fits(result: Recovery) -> bool:
    return result.model.heads > 0 and result.error < FITS


def _failure(trial: Trial, error: Exception, auditor: Auditor) -> Judgement:
    if isinstance(error, BudgetExceeded):
        return _out_of_queries(trial, auditor.trials[0])
    if not isinstance(error, HeadwiseError):
        return "not attempted", "headwise itself failed", f"It raised {error!r}."
    if isinstance(error, OracleError) and error.__cause__:
        return "not attempted", "the oracle failed", f"It raised {error.__cause__!r}."
    if isinstance(error, OracleError) and trial.past_probe:
        return "not attempted", "the oracle failed", _cause(error)
    # The messages would blame the layer for what the audit itself did to its answers.
    ours = bool(trial.setting.defences and (auditor.heads or auditor.trials[0].past_probe))
    if trial.queries and not trial.past_probe:
        if ours or (isinstance(error, Limited) and trial.setting.max_norm):
            return _failed_probe(trial, auditor)
        return "not attempted", NO_START, _cause(error)
    cause = "" if ours else _cause(error)
    if all(ruled_out(x, replace(auditor.outline, max_norm=1)) for x in DEFAULTS):
        return "not attempted", TOO_LARGE, f"{SIZE_LIMITS} {cause}".strip()
    detail = f"Every method that suits these answers gave up, after {trial.queries:,} queries."
    return "not recovered", "no model passed the check", f"{detail} {cause}".strip()


def _failed_probe(trial: Trial, auditor: Auditor) -> Judgement:
    """The setting made the first queries fail. Only a known need of ours counts as stopped."""
    if isinstance(trial.error, Limited) or auditor.too_short(trial.setting):
        reason = "our methods need larger inputs than this allows"
        return "not recovered", reason, HUGE if auditor.block else LONG
    if not trial.setting.coarsens:
        return "not attempted", "no method of ours could start on such short inputs", MISLED
    return "not attempted", NO_START, PRECISE if auditor.norm_after else MISREAD


def _out_of_queries(trial: Trial, undefended: Trial) -> Judgement:
    detail = (
        f"The run had asked {trial.queries:,} queries, and too few were left for its next step."
    )
    if trial.result:
        detail += " It had already found a model."
    if not undefended.error:
        detail += f" With no defence, recovery took {undefended.queries:,}."
    if trial.setting.within(trial.limit) == trial.setting.max_queries:
        return "not recovered", BUDGET, detail
    reason = f"the audit's limit of {trial.limit:,} queries was reached"
    return "not attempted", reason, f"{detail} Raise the limit to see how it ends."


def _cause(error: Exception) -> str:
    """What the error says of the layer, without its lines on our own methods."""
    ours = (HINT, NO_SIGN, "No model passed", "No method", *(f"{name_of(x)}:" for x in DEFAULTS))
    text = " ".join(x for x in str(error).splitlines() if not x.startswith(ours))
    return text.partition(" With max_length=")[0]  # an audit has no such keyword
