"""Progress reports, and the bar that shows them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True)
class Progress:
    """What a `progress` callback gets after each batch."""

    stage: str  # "probe", "learn" or "check"
    queries: int  # asked so far
    expected: int | None  # an estimate of the total, once there is one


Reporter = Callable[[Progress], object]


@contextmanager
def reporter(progress: bool | Reporter | None) -> Iterator[Reporter]:
    """The callback that a `progress` argument stands for."""
    if callable(progress):
        yield progress
    elif progress is not None and not isinstance(progress, bool):
        raise TypeError(f"progress must be None, True, False or a callable, not {progress!r}")
    elif progress or (progress is None and sys.stderr is not None and sys.stderr.isatty()):
        yield from _bar()
    else:
        yield lambda _: None


def _bar() -> Iterator[Reporter]:
    from rich import console, progress  # slow to import, and most programs show no bar

    with progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        "{task.completed:,.0f} queries,",
        progress.TimeRemainingColumn(),
        "left",
        console=console.Console(stderr=True),
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("probe", total=None)

        def show(now: Progress) -> None:
            # A bar that reaches its total stops its clock for good, and the total is a guess.
            total = now.expected and max(now.expected, now.queries + 1)
            bar.update(task, description=now.stage, completed=now.queries, total=total)

        yield show
        bar.update(task, total=bar.tasks[0].completed)
