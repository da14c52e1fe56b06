"""`headwise compare`."""

from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from headwise.adapters.weights import read_weights
from headwise.arguments import tolerance
from headwise.cli.output import AsJson, Report, reporting
from headwise.cli.targets import kind_of
from headwise.models.agreement import Agreement, agreement
from headwise.models.files import Stored
from headwise.models.kinds import read_stored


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
        report_agreement(report, agreement(*_open_both(a, b, layer), tol))


def report_agreement(report: Report, agreed: Agreement) -> None:
    found, same = agreed.comparison, agreed.same
    pairs = zip(found.matched, agreed.tolerances, strict=True)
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
    report.data |= asdict(found) | {"tolerances": agreed.tolerances, "equivalent": same}
    report.status = 0 if same else 1


def _open_both(a: str, b: str, layer: int | None) -> tuple[Stored, Stored]:
    saved = {name: read_stored(name) for name in (a, b) if kind_of(name) != "pretrained"}
    if layer is None:
        layer = next((stored.notes.get("layer") for stored in saved.values()), None)
    elif a in saved and b in saved:
        raise ValueError("--layer goes with a pretrained model, and both of these are saved ones")
    first, second = (saved.get(name) or read_weights(name, layer or 0)._stored() for name in (a, b))
    return first, second
