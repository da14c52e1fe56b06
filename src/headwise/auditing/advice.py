"""Which of the settings that were tried to recommend."""

from collections.abc import Sequence

from headwise.auditing.rows import ROUGH, Row, percent
from headwise.auditing.settings import includes

NO_PROOF = "This is no proof of safety: our methods failed once, and a better one may succeed."
KEEP_OUT = "Keep untrusted callers from sending vectors of their own to this layer."
MAY_LEAK = "Treat this layer as one that leaks, since an attacker with more time would do better."
UNKNOWN = (
    "Nothing was shown to leak, so this audit cannot show that any defence helps. More training "
    "steps may settle it, and so may an audit of one block at a time."
)
ON_BUDGET = (
    "A budget limits honest users just as much. It holds only if it covers all of an attacker's "
    "accounts, for as long as the weights are in use."
)
ON_LIMIT = (
    "A limit on token norms means refusing, or scaling down, any longer input vector before it "
    "reaches the layer."
)
RANDOM_INPUTS = (
    "These figures were measured on random inputs, and real activations can differ greatly. Audit "
    "again with your own inputs before you choose a setting."
)


def recommended(rows: Sequence[Row]) -> list[Row]:
    """The mildest settings that stopped every method, with the least change in outputs first."""
    held = [x for x in rows if x.finding == "stopped" and x.output_change is not None]
    mild = [x for x in held if not any(y != x and includes(x.defences, y.defences) for y in held)]
    return sorted(mild, key=lambda row: row.output_change or 0)


def advice(rows: Sequence[Row], random_inputs: bool) -> list[str]:
    if not any(row.finding == "leaks" for row in rows):
        return [MAY_LEAK, KEEP_OUT] if any(row.may_leak for row in rows) else [UNKNOWN]
    if not (best := recommended(rows)):
        return [f"No setting was shown to stop every method, so none is recommended. {KEEP_OUT}"]
    lines = [f"These stopped every method: {'; or '.join(map(_with_cost, best))}."]
    if not any(row.usable for row in best):
        lines.append(f"So large a change may ruin the model. {KEEP_OUT}")
    kinds = {kind for row in best for kind in row.defences}
    lines += [ON_BUDGET] * bool(kinds & {"max_queries", "max_tokens"})
    lines += [ON_LIMIT] * ("max_norm" in kinds) + [RANDOM_INPUTS] * random_inputs
    lines += [
        f"The margin is thin: under {row.phrase}, one head was only {percent(error)} off."
        for row in best
        if (error := row.closest_error) is not None and error < ROUGH
    ]
    return [*lines, NO_PROOF]


def _with_cost(row: Row) -> str:
    if row.output_change:
        return f"{row.phrase}, which changes outputs by {percent(row.output_change)}"
    return f"{row.phrase}, which leaves normal outputs unchanged"
