"""The entry points."""

import os
from concurrent.futures import Executor

from headwise.arguments import Seed
from headwise.checking.verdict import CHECK_LENGTH
from headwise.learners.protocol import Learner
from headwise.models.attention import Attention, unwrap
from headwise.oracle.calls import Oracle
from headwise.oracle.ledger import Observer
from headwise.progress import Reporter
from headwise.recovery import tasks
from headwise.recovery.result import Recovery
from headwise.recovery.run import started


def recover(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int | None = None,
    max_heads: int | None = None,
    rank: int | None = None,
    max_norm: float | None = None,
    max_length: int | None = None,
    check_length: int = CHECK_LENGTH,
    tol: float | None = None,
    method: Learner | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> Recovery:
    """Recover an attention layer from its answers, and check the result on fresh queries.

    Args:
        oracle: maps a float64 array (batch, n, dim) to the last token's output, (batch,) or
            (batch, k). It must accept tokens of any size, up to `max_norm`.
        dim: the tokens' dimension, unless the oracle has a `dim` attribute.
        heads, max_heads, rank: the head count, a bound on it, and a bound on each W's rank.
            None is needed. A layer that contradicts one is refused.
        max_norm: a limit on each token's norm.
        max_length: the longest sequence to send, at least 3.
        check_length: the longest sequence that the check tries, within `max_length`. An oracle
            that raises on long sequences lowers the result's `checked_length`.
        tol: the largest `.error` to accept. None: the cube root of the noise, at most 0.1.
        method: a built-in method, or any object whose `learn(problem)` takes a `Problem` and
            returns an `Attention`. None tries the built-in ones that suit the oracle, in turn.
        max_queries: a limit on the sequences asked, which is never passed.
        batch_size: the most sequences in one call. None: about 2 MB of them.
        rng: a seed or a NumPy generator.
        progress: None for a bar on a terminal only, False, True, or a callback.
        observer: called with copies of (stage, X, answers) for every batch that is counted.
        checkpoint: a file that keeps every answer, so that the same call carries on after a stop.
        executor: a `concurrent.futures.Executor` or a Dask client, to spread the work over.
            Threads share one oracle, and so do the threads of one Dask worker.

    Raises:
        OracleError: the oracle breaks the convention.
        RecoveryError: no model passed the check; `BudgetExceeded` if `max_queries` ran out.

    >>> hidden = Attention.random(dim=4, heads=3, rng=0)
    >>> recover(lambda X: hidden(X), dim=4, rng=1).model
    Attention(dim=4, heads=3)
    """
    with started("attention", **locals()) as run:
        return tasks.find_attention(run)


def recover_from_block(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int | None = None,
    max_heads: int | None = None,
    rank: int | None = None,
    max_norm: float | None = None,
    max_length: int | None = None,
    check_length: int = CHECK_LENGTH,
    tol: float | None = None,
    method: Learner | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> Recovery:
    """Recover the attention half, x + attention(norm(x)), of one whole pre-norm block.

    The feed-forward network and the constant offset are not recovered, and the model's `caveats`
    say so. The oracle must give its whole output, and take very large tokens. The keywords are
    `recover`'s. docs/deployed.md has the conditions.
    """
    with started("block", **locals()) as run:
        return tasks.find_block(run)


def recover_transformer(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int | None = None,
    max_heads: int | None = None,
    rank: int | None = None,
    max_norm: float | None = None,
    max_length: int | None = None,
    check_length: int = CHECK_LENGTH,
    tol: float | None = None,
    method: Learner | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> Recovery:
    """Recover attention followed by a bias-free ReLU network, as a `Transformer`.

    The keywords are `recover`'s, and `method` learns the heads, from T(X) − T(−X). The hidden
    units are then found in a stage of their own, "units". docs/transformer.md has the conditions.
    """
    with started("transformer", **locals()) as run:
        return tasks.find_transformer(run)


def recover_from_labels(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int | None = None,
    max_heads: int | None = None,
    rank: int | None = None,
    max_norm: float | None = None,
    max_length: int | None = None,
    check_length: int = CHECK_LENGTH,
    tol: float | None = None,
    method: Learner | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    executor: Executor | None = None,
) -> Recovery:
    """Recover a small scalar layer from an oracle that says only whether `output > 0`.

    Labels hide the values' scale, so the model has |Σv| = 1. The keywords are `recover`'s, and
    `method` can only be `Fit()`. docs/labels.md has the conditions.
    """
    with started("labels", **locals()) as run:
        return tasks.find_from_labels(run)


def verify(
    model: Attention,
    oracle: Oracle,
    *,
    max_norm: float | None = None,
    max_length: int | None = None,
    check_length: int = CHECK_LENGTH,
    tol: float | None = None,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
) -> Recovery:
    """Run `recover`'s probe and check on a model from anywhere. The keywords are `recover`'s.

    Returns a `Recovery` with the same promises. A model that fails raises `RecoveryError`,
    whose `.partial` holds the measured error.
    """
    options = dict(locals())
    dim = unwrap(options.pop("model")).dim
    with started("verify", dim=dim, **options) as run:
        return tasks.verify_attention(run, model)
