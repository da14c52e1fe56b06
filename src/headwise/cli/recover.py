"""`headwise recover`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from headwise.checking.verdict import CHECK_LENGTH
from headwise.cli.executors import Scheduler, Workers, executor_for
from headwise.cli.output import AsJson, Output, Seed, reporting, require_writable
from headwise.cli.targets import (
    BatchSize,
    Choice,
    Dim,
    Dtype,
    LayerNumber,
    MaxLength,
    MaxNorm,
    Part,
    Positions,
    Scalar,
    Target,
    Tower,
    file_of,
    kind_of,
    open_target,
)
from headwise.models.transformer import Transformer
from headwise.recovery.call import started
from headwise.recovery.options import Options, WholeBlockOptions
from headwise.recovery.tasks import TASKS, whole_block_task


def recover(
    target: Target,
    output: Output = None,
    layer: LayerNumber = None,
    part: Part = None,
    dim: Dim = None,
    scalar: Scalar = False,
    dtype: Dtype = None,
    positions: Positions = None,
    tower: Tower = None,
    heads: Annotated[int | None, Option(help="The number of heads, if known.")] = None,
    max_heads: Annotated[int | None, Option(help="A bound on the number of heads.")] = None,
    rank: Annotated[int | None, Option(help="A bound on each head's rank.")] = None,
    max_norm: MaxNorm = None,
    max_length: MaxLength = None,
    check_length: Annotated[int, Option(help="The longest sequence to check.")] = CHECK_LENGTH,
    tol: Annotated[float | None, Option(help="The largest output error to accept.")] = None,
    max_queries: Annotated[int | None, Option(help="A limit on the queries.")] = None,
    batch_size: BatchSize = None,
    block: Annotated[
        bool, Option("--block", help="The target is one pre-norm block; find its attention half.")
    ] = False,
    whole_block: Annotated[
        bool, Option("--whole-block", help="The target is one pre-norm block; find all of it.")
    ] = False,
    max_units: Annotated[int | None, Option(help="A bound on a whole block's units.")] = None,
    activation: Annotated[str | None, Option(help="A whole block's activation, if known.")] = None,
    device: Annotated[
        str | None, Option(help="The torch device that learns a whole block.")
    ] = None,
    transformer: Annotated[
        bool, Option("--transformer", help="The target is attention and then a ReLU network.")
    ] = False,
    labels: Annotated[bool, Option("--labels", help="The target gives only `output > 0`.")] = False,
    checkpoint: Annotated[
        Path | None, Option(help="Keep every answer here, and carry on from it.")
    ] = None,
    workers: Workers = None,
    scheduler: Scheduler = None,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Recover a layer from its outputs alone, and check it on fresh queries."""
    with reporting(as_json) as report:
        report.on_interrupt = (
            f"Run the same command again to resume from the answers in {checkpoint}."
            if checkpoint
            else "No answers were kept. Add --checkpoint FILE to make a run that can be resumed."
        )
        if labels and (transformer or scalar):
            raise ValueError("--labels goes with neither --transformer nor --scalar")
        whole_block |= part == "whole"
        block |= part == "block" or whole_block
        if block and (transformer or labels):
            raise ValueError(
                "--block and --part block go with neither --transformer nor --labels, and nor does "
                "--whole-block"
            )
        own = WholeBlockOptions(max_units=max_units, activation=activation, device=device)
        if not whole_block and any(x is not None for x in own.values()):
            raise ValueError("--max-units, --activation and --device go with --whole-block")
        if block and part in (None, "block") and (part or kind_of(target) == "pretrained"):
            part = "whole" if whole_block else "block"
        if output is not None:
            require_writable(output, file_of(target), *filter(None, [checkpoint]))
        oracle = open_target(target, dim, choice := Choice(layer, part, dtype, positions, tower))
        network = transformer or isinstance(oracle, Transformer)
        chosen = {"whole": whole_block, "block": block, "labels": labels, "transformer": network}
        task = next((name for name, asked in chosen.items() if asked), "attention")
        run = whole_block_task(own) if whole_block else TASKS[task]
        options = Options(heads=heads, max_heads=max_heads, rank=rank, tol=tol, rng=seed)
        options |= Options(max_norm=max_norm, max_length=max_length, check_length=check_length)
        options |= Options(max_queries=max_queries, batch_size=batch_size, checkpoint=checkpoint)
        with executor_for(workers, scheduler) as executor:
            options["executor"], readout_seed = executor, (seed or 0) if scalar else None
            with started(task, oracle, dim, options, readout_seed=readout_seed) as call:
                result = run(call)
        report.recovery(result)
        if output is not None:
            readout = None if call.gateway.readout is None else call.gateway.readout.tolist()
            report.save(result, output, readout=readout, **choice.notes(target))
