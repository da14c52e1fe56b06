"""Progress reports, and the bars that show them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import rich.progress


@dataclass(frozen=True)
class Progress:
    """What a `progress` callback gets after each batch."""

    stage: str  # "probe", "learn", "check", a Transformer's "units", or an audit's "imitate"
    queries: int  # asked so far
    expected: int | None  # an estimate of the total, once there is one
    trained: float | None = None  # while a copy is in training, the share of its steps so far


Reporter = Callable[[Progress], object]
Callback = Callable[[Any], object]


@contextmanager
def reporter(progress: bool | Reporter | None) -> Iterator[Reporter]:
    """The callback that a `progress` argument stands for."""
    yield from _callback(progress, _query_bar())


@contextmanager
def counter(progress: bool | Callback | None, runs: int) -> Iterator[Callback]:
    """Like `reporter`, for a callback that is called once after each of so many runs."""
    yield from _callback(progress, _run_bar(runs))


def _callback(progress: bool | Callback | None, bar: Iterator[Callback]) -> Iterator[Callback]:
    if callable(progress):
        yield progress
    elif progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be None, True, False or a callable, not {progress!r}")
    elif progress or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        yield from bar
    else:
        yield lambda _: None


def _bar(count: str) -> "rich.progress.Progress":
    from rich import console, progress  # slow to import, and most programs show no bar

    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        count,
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True),
        redirect_stdout=False,
    )


def _run_bar(runs: int) -> Iterator[Callback]:
    with _bar("{task.completed:,.0f} of {task.total:,.0f} runs,") as bar:
        task = bar.add_task("sweep", total=runs)
        yield lambda _: bar.advance(task)


def _query_bar() -> Iterator[Reporter]:
    with _bar("{task.fields[queries]:,} queries,") as bar:
        task = bar.add_task("probe", total=None, queries=0)

        def show(now: Progress) -> None:
            # A bar that reaches its total stops its clock for good, and the total is a guess.
            total = now.expected and max(now.expected, now.queries + 1)
            done, total = (now.queries, total) if now.trained is None else (now.trained, 1)
            bar.update(
                task, description=now.stage, completed=done, total=total, queries=now.queries
            )

        yield show
        bar.update(task, total=bar.tasks[0].completed)
