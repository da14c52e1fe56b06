"""Methods side by side on the same seeded layers."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from itertools import product
from numbers import Integral
from pathlib import Path

from headwise.arguments import (
    MAX_DIM,
    Seed,
    largest_norm,
    optional_whole,
    run_seed,
    tolerance,
    whole,
)
from headwise.models.writing import try_writing
from headwise.oracle.workers import as_executor
from headwise.progress import counter
from headwise.recovery.options import Options
from headwise.sweeping.choices import listed, methods_of, populations_of
from headwise.sweeping.precisions import precision_of
from headwise.sweeping.result import Sweep
from headwise.sweeping.spreading import finished
from headwise.sweeping.trials import Run, Trial

SIZES, TRIALS, MAX_ERROR = "3x2,8x4", 5, 1e-2
MAX_RUNS = 10**6  # every row is kept in memory
SAVE_EVERY = 10  # seconds, so that even a killed sweep leaves most of its rows


def sweep(
    methods: Iterable[object] | Mapping[str, object] | object = "auto",
    *,
    sizes: str | Iterable[str | Sequence[int]] = SIZES,
    precisions: str | Iterable[object] = "float64",
    kinds: str | Iterable[str] = "random",
    trials: int = TRIALS,
    outputs: int = 1,
    max_error: float = MAX_ERROR,
    tell_heads: bool = True,
    tol: float | None = None,
    max_norm: float | None = None,
    max_queries: int | None = None,
    rng: Seed = 0,
    path: str | os.PathLike[str] | None = None,
    progress: bool | Callable[[Run], object] | None = None,
    executor: Executor | None = None,
) -> Sweep:
    """Run every method on the same seeded layers, and judge each result by the true weights.

    A method that fails or raises gives a row like any other. If the sweep itself is stopped, as by
    Ctrl-C, the exception's `partial` is a sweep of the finished rows. See docs/sweep.md.

    Args:
        methods: built-in methods' names and your own learners, or a dict from names to them.
            "auto" is `recover`'s own choice.
        sizes: pairs (dim, heads), or text such as "3x2,8x4".
        precisions: float types, or text such as "180 digits", "6 decimals" or "noise 1e-4".
        kinds: "random", the names of hard kinds of layer, or "all".
        trials: how many layers of each kind and size.
        outputs: the width of a layer's answer.
        max_error: a run succeeds if it passes the check with a true error no larger than this.
        tell_heads: whether the methods are told the head count.
        tol, max_norm, max_queries: `recover`'s keywords, for each run.
        rng: a seed or a NumPy generator.
        path: a CSV file, which is kept up to date as runs finish.
        progress: None for a bar on a terminal only, False, True, or a callback for each row.
        executor: a `concurrent.futures.Executor` or a Dask client, to spread the runs over.

    >>> [row.success for row in sweep("isolation", sizes=[(3, 2)], trials=2).rows]
    [True, True]
    """
    learners, populations = (
        methods_of(methods),
        populations_of(kinds, sizes, whole("outputs", outputs, 1, MAX_DIM)),
    )
    levels = dict.fromkeys(map(precision_of, listed("precisions", precisions)))
    seed = whole("rng", rng, 0, math.inf) if isinstance(rng, Integral) else run_seed(rng)
    max_error, numbers = tolerance(max_error, "max_error"), range(whole("trials", trials, 1))
    if (runs := len(populations) * len(levels) * len(numbers) * len(learners)) > MAX_RUNS:
        raise ValueError(f"a sweep takes at most {MAX_RUNS:,} runs, not {runs:,}; lower `trials`")
    options: Options = {
        "tol": None if tol is None else tolerance(tol),
        "max_norm": largest_norm(max_norm),
        "max_queries": optional_whole("max_queries", max_queries, 0),
    }
    if path is not None:
        try_writing(Path(path))
    plan = [
        Trial(name, learners[name], population, level, seed, number, max_error, tell_heads, options)
        for population, level, number, name in product(populations, levels, numbers, learners)
    ]
    pool = None if executor is None else as_executor(executor)
    with counter(progress, len(plan)) as report:
        return _collected(finished(plan, pool), path, report)


def _collected(
    done: Iterable[tuple[int, Run]],
    path: str | os.PathLike[str] | None,
    report: Callable[[Run], object],
) -> Sweep:
    rows: dict[int, Run] = {}

    def so_far() -> Sweep:
        return Sweep(tuple(rows[place] for place in sorted(rows)))

    def save() -> float:
        if path is not None and rows:
            so_far().save(path)
        return time.monotonic()

    try:
        try:
            saved = time.monotonic()
            for place, row in done:
                rows[place] = row
                report(row)
                saved = save() if time.monotonic() > saved + SAVE_EVERY else saved
        finally:
            save()
    except BaseException as error:
        vars(error)["partial"] = so_far()
        if rows:
            error.add_note(f"This exception's `partial` holds the {len(rows)} finished rows.")
        raise
    return so_far()
