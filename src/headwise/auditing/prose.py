"""The sentences of an audit's verdict."""

from collections import Counter
from collections.abc import Sequence

from headwise.auditing.rows import WORKING, Conclusion, Finding, Row, figure

ACCESS = (
    "The auditor sent real-valued tokens of its own choice straight to the layer, which this "
    "report also calls the oracle, and read {}. The tokens were of any size unless a setting "
    "limits it. The methods were told the dimension and the setting's limits, and saw no weights. "
    "A service that takes only text or token ids gives less access than this."
)
SEEN = {"all": "every position's output", "last": "the last token's output"}
CAVEAT = (
    "A failed attack is not proof of safety. It says that these methods failed once, within this "
    "budget. A better method may succeed."
)
HEADLINES: dict[Conclusion, str] = {
    "leaks": "This layer leaks its weights.",
    "not recovered": "Our methods did not copy this layer, which does not make it safe.",
    "no conclusion": "No conclusion: this audit says nothing about whether the layer leaks.",
}
UNSTOPPED = (
    "This layer leaks its weights, and no defence that we tried was shown to stop that while "
    "leaving its outputs usable."
)
MAY_LEAK = "This layer may well leak: we came near to a copy of it, but could not confirm one."
FARED: dict[Finding, str] = {
    "leaks": "still leaked",
    "stopped": "stopped our methods",
    "no conclusion": "gave no conclusion",
}
UNTRIED = {
    "decimals": "rounding the outputs",
    "noise": "adding noise",
    "max_norm": "a limit on token norms",
    "max_queries": "a budget of queries",
    "max_tokens": "a budget of tokens",
    "dtype": "computing in a narrower type",
    "combined": "defences together",
}
ON_NORM = "The layer's own {} is no defence: the heads were read through it."
ON_ROTARY = "Rotary positions are no defence: they were recovered with the heads."
ON_TYPES = (
    "This layer is a function that the audit cannot convert to another type, so only its inputs "
    "and outputs were rounded to that type. Really computing in it is noisier, so it may leak less "
    "and would change normal outputs more."
)
ON_STEPS = "With fewer than {:,} training steps, as here, no setting can count as stopped."
ON_ARCHITECTURE = {
    "known": "Imitation trained the layer's own architecture, with every weight drawn afresh.",
    "guessed": (
        "The architecture was guessed: imitation trained one general block, with spare heads and "
        "units. An attacker who knows the real one may do better."
    ),
    None: (
        "Imitation did not run, so no setting can count as stopped. It needs steps above 0, and "
        'torch, which comes with the audit extra: pip install ".[audit]".'
    ),
}


def headline(verdict: Conclusion, rows: Sequence[Row]) -> str:
    if verdict != "leaks":
        return MAY_LEAK if any(row.may_leak for row in rows) else HEADLINES[verdict]
    defended = any(row.finding == "stopped" and row.usable for row in rows)
    return HEADLINES[verdict] if defended or not rows[1:] else UNSTOPPED


def opening(rows: Sequence[Row]) -> str:
    """What happened with no defence."""
    plain = rows[0]
    leak = next((row for row in rows if row.finding == "leaks"), None)
    if leak:
        copied = (error := leak.copy_error) is not None and error <= WORKING
        size = f" Its copy error was {figure(error or 0)}." * copied
        too = " So the layer leaks with no defence too." * (leak is not plain)
        return f"With {leak.phrase}, {leak.reason}.{size}{too}"
    return (
        f"Even with no defence, no working copy was made and no head was exposed; {plain.reason}. "
        f"{plain.detail} This does not show that the layer is safe, or that a defence helps."
    )


def tally(rows: Sequence[Row]) -> str:
    """How many of the defences had each finding."""
    counts = Counter(row.finding for row in rows)
    parts = [f"{counts[finding]} {verb}" for finding, verb in FARED.items() if counts[finding]]
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"Of the defences tried, {listed}." if parts else ""


def untried(rows: Sequence[Row]) -> str:
    kinds = {row.kind for row in rows}
    missing = [name for kind, name in UNTRIED.items() if kind not in kinds]
    always = "attacks through text or token ids alone, or through the model's other layers"
    return f"Not tried: {'; '.join([*missing, 'settings other than those listed', always])}."
