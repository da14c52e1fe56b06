"""The keywords that the entry points share."""

import os
from concurrent.futures import Executor
from typing import TypedDict

from headwise.arguments import Seed
from headwise.learners.protocol import Learner
from headwise.oracle.ledger import Observer
from headwise.progress import Reporter


class CheckOptions(TypedDict, total=False):
    max_norm: float | None
    max_length: int | None
    check_length: int
    tol: float | None
    max_queries: int | None
    batch_size: int | None
    rng: Seed
    progress: bool | Reporter | None
    observer: Observer | None


class Options(CheckOptions, total=False):
    """`recover` says what each means."""

    heads: int | None
    max_heads: int | None
    rank: int | None
    method: Learner | None
    checkpoint: str | os.PathLike[str] | None
    executor: Executor | None
