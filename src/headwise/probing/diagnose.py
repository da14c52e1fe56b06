"""What to tell the user when the probe's measurements rule out attention."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import numpy as np

from headwise.arrays import Array, relative, rms
from headwise.errors import HeadwiseError, OracleError, RecoveryError, Setback
from headwise.oracle.access import Access
from headwise.probing import causes, contrasts, inner_norms, positions
from headwise.probing.findings import COARSEST, LARGE, Findings
from headwise.probing.subject import Subject

Rule = Callable[[Subject], str | None]

BEYOND_NOISE = 100  # noise seen at a few points can be well below its typical size
GROSS = 0.03  # of what varies in the outputs: above bfloat16's rounding
RANDOM = 0.1  # between two answers: noise of 7%, and a dropout of even 0.01 gives more
RANGE = 1e100  # for the outputs' size and its inverse, since their squares must fit in a float
SHORT, LONG = 9, 96  # tokens: the most that the probe sends, and enough to show top-64
UNKNOWN = "The cause is unknown."
NO_SIGN = (
    "Further queries, as far as the limits allowed, named no variant of attention. "
    "Beyond what the methods reported, the cause is unknown."
)


class NotPlain(RecoveryError):
    """The oracle is well behaved, but is more than plain attention."""


class NotLinear(NotPlain):
    """Its answers to single tokens are not linear, as under a norm."""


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
    return OracleError(
        f"Rows of a batch affect each other: an answer moved by {share:.1e} of its size when "
        f"other rows changed. {_first_cause(subject, causes.of_mixing) or UNKNOWN}"
    )


def not_linear(subject: Subject, bend: float) -> RecoveryError:
    cause = _first_cause(subject, causes.shared_range, partial(causes.of_bend, bend=bend))
    return (NotLinear if cause in causes.OF_ONE_TOKEN else NotPlain)(
        "This is not an attention layer alone: its answer to one token is not linear in that "
        f"token (off by {relative(bend, subject.size):.1e}, far above its noise). "
        f"{cause or UNKNOWN}"
    )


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
    return not _first_cause(subject, causes.shared_range, partial(causes.of_order, length=SHORT))


def order_matters(subject: Subject, moved: float) -> RecoveryError:
    cause = _first_cause(subject, causes.shared_range, partial(causes.of_order, length=SHORT))
    return NotPlain(
        "This is not softmax attention without positions: reordering and repeating the tokens "
        f"changes its answer (by {relative(moved, subject.size):.1e}, far above its noise). "
        f"{cause or UNKNOWN}"
    )


def too_coarse(size: float) -> RecoveryError:
    return RecoveryError(
        f"The answers are all the same on ordinary tokens, but vary on those of {size:.0e}. "
        "Rounding far coarser than the outputs does this, as does an activation that is flat "
        "there, and which it is remains unknown. If the answers are rounded, keep more decimals."
    )


def behind_norm(access: Access, findings: Findings, rng: np.random.Generator) -> str | None:
    """Why no model fits an oracle whose norm has been undone, if that can be told."""
    with access.ledger.counting_as("probe"):
        return _first_cause(
            _subject(access, findings, rng),
            partial(causes.inner_residual, length=SHORT),
            inner_norms.on_keys,
        )


def inside_block(access: Access, findings: Findings, rng: np.random.Generator) -> str:
    """Why no model fits a block. `access` is the view of its attention."""
    with access.ledger.counting_as("probe"):
        subject = _subject(access, findings, rng)
        return _first_cause(subject, inner_norms.on_keys, inner_norms.on_output) or NO_SIGN


def after_learning(access: Access, findings: Findings, rng: np.random.Generator) -> str:
    """A sentence on why no learner fits an oracle that passed the probe."""
    subject = _subject(access, findings, rng)
    coarse = findings.precision > COARSEST
    rules: list[Rule] = [causes.shared_range, causes.rounding] if coarse else []
    rules += [causes.levelling, causes.bounded_scores, partial(causes.of_order, length=LONG)]
    with access.ledger.counting_as("probe"):
        return _first_cause(subject, *rules) or NO_SIGN


def before_learning(access: Access, findings: Findings, rng: np.random.Generator) -> str | None:
    """A cause of coarse answers that every learner would take for noise, and be slow to fail on."""
    if findings.precision <= COARSEST or not access.domain.free:  # a limit steadies the range
        return None
    with access.ledger.counting_as("probe"):
        return _first_cause(_subject(access, findings, rng), causes.shared_range)


def before_another_method(
    access: Access, findings: Findings, rng: np.random.Generator
) -> str | None:
    """A cause that no learner could overcome, which spares a slow one from trying."""
    if findings.ordinary_noise > COARSEST:  # a faint variant may then pass for noise, and be learnt
        return None
    # On moderate tokens alone, the check keeps below the corner.
    large_allowed = (
        access.domain.largest_scale >= LARGE * findings.scale and findings.precision <= COARSEST
    )
    rules: list[Rule] = [causes.clipping] if large_allowed else []
    with access.ledger.counting_as("probe"):
        return _first_cause(
            _subject(access, findings, rng),
            *rules,
            causes.bounded_scores,
            partial(causes.of_order, length=SHORT),
        )


def _subject(access: Access, findings: Findings, rng: np.random.Generator) -> Subject:
    noise = findings.ordinary_noise * findings.variation
    return Subject(access, findings.scale, findings.variation, noise, BEYOND_NOISE * noise, rng)


def _first_cause(subject: Subject, *rules: Rule) -> str | None:
    """The sentence of the first rule that finds a cause."""
    for rule in rules:
        # The refusal stands even if the budget, the domain or the oracle stops a measurement.
        with suppress(HeadwiseError, Setback), np.errstate(all="ignore"):
            if cause := rule(subject):
                return cause
    return None
