"""Methods side by side on the same seeded layers."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import closing
from dataclasses import replace
from itertools import product
from numbers import Integral
from pathlib import Path

from headwise.arguments import Seed, largest_norm, run_seed, tolerance, whole
from headwise.models.writing import try_writing
from headwise.oracle.workers import as_executor
from headwise.progress import counter
from headwise.sweeping.choices import counts_of, listed, methods_of, own_layers, populations_of
from headwise.sweeping.layers import FORMS
from headwise.sweeping.precisions import precision_of
from headwise.sweeping.result import Sweep
from headwise.sweeping.runs import Run, as_cell, read_runs
from headwise.sweeping.spreading import finished
from headwise.sweeping.trials import Rules, Trial

SIZES, TRIALS, MAX_ERROR = "3x2,8x4", 5, 1e-2
MAX_RUNS = 10**6  # every row is kept in memory
LONGEST = 10**6  # seconds that a timer can wait on any system
PAUSE = 20  # times what a save took: so a killed sweep keeps its rows, and saving costs little


def sweep(
    methods: Iterable[object] | Mapping[str, object] | object = "auto",
    *,
    sizes: str | Iterable[str | Sequence[int]] = SIZES,
    precisions: str | Iterable[object] = "float64",
    kinds: str | Iterable[str] = "random",
    ranks: int | str | Iterable[int | None] | None = None,
    forms: str | Iterable[str] = "bare",
    outputs: int | None = None,
    layers: Iterable[object] | Mapping[str, object] | object = None,
    trials: int = TRIALS,
    max_queries: int | str | Iterable[int | None] | None = None,
    max_seconds: float | None = None,
    max_error: float = MAX_ERROR,
    tell_heads: bool = True,
    tol: float | None = None,
    max_norm: float | None = None,
    rng: Seed = 0,
    path: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool | Callable[[Run], object] | None = None,
    executor: Executor | None = None,
) -> Sweep:
    """Run every method on the same seeded layers, and judge each result by the true weights.

    The arguments from `methods` to `forms`, and `max_queries`, are axes: each takes one item, a
    list, or text with commas. A method that fails or raises gives a row like any other. If the
    sweep itself is stopped, as by Ctrl-C, the exception's `partial` holds the finished rows.

    Args:
        methods: "auto", which is `recover`'s own choice, "isolation", "separation",
            "interpolation", "fit" or "imitation"; learners, their classes, or functions of the
            problem; or a dict from names to any of these.
        sizes: pairs (dim, heads), or text such as "3x2,8x4".
        precisions: float types, or text such as "180 digits", "6 decimals" or "noise 1e-4".
        kinds: "random", the names of hard kinds of layer, or "all".
        ranks: of each head's scores and values. None is d, or d/H for "rotary" and "block".
        forms: what surrounds the heads: "bare", "norm", "rotary" or "block".
        outputs: the width of a layer's answer. None is 1, or d for "rotary" and "block".
        layers: your own, in place of `sizes`, `kinds`, `ranks`, `forms` and `outputs`: models,
            saved files, functions from a NumPy generator to a model, or a dict from names to these.
        trials: how many runs each method makes at each point of the axes.
        max_queries: each run's budget, which covers the probe and the check too.
        max_seconds: a run that takes longer is stopped, and gives a failed row.
        max_error: a run succeeds if it passes the check with a true error no larger than this.
        tell_heads: whether the methods are told the head count, and any rank from `ranks`.
        tol: the largest output error that the check accepts. None is `max_error`, or `recover`'s
            default if that is larger.
        max_norm: as in `recover`.
        rng: a seed, a NumPy generator, or None for new layers each time.
        path: a CSV file, which is kept up to date as runs finish.
        resume: keep the rows that are already in `path`, and make the rest. A file with a row that
            these arguments would not make is refused, and left as it is.
        progress: None for a bar on a terminal only, False, True, or a callback for each new row.
        executor: a `concurrent.futures.Executor` or a Dask client, to spread the runs over.

    >>> [row.success for row in sweep("isolation", sizes=[(3, 2)], trials=2).rows]
    [True, True]
    """
    learners, budgets = methods_of(methods), counts_of("max_queries", max_queries, 0)
    levels = dict.fromkeys(map(precision_of, listed("precisions", precisions)))
    rules = Rules(
        whole("rng", rng, 0, math.inf) if isinstance(rng, Integral) else run_seed(rng),
        tolerance(max_error, "max_error"),
        bool(tell_heads),
        None if tol is None else tolerance(tol),
        largest_norm(max_norm),
        None if max_seconds is None else tolerance(max_seconds, "max_seconds"),
    )
    if rules.max_seconds is not None and not 0 < rules.max_seconds <= LONGEST:
        raise ValueError(f"max_seconds must be above 0 and at most {LONGEST:,}, not {max_seconds}")
    trials, shapes = whole("trials", trials, 1, MAX_RUNS), (kinds, sizes, outputs, ranks, forms)
    if layers is None:
        met = [[population] * trials for population in populations_of(*shapes)]
    elif repr(shapes) == repr(("random", SIZES, None, None, "bare")):
        met = own_layers(layers, rules.seed, trials)
    else:
        raise ValueError("`layers` takes the place of sizes, kinds, ranks, forms and outputs")
    if (runs := len(met) * len(levels) * len(budgets) * trials * len(learners)) > MAX_RUNS:
        raise ValueError(f"a sweep takes at most {MAX_RUNS:,} runs, not {runs:,}; lower `trials`")
    plan = [
        Trial(each[number], level, budget, number, name, learners[name], rules)
        for each, level, budget, number, name in product(
            met, levels, budgets, range(trials), learners
        )
    ]
    for trial in plan:
        if trial.precision.digits and (form := trial.population.form) in FORMS[1:]:
            raise ValueError(f"the form {form!r} answers in floats, not in {trial.precision.name}")
    if path is not None:
        try_writing(Path(path))
    elif resume:
        raise ValueError("`resume` needs the `path` of the rows so far")
    keyed = {trial.labels["key"]: trial for trial in plan}
    rows = dict.fromkeys(keyed) | (_resumed(Path(path), keyed) if path and resume else {})
    rest = [trial for key, trial in keyed.items() if not rows[key]]
    pool = None if executor is None else as_executor(executor)
    done = finished(rest, pool, rules.max_seconds)
    with counter(progress, len(rest)) as report, closing(done):
        return _collected(rows, done, path, report)


def _resumed(path: Path, plan: dict[str, Trial]) -> dict[str, Run]:
    rows = read_runs(path) if path.exists() else []
    if other := next((row for row in rows if row.key not in plan), None):
        labels = [trial.labels for trial in plan.values()]
        absent = (
            f"{name}={getattr(other, name)!r}"
            for name in labels[0]
            if name != "key" and all(as_cell(x[name]) != getattr(other, name) for x in labels)
        )
        rest = (
            "another max_error, tell_heads, tol, max_norm, max_seconds, layer or learner's setting"
        )
        raise ValueError(
            f"{path} holds runs from other arguments: one has {next(absent, rest)}. "
            "Repeat those arguments, or name another file."
        )
    return {row.key: replace(row, **plan[row.key].labels) for row in rows}


def _collected(
    rows: dict[str, Run | None],
    done: Iterable[Run],
    path: str | os.PathLike[str] | None,
    report: Callable[[Run], object],
) -> Sweep:
    """`rows` has a place for each run, in the order of the plan."""

    def so_far() -> Sweep:
        return Sweep(tuple(filter(None, rows.values())))

    def save() -> float:
        """It gives the time at which the next is due."""
        began = time.monotonic()
        if path is not None and any(rows.values()):
            so_far().save(path)
        return began + PAUSE * (time.monotonic() - began)

    try:
        try:
            due = time.monotonic()
            for row in done:
                rows[row.key] = row
                report(row)
                due = save() if time.monotonic() >= due else due
        finally:
            save()
    except BaseException as error:
        vars(error)["partial"] = so_far()
        if count := len(so_far().rows):
            error.add_note(f"This exception's `partial` holds the {count} finished rows.")
        raise
    return so_far()
