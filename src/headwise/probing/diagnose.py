"""What to tell the user when the probe's measurements rule out attention."""

import numpy as np

from headwise.arrays import Array, relative, rms
from headwise.errors import OracleError, RecoveryError
from headwise.oracle.access import Access
from headwise.probing.findings import LARGE
from headwise.probing.measure import nonlinearity

GROSS = 0.03  # of what varies in the outputs: above bfloat16's rounding, below dropout's effect
RANGE = 1e100  # for the outputs' size and its inverse, since their squares must fit in a float


def require_range(answers: Array) -> None:
    if (size := rms(answers)) and not 1 / RANGE <= size <= RANGE:
        raise OracleError(
            f"The oracle's answers to ordinary tokens are of size {size:.0e}, and must be from "
            f"{1 / RANGE:.0e} to {RANGE:.0e}. Multiply them by a constant, which leaves W as it is."
        )


def require_repeatable(
    access: Access, X: Array, answers: Array, jitter: float, variation: float
) -> None:
    """`jitter` is how far the answers to X moved when it was asked again."""
    if GROSS * variation >= jitter > 1e-5 * variation:
        # A large skip may hide it, so look at what the other tokens add, if they add anything.
        context = rms(answers - access.ask(X[:, -1:]))
        variation = context if context > 2 * jitter else variation
    if jitter > GROSS * variation:
        raise OracleError(
            "The oracle's answers to the same batch differ by "
            f"{relative(jitter, variation):.0%}. "
            "Dropout is probably on: call `.eval()` on the module, or use headwise.from_torch. "
            f"Noise is taken only up to {GROSS:.0%} of what varies in the answers."
        )


def rows_mix(mixing: float, variation: float) -> OracleError:
    return OracleError(
        f"Rows of a batch affect each other: an answer moved by {relative(mixing, variation):.1e} "
        "of its size when other rows changed. The input is (batch, n, dim), so "
        "nn.MultiheadAttention needs `batch_first=True`, unless it goes to from_torch alone."
    )


def not_linear(
    access: Access, scale: float, bend: float, size: float, rng: np.random.Generator
) -> RecoveryError:
    # A normalisation's output is bounded, so its bend does not grow with the tokens.
    near, far = (
        nonlinearity(access, r * max(scale, 1), rng, may_overflow=True)[0] for r in (32, LARGE)
    )
    cause = (
        "A LayerNorm before or after it, or a cap on its outputs, is the likely cause"
        if far < 6 * near
        else "A feed-forward block or an activation is the likely cause"
    )
    return RecoveryError(
        "This is not an attention layer alone: its answer to one token is not linear in that "
        f"token (off by {relative(bend, size):.1e}, far above its noise). {cause}. "
        "Query the attention alone."
    )


def minds_order(access: Access, X: Array, moved: float, size: float, limit: float) -> RecoveryError:
    # Among copies of one token, no change to the weights matters if they still sum to one.
    copies = rms(access.ask(X[:, [2, 2, 2]]) - access.ask(X[:, 2:]))
    cause = (
        "Additive position encodings, or weights that do not sum to one, are the likely cause"
        if copies > limit
        else "Rotary or relative positions, or a mask, are the likely cause (from_pretrained takes "
        'positions="zero"); or it returns another position\'s output than the last'
    )
    return RecoveryError(
        "This is not softmax attention without positions: reordering and repeating the tokens "
        f"changes its answer (by {relative(moved, size):.1e}, far above its noise). {cause}."
    )


def too_coarse(size: float) -> RecoveryError:
    return RecoveryError(
        f"The answers are all the same on ordinary tokens, but vary on those of {size:.0e}. "
        "Rounding far coarser than the outputs is the likely cause: keep more decimals."
    )
