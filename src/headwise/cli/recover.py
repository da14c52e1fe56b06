"""`headwise recover`."""

from typing import Annotated

from typer import Argument, Option

from headwise import recovery
from headwise.cli.output import AsJson, Output, Seed, reporting, require_writable
from headwise.cli.targets import Projection, file_of, kind_of, open_target


def recover(
    target: Annotated[
        str,
        Argument(
            help="A Hugging Face name or folder, an .onnx file, a saved model, or file.py:name."
        ),
    ],
    output: Output = None,
    layer: Annotated[int | None, Option(help="The pretrained model's layer; 0 if unset.")] = None,
    dim: Annotated[int | None, Option(help="The tokens' dimension, for file.py:name.")] = None,
    scalar: Annotated[
        bool, Option("--scalar", help="Read a seeded random projection of the output.")
    ] = False,
    dtype: Annotated[str | None, Option(help="The type the layer computes in.")] = None,
    positions: Annotated[
        str | None, Option(help="'zero' puts every token of a rotary layer at position 0.")
    ] = None,
    heads: Annotated[int | None, Option(help="The number of heads, if known.")] = None,
    max_heads: Annotated[int | None, Option(help="A bound on the number of heads.")] = None,
    rank: Annotated[int | None, Option(help="A bound on each head's rank.")] = None,
    max_norm: Annotated[float | None, Option(help="A limit on each token's norm.")] = None,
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
            require_writable(output, file_of(target))
        oracle = open_target(target, dim, layer, dtype, positions)
        projection = Projection(oracle, seed or 0)
        result = recovery.recover(
            projection if scalar else oracle,
            dim,
            heads=heads,
            max_heads=max_heads,
            rank=rank,
            max_norm=max_norm,
            max_length=max_length,
            tol=tol,
            max_queries=max_queries,
            batch_size=batch_size,
            rng=seed,
        )
        report.recovery(result)
        if output is not None:
            readout = None if projection.readout is None else projection.readout.tolist()
            number = (layer or 0) if kind_of(target) == "pretrained" else None
            report.save(result, output, layer=number, readout=readout)
