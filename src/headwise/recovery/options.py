"""The keywords that the entry points share."""

import os
from collections.abc import Callable
from concurrent.futures import Executor
from inspect import Parameter, signature
from typing import Any, TypedDict, TypeVar, get_args

from headwise.arguments import Seed
from headwise.checking.verdict import CHECK_LENGTH
from headwise.learners.protocol import Learner
from headwise.oracle.ledger import Observer
from headwise.progress import Reporter

Entry = TypeVar("Entry", bound=Callable[..., Any])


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


class WholeBlockOptions(Options, total=False):
    max_units: int | None
    activation: str | None
    device: object


def spelt_out(entry: Entry) -> Entry:
    """Show each keyword of `**options` in the signature, for `help` and for notebooks."""
    *named, options = (whole := signature(entry)).parameters.values()
    for name, kind in get_args(options.annotation)[0].__annotations__.items():
        default = CHECK_LENGTH if name == "check_length" else None
        named.append(Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind))
    vars(entry)["__signature__"] = whole.replace(parameters=named)
    return entry
