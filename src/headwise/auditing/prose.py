"""The sentences of an audit's verdict."""

from collections import Counter
from collections.abc import Sequence

from headwise.auditing.rows import (
    BUDGET,
    UNCONFIRMED,
    Finding,
    Row,
    counted,
    percent,
    relative_error,
    unconfirmed,
)

ACCESS = (
    "The auditor sent real-valued tokens of its own choice straight to the layer, which this "
    "report also calls the oracle, and read the last token's output. The tokens were of any size "
    "unless a setting limits it. The auditor was told the dimension and the setting's limits, and "
    "saw no weights. A service that takes only text or token ids gives less access than this."
)
CAVEAT = (
    "A failed recovery is not proof of safety. It says that these methods failed once, within this "
    "budget. A better method, more queries, or averaging repeated answers may succeed."
)
FARED: dict[Finding, str] = {
    "leaks": "still leaked",
    "stopped": "stopped our methods",
    "no conclusion": "gave no conclusion",
}
UNTRIED = {
    "decimals": "rounding the outputs",
    "noise": "adding noise",
    "max_norm": "a limit on token norms",
    "max_queries": "a query budget",
    "dtype": "computing in a narrower type",
    "combined": "defences together",
}
ON_NORM = "The layer's own {} is no defence: the heads were read through it."
ON_ROTARY = "Rotary positions are no defence: they were recovered with the heads."
IMITATION = (
    "This layer is a function that the audit cannot convert to another type, so only its inputs "
    "and outputs were rounded to that type. Really computing in it is noisier, so it may leak less "
    "and would change normal outputs more."
)


def opening(rows: Sequence[Row], heads: int | None) -> str:
    """What happened with no defence."""
    plain = rows[0]
    if plain.outcome == "recovered" and heads:
        found = f"{heads} head{' was' if heads == 1 else 's were'}"
        return (
            f"With no defence, {found} recovered in {plain.queries:,} queries, from outputs alone."
        )
    if leak := next((row for row in rows if row.finding == "leaks"), None):
        leaked = f"{counted(leak.heads or 0, 'head')} leaked in {leak.queries:,} queries"
        if leak is plain:
            return f"With no defence, {leaked}, though no model passed the check."
        return f"With {leak.phrase}, {leaked}. So the layer leaks with no defence too."
    if doubt := unconfirmed(rows):
        return (
            f"With {doubt.phrase}, {doubt.queries:,} queries gave a model whose error on fresh "
            f"queries is {relative_error(doubt.error or 0)}. Our check could not tell whether "
            f"other weights would fit as well. {doubt.detail}"
        )
    if plain.outcome == "recovered":
        return (
            "A model with no heads matches the outputs, so either the layer has no attention or "
            "its heads are too faint to show in these answers."
        )
    return (
        f"The layer was not recovered even with no defence, since {plain.reason}. {plain.detail} "
        "This does not show that it is safe, or that a defence helps."
    )


def tally(rows: Sequence[Row]) -> str:
    """How many of the defences had each finding."""
    counts = Counter(row.finding for row in rows)
    parts = [f"{counts[finding]} {verb}" for finding, verb in FARED.items() if counts[finding]]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"Of the defences tried, {listed}." if parts else ""


def groups(rows: Sequence[Row], heads: int | None) -> dict[str, list[str]]:
    """Each way in which the defences fared, and the settings that fared so."""
    passed = sorted((x for x in rows if x.outcome == "recovered"), key=lambda x: x.harshness)
    harshest = {x.setting if x.kind in ("combined", "dtype") else x.kind: x for x in passed}
    shown = [x for x in rows if x not in passed or x in harshest.values()]
    found: dict[str, list[str]] = {}
    for row in sorted(shown, key=lambda x: (x.finding != "leaks", x.outcome != "recovered")):
        found.setdefault(_heading(row, heads), []).append(_mention(row, heads))
    return found


def on_block(rows: Sequence[Row]) -> list[str]:
    """What leaks from a block, and whether a limit on its inputs is a defence."""
    limits = sorted((x for x in rows if x.kind == "max_norm"), key=lambda x: x.harshness)
    leaked = [x.value for x in limits if x.finding == "leaks"]
    held = [x.value for x in limits if x.finding == "stopped"]
    lines = ["What leaks from the block is its attention, and not its feed-forward network."]
    if leaked:
        lines.append(f"A limit of {leaked[-1]:g} on the norm of raw inputs is no defence.")
    if held:
        lines.append(
            "A limit on raw inputs is a defence against our method for blocks, which needs huge "
            f"tokens. A limit of {held[0]:g} on their norm stopped it. The limit must act before "
            "the block's own norm and residual connection."
        )
    if not (leaked or held):
        lines.append("This audit does not show whether a limit on raw inputs is a defence.")
    return lines


def untried(rows: Sequence[Row]) -> str:
    kinds = {row.kind for row in rows}
    missing = [name for kind, name in UNTRIED.items() if kind not in kinds]
    always = "attacks through text or token ids alone, or through the model's other layers"
    return f"Not tried: {'; '.join([*missing, 'settings other than those listed', always])}."


def _heading(row: Row, heads: int | None) -> str:
    if row.finding == "leaks":
        if row.outcome == "recovered":
            return "The harshest settings that did not stop recovery"
        return "Also leaks, since heads were given away though no model passed the check"
    if row.reason == UNCONFIRMED:
        return f"May leak, since {row.reason}"
    if row.outcome == "not attempted":
        return f"Not shown to be a defence, since {row.reason}"
    if row.finding == "no conclusion":
        if heads:
            return "Not shown to be a defence, since a harsher setting leaked"
        why = "a model with no heads fits" if row.outcome == "recovered" else row.reason
        return f"{why.capitalize()}, which shows little, as no head was confirmed with no defence"
    if row.reason == BUDGET:
        return "Too few queries for our methods, though perhaps not for others"
    return "These stopped every method"


def _mention(row: Row, heads: int | None) -> str:
    notes = []
    if row.heads and (row.outcome != "recovered" or row.heads != heads):
        notes.append(f"{row.heads} of {heads} heads found" if heads else counted(row.heads, "head"))
    if row.heads:
        notes.append(f"in {row.queries:,} queries")
    elif row.output_change:
        notes.append(f"changes outputs by {percent(row.output_change)}")
    return f"{row.phrase} ({', '.join(notes)})" if notes else row.phrase
