"""Which of the settings that were tried to recommend."""

from collections.abc import Sequence

from headwise.auditing.rows import Row, about, percent, unconfirmed
from headwise.auditing.settings import includes

SLACK = 1.5  # changes in the outputs within this factor of the least cost about the same
ROUGH = 0.5  # a head this close is a rough copy, which more effort would improve
COSTLY = 0.1  # a change in the outputs that few models would bear
NO_PROOF = (
    "This is no proof of safety: our methods failed once, and a better method or more queries may "
    "succeed."
)
KEEP_OUT = "Keep untrusted callers from sending vectors of their own to this layer."
MAY_LEAK = (
    "Treat this layer as one that leaks. Heads that attend almost evenly, as untrained ones do, "
    "are hard to confirm, so audit trained weights, or the same layer in float64."
)
ON_LIMIT = (
    "A limit on token norms means refusing, or scaling down, any longer input vector before it "
    "reaches the layer."
)
RANDOM_INPUTS = (
    "These costs were measured on random inputs, and real activations can be far larger. Audit "
    "again with your own inputs before you choose a setting."
)


def cheapest(rows: Sequence[Row]) -> list[Row]:
    """The settings without a budget that stopped every method, and change normal outputs least."""
    held = [x for x in _effective(rows) if "max_queries" not in x.defences]
    least = min((x.output_change or 0 for x in held), default=0)
    return _mildest([x for x in held if (x.output_change or 0) <= SLACK * least])


def budgets(rows: Sequence[Row]) -> list[Row]:
    """The same for settings with a budget, whose cost is not in the outputs."""
    held = _mildest(_effective(rows))
    return [x for x in held if "max_queries" in x.defences]


def advice(rows: Sequence[Row], random_inputs: bool = False) -> list[str]:
    if not any(row.finding == "leaks" for row in rows):
        unknown = "No head was shown to leak, so this audit cannot show that any defence helps."
        return [MAY_LEAK, KEEP_OUT] if unconfirmed(rows) else [unknown]
    best, budgeted = cheapest(rows), budgets(rows)
    if not (best or budgeted):
        return [
            "None of the settings tried was shown to stop every method, so none is recommended. "
            + KEEP_OUT
        ]
    lines = [_proposal(best) if best else "No setting without a query budget stopped every method."]
    if best and all((row.output_change or 0) > COSTLY for row in best):
        lines.append(f"So large a change may ruin the model. {KEEP_OUT}")
    lines += [ON_LIMIT] * any("max_norm" in row.defences for row in best)
    lines += [RANDOM_INPUTS] * bool(best and random_inputs)
    lines += [
        f"The margin is thin: under {row.phrase}, one head was only {percent(error)} off."
        for row in best
        if (error := row.closest_error) is not None and error < ROUGH
    ]
    lines += filter(None, (_averaging(row, rows) for row in best))
    if budgeted:
        lines.append(
            f"A query budget stopped every method: {'; or '.join(map(_with_cost, budgeted))}. It "
            "limits honest users just as much, and holds only if it covers all of an attacker's "
            "accounts, for as long as the weights are in use."
        )
    return [*lines, NO_PROOF]


def _effective(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.finding == "stopped" and row.output_change is not None]


def _mildest(rows: list[Row]) -> list[Row]:
    return [x for x in rows if not any(y != x and includes(x.defences, y.defences) for y in rows)]


def _proposal(rows: list[Row]) -> str:
    return (
        "Of the settings that stopped every method, the cheapest in normal use is "
        f"{'; or '.join(map(_with_cost, sorted(rows, key=lambda x: x.output_change or 0)))}."
    )


def _averaging(noisy: Row, rows: Sequence[Row]) -> str | None:
    """What it costs to repeat queries until the noise is as low as in a row that leaked."""
    others = dict(noisy.defences)
    if not (noise := others.pop("noise", None)):
        return None
    costs = [
        row.queries * (noise / row.defences["noise"]) ** 2
        for row in rows
        if row.finding == "leaks" and "noise" in row.defences and includes(row.defences, others)
    ]
    warning = "Noise can be averaged away by repeating each query, so add a query budget."
    if not costs:
        return warning
    return f"{warning} About {about(min(costs))} queries would bring it to a level that leaked."


def _with_cost(row: Row) -> str:
    if row.output_change:
        return f"{row.phrase}, which changes outputs by {percent(row.output_change)}"
    return f"{row.phrase}, which left normal outputs unchanged"
