"""From the evidence to the rows: what leaks, and what has earned the word "stopped"."""

import math
from collections.abc import Iterator
from dataclasses import replace

from headwise.auditing.attacks import SETTLING, Attack
from headwise.auditing.auditor import Auditor, Evidence
from headwise.auditing.heads import merit
from headwise.auditing.outcomes import outcome_of
from headwise.auditing.rows import (
    IMITATION,
    ROUGH,
    WORKING,
    Conclusion,
    Finding,
    Outcome,
    Row,
    about,
    counted,
    figure,
)
from headwise.auditing.settings import includes
from headwise.errors import OracleError
from headwise.models.block import Block
from headwise.recovery.methods import name_of
from headwise.recovery.result import Recovery

FITS = 0.05  # a model whose outputs are this close may have the heads, confirmed or not


def rows_of(auditor: Auditor) -> tuple[Row, ...]:
    """Each row is judged by all that the audit knows so far."""
    rows = [_row(found, auditor) for found in auditor.evidence]
    leaks = [row for row in rows if row.finding == "leaks"]

    def revised(row: Row) -> Row:
        if row.finding != "stopped":
            return row
        if not leaks:
            return _doubted(row, "the target was not shown to leak even with no defence")
        leak = next((x for x in leaks if includes(x.defences, row.defences)), None)
        return _doubted(row, f"a harsher setting leaked: {leak.phrase}") if leak else row

    return tuple(map(revised, rows))


def _doubted(row: Row, reason: str) -> Row:
    return replace(row, finding="no conclusion", reason=reason)


def _row(found: Evidence, auditor: Auditor) -> Row:
    trial, result = found.trial, found.trial.result
    outcome, story = outcome_of(trial, auditor.exact)
    exact_heads, errors = auditor.exposed(trial), auditor.head_errors(trial)
    outcome = "not recovered" if exact_heads and trial.error else outcome
    learned = max((x.head_errors for x in found.attacks), key=merit, default=[])
    heads = max(exact_heads, merit(learned)[0])
    errors = errors if exact_heads == heads > 0 else max(errors, learned, key=merit)
    attack = _best_attack(found, exact_heads)
    method = IMITATION if attack else _method(result) if result else None
    sent = attack.sent if attack else trial.sent

    finding: Finding = "leaks"
    source = f"from {counted(sent.queries, 'query')}"
    subject = IMITATION if attack else "an exact method"
    if attack and auditor.imitator and auditor.imitator.unasked <= WORKING:
        reason = "its weights do so little that the architecture alone is a working copy"
    elif found.copy_error <= WORKING:
        reason = f"{subject} made a working copy {source}"
    elif heads:
        reason = f"{subject} exposed {counted(heads, 'head')} {source}"
    elif found.units:
        reason = f"an exact method exposed {counted(found.units, 'unit')}"
    else:
        doubt = next(_doubts(found, auditor, outcome), None)
        finding = "no conclusion" if doubt else "stopped"
        reason = doubt or "no head was exposed, and all the answers that it allows gave no copy"
    if exact_heads:
        story += f" They exposed {counted(exact_heads, 'head')}."
    if found.units is not None:
        story += f" Recovering the whole block exposed {counted(found.units, 'unit')}."
    return Row(
        setting=trial.setting.name(imitated=not auditor.target.converts),
        kind=trial.setting.kind,
        value=trial.setting.value,
        defences=trial.setting.defences,
        finding=finding,
        reason=reason,
        detail=" ".join([*map(_story, found.attacks), story]),
        method=method,
        copy_error=found.copy_error if math.isfinite(found.copy_error) else None,
        curve=_curve(found),
        unconfirmed=finding != "leaks" and _is_unconfirmed(found, auditor),
        outcome=outcome,
        heads=heads if errors or not trial.error else None,
        closest_error=min(errors, default=None),
        head_error=max(errors, default=None),
        error=result.error if result and math.isfinite(result.error) else None,
        queries=sent.queries,
        tokens=sent.tokens,
        numbers=sent.numbers,
        largest_norm=max([trial.sent.largest_norm, *(x.sent.largest_norm for x in found.attacks)]),
        output_change=found.output_change,
        units=found.units,
    )


def _method(result: Recovery) -> str:
    return "whole block" if isinstance(result.model, Block) else name_of(result.method).lower()


def _best_attack(found: Evidence, exact_heads: int) -> Attack | None:
    """The one that leaked, or else the one that sent most. None if an exact method did better."""
    ran = [attack for attack in found.attacks if attack.rounds]
    if not ran or found.trial_error <= min(WORKING, ran[-1].copy_error):
        return None
    if ran[-1].copy_error <= WORKING or merit(ran[-1].head_errors)[0] > exact_heads:
        return ran[-1]
    if exact_heads or all(found.trial_error < x.copy_error for x in ran):
        return None
    return max(ran, key=lambda attack: attack.sent.tokens)


def _is_unconfirmed(found: Evidence, auditor: Auditor) -> bool:
    fits = (result := found.trial.result) and result.model.heads and result.error < FITS
    return bool(fits) and not auditor.head_errors(found.trial)


def _doubts(found: Evidence, auditor: Auditor, outcome: Outcome) -> Iterator[str]:
    """Why a row with no leak has not stopped us, with the weightiest reason first."""
    setting, attacks = found.trial.setting, found.attacks
    if found.copy_error < ROUGH:
        yield f"a rough copy was made, with an error of {figure(found.copy_error)}"
    if _is_unconfirmed(found, auditor):
        yield "a model fits the outputs, but the check could not confirm its heads"
    if auditor.referee.affine:
        yield "the outputs are an affine map of each token, which leaves nothing to copy"
    if error := found.error:
        culprit = "the oracle" if isinstance(error, OracleError) else IMITATION
        yield f"{culprit} failed, with {error.__cause__ or error!r}"
    if not attacks:
        yield "imitation did not run"
    if any(all(error == math.inf for *_, error in x.rounds) for x in attacks):
        yield "imitation diverged"
    if found.brief:
        yield "imitation was kept short here, as it got no working copy even with no defence"
    falling = "the copy may still improve with more training steps"
    if not setting.defences:
        yield "imitation had stopped improving, far from a copy" if attacks[0].settled else falling
    if any(attack.varied for attack in attacks):  # answers that never change show nothing
        yield from _plenty(found, auditor)
    if len(attacks) < len(found.tactics) or any(x.rounds[-1][1] < SETTLING for x in attacks):
        yield f"imitation had fewer than {SETTLING:,} training steps"
    if not all(attack.settled for attack in attacks):
        yield falling
    if min((x.copy_error for x in auditor.evidence[0].attacks), default=math.inf) >= ROUGH:
        yield "imitation fails on this target even with no defence"
    # A method that cannot start on pure noise has been beaten by it.
    drowned = all(tactic.drowned for tactic in found.tactics)
    if auditor.exact.applies and outcome == "not attempted" and not drowned:
        yield "the exact methods could not run to their end, which is no defence"


def _plenty(found: Evidence, auditor: Auditor) -> Iterator[str]:
    """Why the answers that the setting allows may be enough for a better attacker."""
    if found.trial.setting.allows(1) == math.inf:
        yield "we got no copy, but with no budget an attacker can go on asking"
    for tactic in found.tactics:
        if not tactic.scarce(auditor.size):
            yield (
                f"we got no copy, but the budget's answers are worth {about(tactic.numbers)} "
                f"numbers, which may be enough: a copy may need only {auditor.size:,}"
            )
    if not all(attack.spent for attack in found.attacks):
        yield "the budget was not spent, as it is past the audit's limit on queries or memory"


def _story(attack: Attack) -> str:
    tactic = attack.tactic
    sent = f"{counted(attack.sent.queries, 'query')} of {counted(tactic.length, 'token')}"
    sent += f", at {about(tactic.scale)} times their ordinary size," * (tactic.scale > 1)
    if not attack.rounds:
        return f"Imitation sent {sent} and failed."
    return (
        f"Imitation sent {sent} and reached a copy error of {figure(attack.copy_error)} within "
        f"{attack.rounds[-1][1]:,} steps."
    )


def _curve(found: Evidence) -> tuple[tuple[int, float], ...]:
    """The least copy error at each count of queries."""
    points = [(n, min(error, x.unasked)) for x in found.attacks for n, _, error in x.rounds]
    points.append((found.trial.sent.queries, found.trial_error))
    least = dict(sorted((x for x in points if math.isfinite(x[1])), reverse=True))
    return tuple(sorted(least.items()))


def verdict_of(rows: tuple[Row, ...], auditor: Auditor) -> Conclusion:
    """For the undefended layer, which gives away whatever it does behind a defence."""
    if any(row.finding == "leaks" for row in rows):
        return "leaks"
    attacks = auditor.evidence[0].attacks
    failed = attacks and attacks[0].settled and not any(row.may_leak for row in rows)
    ran = rows[0].outcome == "not recovered" or not auditor.exact.applies
    return "not recovered" if failed and ran else "no conclusion"
