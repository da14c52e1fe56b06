"""`headwise plan` and `headwise solve`."""

from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument, Option

from headwise.arguments import step_size, tolerance, whole_digits
from headwise.cli.output import AsJson, Output, Seed, reporting, require_writable
from headwise.learners.interpolation.schedule import draw_schedule
from headwise.paper.answers import read_answer_file
from headwise.paper.plan import read_plan, write_plan
from headwise.paper.solve import solve_plan


def plan(
    output: Annotated[Path, Option("--output", "-o", help="The CSV file to write.")],
    dim: Annotated[int, Option(min=1, help="The tokens' dimension.")],
    heads: Annotated[int | None, Option(min=0, help="The number of heads.")] = None,
    max_heads: Annotated[int | None, Option(min=0, help="Or a bound on it.")] = None,
    rank: Annotated[int | None, Option(min=0, help="A bound on each head's rank.")] = None,
    direct: Annotated[bool, Option("--direct", help="Ask every one-token value.")] = False,
    affine: Annotated[
        bool, Option("--affine", help="Allow a query bias, a skip and an offset.")
    ] = False,
    t: Annotated[float, Option(help="The step: about 1 over the size of W's entries.")] = 1.0,
    digits: Annotated[int, Option(help="The most digits of an answer to use.")] = 300,
    seed: Seed = None,
    as_json: AsJson = False,
) -> None:
    """Write all of Algorithm 1's queries to a file, for an oracle in any language."""
    with reporting(as_json) as report:
        bound = max_heads if heads is None else heads
        if bound is None or None not in (heads, max_heads):
            raise ValueError("give one of --heads and --max-heads")
        if output.exists():  # answers to it may have cost hours, and are no use without it
            raise FileExistsError(f"{output} exists; remove it, or name another file")
        require_writable(output)
        rng, t, digits = np.random.default_rng(seed), step_size(t), whole_digits(digits)
        schedule = draw_schedule(dim, bound, t, rng, direct=direct, affine=affine, rank=rank)
        count = write_plan(output, schedule, heads is None, digits, t, rng)
        report.data = {"output": str(output), "queries": count, "learn": len(schedule)}
        report.lines += [
            f"Wrote {count:,} queries to {output}, {len(schedule):,} of them for learning.",
            "After two header lines, each row is an id, a length n, and n tokens end to end.",
            "Write the answers one number a line, or as `id,answer`, then run `headwise solve`.",
        ]


def solve(
    plan: Annotated[Path, Argument(help="A file from `headwise plan`.")],
    answers: Annotated[Path, Argument(help="One number a line, or CSV rows of `id,answer`.")],
    output: Output = None,
    tol: Annotated[float | None, Option(help="The largest output error to accept.")] = None,
    as_json: AsJson = False,
) -> None:
    """Recover a layer from the answers to a plan, and check it."""
    with reporting(as_json) as report:
        tol = None if tol is None else tolerance(tol)
        if output is not None:
            require_writable(output, plan, answers)
        queries = read_plan(plan)
        result = solve_plan(queries, read_answer_file(answers, queries.name, queries.count), tol)
        report.recovery(result)
        if output is not None:
            report.save(result, output)
