"""What to tell the user when the probe's measurements rule out attention."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from headwise.arrays import Array, relative, rms
from headwise.errors import HeadwiseError, OracleError, RecoveryError, Setback
from headwise.oracle.access import Access
from headwise.probing import causes, contrasts, positions
from headwise.probing.findings import COARSEST, LARGE, Findings
from headwise.probing.subject import Subject
from headwise.reasons import Cause, Reason

Rule = Callable[[Subject], Reason | None]

BEYOND_NOISE = 100  # noise seen at a few points can be well below its typical size
GROSS = 0.03  # of what varies in the outputs: above bfloat16's rounding
RANDOM = 0.1  # between two answers: noise of 7%, and a dropout of even 0.01 gives more
RANGE = 1e100  # for the outputs' size and its inverse, since their squares must fit in a float
SHORT, LONG = 9, 96  # tokens: the most that the probe sends, and enough to show top-64


def require_range(answers: Array) -> None:
    if (size := rms(answers)) and not 1 / RANGE <= size <= RANGE:
        raise OracleError(
            f"The oracle's answers to ordinary tokens are of size {size:.0e}, and must be from "
            f"{1 / RANGE:.0e} to {RANGE:.0e}. Multiply them by a constant, which leaves W as it is."
        )


def require_repeatable(
    access: Access, X: Array, answers: Array, jitter: float, variation: float
) -> None:
    """`jitter` is how far the answers to X moved when it was asked again."""
    if RANDOM * variation >= jitter > 1e-5 * variation:
        # A large skip may hide it, so look at what the other tokens add, if they add anything.
        context = rms(answers - access.ask(X[:, -1:]))
        variation = context if context > 2 * jitter else variation
    if jitter > RANDOM * variation:
        raise OracleError(
            "The oracle's answers to the same batch differ by "
            f"{relative(jitter, variation):.0%}. "
            "Dropout does this, as does any other randomness. If it is on, call `.eval()` on the "
            "module, or use headwise.from_torch. "
            f"Noise is taken only up to {RANDOM / 2**0.5:.0%} of what varies in the answers."
        )


def rows_mix(subject: Subject, share: float) -> OracleError:
    why = first_cause(subject, causes.of_mixing) or Cause.UNKNOWN()
    return OracleError(Cause.ROWS_MIX(share=share, why=why))


def not_linear(subject: Subject, bend: float) -> RecoveryError:
    why = first_cause(subject, causes.shared_range, partial(causes.of_bend, bend=bend))
    share = relative(bend, subject.size)
    return RecoveryError(Cause.NOT_LINEAR(share=share, why=why or Cause.UNKNOWN()))


def bends_alone(error: RecoveryError) -> bool:
    """Whether the probe refused only what a norm or a block could explain."""
    on_one_token = Cause.UNKNOWN, Cause.CLIPPING, Cause.NORMALISED, Cause.ACTIVATION
    return error.because(Cause.NOT_LINEAR) and error.because(*on_one_token)


def order_matters(subject: Subject, moved: float) -> RecoveryError:
    why = first_cause(subject, causes.shared_range, partial(causes.of_order, length=SHORT))
    share = relative(moved, subject.size)
    return RecoveryError(Cause.ORDER_MATTERS(share=share, why=why or Cause.UNKNOWN()))


def may_rotate(subject: Subject) -> bool:
    """Whether rotary positions could be why the order of the tokens matters."""
    if positions.looks_rotary(subject, SHORT):
        return True
    # Rotated biases score even on small tokens. Only huge ones tell them from an added bias.
    access, X = subject.access, subject.draw(SHORT)
    huge = LARGE * subject.far * X[:1]
    if access.domain.contains(huge) and np.isfinite(access.ask_unchecked(huge)).all():
        return False
    if not contrasts.shuffling(access, X) > subject.limit >= contrasts.copying(access, X):
        return False
    return not first_cause(subject, causes.shared_range, partial(causes.of_order, length=SHORT))


def after_learning(subject: Subject, findings: Findings) -> Reason:
    """Why no learner fits an oracle that passed the probe."""
    rules: list[Rule] = [causes.shared_range, causes.rounding] if findings.coarse else []
    rules += [causes.levelling, causes.bounded_scores, partial(causes.of_order, length=LONG)]
    return first_cause(subject, *rules) or Cause.NO_SIGN()


def before_method(subject: Subject, findings: Findings, failed: int) -> Reason | None:
    """A cause that would defeat every method that is left, after so many have failed."""
    domain, rules = subject.access.domain, list[Rule]()
    if not failed and findings.coarse and domain.free:  # a limit steadies the range
        rules = [causes.shared_range]  # every learner would take it for noise, and fail slowly
    # In more noise a faint variant may pass for noise, and be learnt.
    elif failed == 1 and findings.ordinary_noise <= COARSEST:
        rules = [causes.bounded_scores, partial(causes.of_order, length=SHORT)]
        if findings.allows_large(domain) and not findings.coarse:  # or the check keeps below it
            rules.insert(0, causes.clipping)
    return first_cause(subject, *rules)


def subject_of(access: Access, findings: Findings, rng: np.random.Generator) -> Subject:
    noise = findings.ordinary_noise * findings.variation
    return Subject(access, findings.scale, findings.variation, noise, BEYOND_NOISE * noise, rng)


def first_cause(subject: Subject, *rules: Rule) -> Reason | None:
    """That of the first rule that finds one."""
    for rule in rules:
        # The refusal stands even if the budget, the domain or the oracle stops a measurement.
        with (
            subject.access.ledger.counting_as("probe"),
            suppress(HeadwiseError, Setback),
            np.errstate(all="ignore"),
        ):
            if cause := rule(subject):
                return cause
    return None
