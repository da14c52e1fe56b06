"""`headwise compare`."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
from typer import Argument, Option

from headwise.arguments import tolerance
from headwise.cli.output import AsJson, Report, Seed, reporting
from headwise.cli.targets import (
    BatchSize,
    Choice,
    Dim,
    Dtype,
    MaxLength,
    MaxNorm,
    Part,
    Positions,
    Tower,
    open_pair,
)
from headwise.errors import RecoveryError
from headwise.models.agreement import Agreement, agreement, output_tolerance
from headwise.models.attention import Attention
from headwise.models.block import Block
from headwise.models.files import Stored
from headwise.models.kinds import restored
from headwise.models.layer import AT_POSITION_ZERO
from headwise.oracle.calls import Oracle, read_along
from headwise.recovery import verify
from headwise.recovery.result import recovery_fields


def compare(
    a: Annotated[str, Argument(help="Any target that `headwise recover` takes.")],
    b: Annotated[str, Argument(help="The reference: the same kinds.")],
    layer: Annotated[
        int | None, Option(help="The pretrained model's layer; if unset, the recovered one.")
    ] = None,
    part: Part = None,
    tol: Annotated[
        float | None, Option(help="Relative tolerance; if unset, ten times the saved uncertainty.")
    ] = None,
    dim: Dim = None,
    dtype: Dtype = None,
    positions: Positions = None,
    tower: Tower = None,
    max_norm: MaxNorm = None,
    max_length: MaxLength = None,
    batch_size: BatchSize = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Match two models' heads, or check one against an oracle. The status is 1 if they differ."""
    with reporting(as_json) as report:
        tol = None if tol is None else tolerance(tol)
        first, second = open_pair(a, b, dim, Choice(layer, part, dtype, positions, tower))
        options = {"max_norm": max_norm, "max_length": max_length, "batch_size": batch_size}
        if isinstance(first, Stored) and isinstance(second, Stored):
            report_agreement(report, agreement(first, second, tol))
        elif isinstance(first, Stored) and callable(second):
            _report_answers(report, first, second, tol, rng=seed, **options)
        elif callable(first) and isinstance(second, Stored):
            _report_answers(report, second, first, tol, rng=seed, **options)
        else:
            raise ValueError(
                f"The weights of neither {a} nor {b} can be read. Run `headwise recover` on one, "
                "and compare the saved model with the other."
            )


def report_agreement(report: Report, agreed: Agreement) -> None:
    found = agreed.comparison
    pairs = zip(found.matched, agreed.tolerances, strict=True)
    report.table(
        ["head", "matches", "W error", "bias error", "v error", "joint error", "tolerance"],
        [[m.a, m.b, m.W, m.query_bias, m.v, m.error, limit] for m, limit in pairs],
    )
    report.lines += [
        f"Head {head.head} of {head.model.upper()} "
        + ("has no match" if head.merged_with is None else f"is merged with {head.merged_with}")
        + f"; the effect is {head.effect:.1e}, or {head.share:.1e} of what the heads make."
        for head in found.unmatched
    ]
    norm = f"; norm error {found.norm:.1e}" * (found.norm > 0)
    report.lines.append(f"Skip error {found.skip:.1e}; offset error {found.offset:.1e}{norm}.")
    if farthest := max(found.distances):
        report.lines.append(f"Each head's errors are its worst at distances up to {farthest:,}.")
    if errors := [match.error for match in found.units]:
        report.lines.append(
            f"{len(errors):,} units match, with a median error of {np.median(errors):.1e} and a "
            f"worst of {max(errors):.1e}."
        )
    if any(found.spare_units):
        report.lines.append(
            "Without a match are {:,} units of A and {:,} of B.".format(*found.spare_units)
        )
    report.lines += found.differences
    report.data |= asdict(found) | {"tolerances": agreed.tolerances, "by": "weights"}
    _conclude(report, agreed.same, found.caveats)


def _report_answers(
    report: Report, stored: Stored, oracle: Oracle, tol: float | None, **options: Any
) -> None:
    model = restored(stored)
    if not isinstance(model, Attention | Block):
        raise ValueError(
            "A Transformer cannot be checked against an oracle. Run `headwise recover "
            "--transformer` on the oracle, and compare the two saved models."
        )
    if isinstance(own := getattr(oracle, "dim", None), int) and own != model.dim:
        raise ValueError(f"the model's dimension is {model.dim}, and the oracle's is {own}")
    at_zero = [AT_POSITION_ZERO] if getattr(oracle, "at_position_zero", False) else []
    if (readout := stored.notes.get("readout")) is not None:
        oracle = read_along(oracle, np.array(readout))
    try:
        result = verify(model, oracle, tol=output_tolerance(stored, tol), **options)
    except RecoveryError as error:
        if error.partial is None:  # the probe refused the oracle, so nothing was measured
            report.data["equivalent"] = False
            raise
        result = error.partial
        report.lines.append(str(error))
    limit = output_tolerance(stored, tol, result.noise)
    report.lines.append(
        f"Only one side's weights can be read, so {result.queries:,} answers were compared.\n"
        f"Output error {result.error:.1e}; tolerance {limit:.1e}; "
        f"oracle's noise {result.noise:.1e}."
    )
    same = result.verified and result.error <= limit
    report.data |= recovery_fields(result) | {"verified": same, "tolerance": limit, "by": "answers"}
    _conclude(report, same, [*dict.fromkeys([*model.caveats, *at_zero, *result._limits()])])


def _conclude(report: Report, same: bool, caveats: Sequence[str]) -> None:
    agree = "The models agree, within these limits:" if caveats else "The models agree."
    report.lines += [agree if same else "The models differ.", *caveats]
    report.data |= {"equivalent": same, "caveats": list(caveats)}
    report.status = 0 if same else 1
