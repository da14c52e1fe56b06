"""What became of the exact methods under one setting, in words that need no manual."""

from dataclasses import replace

from headwise.auditing.exact import Exact, ExactAttack
from headwise.auditing.rows import Outcome
from headwise.errors import BudgetExceeded, HeadwiseError, OracleError
from headwise.learners.protocol import ruled_out
from headwise.reasons import OURS, Cause
from headwise.recovery.methods import DEFAULTS

NO_START = "No exact method could start."
TOO_LARGE = (
    "The layer is too large for the exact methods that bear noisy outputs or short inputs. One of "
    "them needs an output for each head, and two more entries in a token than heads. The other "
    "takes only layers with few parameters."
)
MISREAD = (
    "Their first queries test whether the answers could be attention, and these were too coarse "
    "to pass. An attacker who knows the architecture can skip that test."
)
HUGE = "They read a block, or a norm after the residual, with huge tokens, which this setting bars."
PRECISE = "They undo a norm after the residual only from answers about as precise as float32's."
MISLED = "The layer passes their first tests by itself, but this limit misled them."


def outcome_of(trial: ExactAttack, exact: Exact) -> tuple[Outcome, str]:
    """The outcome, and some sentences on it."""
    error, queries = trial.error, trial.sent.queries
    if error is None:
        return "recovered", f"An exact method's model passed the check, after {queries:,} queries."
    if isinstance(error, BudgetExceeded):
        return _out_of_queries(trial, exact.trials[0])
    if not isinstance(error, HeadwiseError):
        return "not attempted", f"An exact method itself failed: it raised {error!r}."
    if isinstance(error, OracleError) and error.__cause__:
        return "not attempted", f"The oracle failed an exact method: it raised {error.__cause__!r}."
    if isinstance(error, OracleError) and trial.past_probe:
        return "not attempted", f"The oracle failed an exact method. {_cause(error)}"
    if not exact.applies and trial.setting.defences:
        return "not attempted", "No exact method applies to this target."
    # The messages would blame the layer for what the audit itself did to its answers.
    ours = bool(trial.setting.defences and (exact.heads or exact.trials[0].past_probe))
    if queries and not trial.past_probe:
        why = _need(trial, error, exact) if ours else _cause(error)
        return "not attempted", f"{NO_START} {why}"
    cause = "" if ours else _cause(error)
    if all(ruled_out(x, replace(exact.outline, max_norm=1)) for x in DEFAULTS):
        return "not attempted", f"{TOO_LARGE} {cause}".strip()
    gave_up = f"The exact methods gave up after {queries:,} queries, and no model passed the check."
    return "not recovered", f"{gave_up} {cause}".strip()


def _need(trial: ExactAttack, error: HeadwiseError, exact: Exact) -> str:
    """Why the setting made the first queries fail."""
    if error.because(Cause.NO_SPIKE) or exact.too_short(trial.setting):
        return HUGE
    if not trial.setting.coarsens:
        return MISLED
    return PRECISE if exact.norm_after else MISREAD


def _out_of_queries(trial: ExactAttack, undefended: ExactAttack) -> tuple[Outcome, str]:
    setting, after = trial.setting, f"after {trial.sent.queries:,} queries."
    if not undefended.error:
        after += f" With no defence, they took {undefended.sent.queries:,}."
    # Each query holds a token, so a smaller budget of either kind runs out before the limit.
    if min(setting.allows(1), trial.limit) == setting.allows(1):
        return "not recovered", f"The exact methods ran out of budget {after}"
    return "not attempted", (
        f"The exact methods met a budget or the audit's limit of {trial.limit:,} queries, {after} "
        "Raise the limit to see how they end."
    )


def _cause(error: HeadwiseError) -> str:
    """What the error says of the layer, without its lines on our own methods."""
    return " ".join(str(reason) for reason in error.reasons if reason.cause not in OURS)
