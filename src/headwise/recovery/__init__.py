"""The entry points."""

from typing import Unpack, cast

from headwise.models.attention import Attention, unwrap
from headwise.models.block import Block
from headwise.oracle.calls import Oracle
from headwise.recovery.call import started
from headwise.recovery.options import CheckOptions, Options, WholeBlockOptions, spelt_out
from headwise.recovery.result import Recovery
from headwise.recovery.tasks import TASKS, verify_model, whole_block_task


@spelt_out
def recover(oracle: Oracle, dim: int | None = None, **options: Unpack[Options]) -> Recovery:
    """Recover an attention layer from its answers, and check the result on fresh queries.

    Args:
        oracle: maps a float64 array (batch, n, dim) to the last token's output, (batch,) or
            (batch, k). It must accept tokens of any size, up to `max_norm`, and a sequence's answer
            must not depend on the others. It may return an array, a tensor or a list, of floats or
            of `mpmath.mpf`, `gmpy2.mpfr`, `flint.arb`, `Decimal` or `Fraction`.
        dim: the tokens' dimension, unless the oracle has a `dim` attribute.
        heads, max_heads, rank: the head count, a bound on it, and a bound on each W's rank.
            None is needed. A layer that contradicts one is refused.
        max_norm: a limit on each token's norm.
        max_length: the longest sequence to send, at least 3. Learning sends up to 33 tokens, or
            2H + 2 in Interpolation, or `check_length` for rotary positions.
        check_length: the longest sequence that the check tries, within `max_length`, from 3 to
            131,072. An oracle that raises on long sequences lowers the result's `checked_length`.
        tol: the largest `.error` to accept. None: the cube root of the noise, at most 0.1.
        method: a built-in method, or any object whose `learn(problem)` takes a `Problem` and
            returns an `Attention`. None tries the built-in ones that suit the oracle, in turn.
        max_queries: a limit on the sequences asked, the probe's and the check's included.
        batch_size: the most sequences in one call. None: about 2 MB of them.
        rng: a seed or a NumPy generator.
        progress: None for a bar on a terminal only, False, True, or a callback for a `Progress`.
        observer: called with copies of (stage, X, answers) for every batch that is counted, in
            your own thread and in order. A batch on which the oracle raised has NaN for answers.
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
    return _run("attention", oracle, dim, options)


@spelt_out
def recover_from_block(
    oracle: Oracle, dim: int | None = None, **options: Unpack[Options]
) -> Recovery:
    """Recover the attention half, x + attention(norm(x)), of one whole pre-norm block.

    The feed-forward network and the constant offset are not recovered, and the model's `caveats`
    say so. The oracle must give its whole output, and take very large tokens. The keywords are
    `recover`'s. docs/guarantees.md has the conditions.
    """
    return _run("block", oracle, dim, options)


@spelt_out
def recover_whole_block(
    oracle: Oracle, dim: int | None = None, **options: Unpack[WholeBlockOptions]
) -> Recovery:
    """Recover one whole pre-norm block, with its feed-forward network, as a `Block`.

    The oracle is as for `recover_from_block`, and docs/whole-block.md has the conditions. This
    needs torch. The keywords are `recover`'s, except that there is no choice of `method`, and:

    Args:
        max_units: a bound on the network's units, which also bounds the search for them.
        activation: "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu". None finds it. Quick GELU
            is SiLU with other weights, so it comes back as "silu" unless it is named.
        device: the torch device for the learner's own arithmetic, which must have float64. None is
            the CPU. The oracle stays where it is, and the check runs on the CPU.
    """
    task = whole_block_task(options)
    with started("whole", oracle, dim, options) as call:
        return task(call)


@spelt_out
def recover_transformer(
    oracle: Oracle, dim: int | None = None, **options: Unpack[Options]
) -> Recovery:
    """Recover attention followed by a bias-free ReLU network, as a `Transformer`.

    The keywords are `recover`'s, and `method` learns the heads, from T(X) − T(−X). The hidden
    units are then found in a stage of their own, "units". docs/guarantees.md has the conditions.
    """
    return _run("transformer", oracle, dim, options)


@spelt_out
def recover_from_labels(
    oracle: Oracle, dim: int | None = None, **options: Unpack[Options]
) -> Recovery:
    """Recover a small scalar layer from an oracle that says only whether `output > 0`.

    Labels hide the values' scale, so the model has `|Σv| = 1`. The keywords are `recover`'s, and
    `method` can only be `Fit()`. docs/guarantees.md has the conditions.
    """
    return _run("labels", oracle, dim, options)


@spelt_out
def verify(model: Attention | Block, oracle: Oracle, **options: Unpack[CheckOptions]) -> Recovery:
    """Run `recover`'s probe and check on a model from anywhere. `recover` explains the keywords.

    Returns a `Recovery` with the same promises. A model that fails raises `RecoveryError`,
    whose `.partial` holds the measured error.
    """
    dim = (model if isinstance(model, Block) else unwrap(model)).dim
    with started("verify", oracle, dim, cast(Options, options)) as call:
        return verify_model(call, model)


def _run(task: str, oracle: Oracle, dim: int | None, options: Options) -> Recovery:
    with started(task, oracle, dim, options) as call:
        return TASKS[task](call)
