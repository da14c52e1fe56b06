"""`headwise compare`."""

from dataclasses import asdict
from typing import Annotated

import numpy as np
from typer import Argument, Option

from headwise.adapters.weights import read_weights
from headwise.arguments import tolerance
from headwise.cli.output import AsJson, Report, reporting
from headwise.cli.targets import kind_of
from headwise.models import comparison
from headwise.models.attention import unwrap, wrap
from headwise.models.files import Stored, read
from headwise.models.transformer import Model, from_stored

EXACT = 1e-9  # the tolerance between models that carry no uncertainty, as in `equivalent`
PROMISE = 10  # a recovery is right to this many times its uncertainty


def compare(
    a: Annotated[str, Argument(help="A saved model, or a Hugging Face name or folder.")],
    b: Annotated[str, Argument(help="The reference: the same kinds.")],
    layer: Annotated[
        int | None, Option(help="The pretrained model's layer; if unset, the recovered one.")
    ] = None,
    tol: Annotated[
        float | None, Option(help="Relative tolerance; if unset, ten times the saved uncertainty.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Match the heads of two models. The exit status is 1 if they differ."""
    with reporting(as_json) as report:
        tol = None if tol is None else tolerance(tol)
        first, second = _open_both(a, b, layer)
        models = _through_readout(first, second), _through_readout(second, first)
        heads_a, error_a = _uncertainty(first)
        heads_b, error_b = _uncertainty(second)

        def limit(uncertainty: float) -> float:
            return (PROMISE * uncertainty or EXACT) if tol is None else tol

        # The skip is what the values leave unexplained, so it is as uncertain as they are.
        widest = limit(max([error_a + error_b, *heads_a, *heads_b]))
        found = comparison.compare(*models)
        if found.unmatched:  # a recovery may merge heads that it cannot tell apart
            found = comparison.compare(*models, widest)
        limits = [limit(heads_a[match.a] + heads_b[match.b]) for match in found.matched]
        units = first.w is None or comparison.equivalent(*models, limit(error_a + error_b))
        report_comparison(report, found, limits, limit(error_a + error_b), widest, units)


def report_comparison(
    report: Report,
    found: comparison.Comparison,
    heads: list[float],
    effect: float,
    linear: float,
    units: bool = True,
) -> None:
    """Add a comparison to the report, judged by limits for each match, lone head and the rest.

    `units` is whether two Transformers' networks agree.
    """
    pairs = list(zip(found.matched, heads, strict=True))
    same = bool(
        all(match.error <= limit for match, limit in pairs)
        and all(head.effect <= effect for head in found.unmatched)
        and units
        and max(found.skip, found.offset) <= linear
    )
    report.table(
        ["head", "matches", "W error", "bias error", "v error", "joint error", "tolerance"],
        [[m.a, m.b, m.W, m.query_bias, m.v, m.error, limit] for m, limit in pairs],
    )
    report.lines += [
        f"Head {head.head} of {head.model.upper()} "
        + ("has no match" if head.merged_with is None else f"is merged with {head.merged_with}")
        + f"; the effect is {head.effect:.1e}."
        for head in found.unmatched
    ]
    report.lines.append(f"Skip error {found.skip:.1e}; offset error {found.offset:.1e}.")
    report.lines.append("The models agree." if same else "The models differ.")
    report.data |= asdict(found) | {"tolerances": heads, "equivalent": same}
    report.status = 0 if same else 1


def _open_both(a: str, b: str, layer: int | None) -> tuple[Stored, Stored]:
    saved = {name: read(name) for name in (a, b) if kind_of(name) != "pretrained"}
    if layer is None:
        layer = next((stored.notes.get("layer") for stored in saved.values()), None)
    elif a in saved and b in saved:
        raise ValueError("--layer goes with a pretrained model, and both of these are saved ones")
    first, second = (
        saved.get(name) or Stored(unwrap(read_weights(name, layer or 0)), scalar=False)
        for name in (a, b)
    )
    return first, second


def _through_readout(stored: Stored, other: Stored) -> Model:
    """The model, projected as the other one was if it was recovered with --scalar."""
    own, readout = stored.notes.get("readout"), other.notes.get("readout")
    if readout is not None and own is not None and own != readout:
        raise ValueError("the two models were recovered through different read-outs (see --seed)")
    if readout is not None and own is None and len(readout) == stored.layer.outputs:
        return wrap(stored.layer.rounded.projected(np.array(readout)[:, None]))
    return wrap(stored.layer) if stored.w is None else from_stored(stored)


def _uncertainty(stored: Stored) -> tuple[list[float], float]:
    recovery = stored.notes.get("recovery")
    if recovery is None:
        return [0.0] * len(stored.layer.heads), 0.0
    return recovery["uncertainty"], recovery["error"]
