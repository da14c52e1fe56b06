"""`headwise recover`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headwise import recovery
from headwise.cli.output import AsJson, Seed, reporting, require_writable
from headwise.cli.targets import Projection, file_of, is_pretrained, open_target
from headwise.models.attention import unwrap
from headwise.models.files import Stored, write


def recover(
    target: Annotated[
        str, Argument(help="A Hugging Face name or folder, a saved model, or file.py:name.")
    ],
    output: Annotated[Path | None, Option("--output", "-o", help="Save the model here.")] = None,
    layer: Annotated[int | None, Option(help="The pretrained model's layer; 0 if unset.")] = None,
    dim: Annotated[int | None, Option(help="The tokens' dimension, for file.py:name.")] = None,
    scalar: Annotated[
        bool, Option("--scalar", help="Read a seeded random projection of the output.")
    ] = False,
    dtype: Annotated[str | None, Option(help="The type the layer computes in.")] = None,
    heads: Annotated[int | None, Option(help="The number of heads, if known.")] = None,
    max_heads: Annotated[int | None, Option(help="A bound on the number of heads.")] = None,
    rank: Annotated[int | None, Option(help="A bound on each head's rank.")] = None,
    max_length: Annotated[int | None, Option(help="The longest sequence to send.")] = None,
    tol: Annotated[float | None, Option(help="The largest output error to accept.")] = None,
    max_queries: Annotated[int | None, Option(help="A limit on the queries.")] = None,
    batch_size: Annotated[int | None, Option(help="The most sequences in one call.")] = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Recover a layer from its outputs alone, and check it on fresh queries."""
    with reporting(as_json) as report:
        if output is not None:
            require_writable(output)
            if output.resolve() == file_of(target):
                raise ValueError(f"{output} is the target itself; save the result elsewhere")
        oracle = open_target(target, layer, dtype)
        projection = Projection(oracle, seed or 0)
        result = recovery.recover(
            projection if scalar else oracle,
            dim,
            heads=heads,
            max_heads=max_heads,
            rank=rank,
            max_length=max_length,
            tol=tol,
            max_queries=max_queries,
            batch_size=batch_size,
            rng=seed,
        )
        report.recovery(result)
        if output is not None:
            notes = {
                "recovery": dict(report.data),
                "layer": (layer or 0) if is_pretrained(target) else None,
                "readout": None if projection.readout is None else projection.readout.tolist(),
            }
            found = unwrap(result.model)
            write(output, Stored(found, found.outputs == 1, notes))
            report.data["output"] = str(output)
            report.lines.append(f"Saved to {output}")
