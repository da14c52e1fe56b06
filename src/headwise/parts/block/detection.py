"""Whether an oracle is one pre-norm block, and what kind of norm it has."""

import numpy as np

from headwise.arrays import EPSILON, Array, lengths, norm, rms
from headwise.errors import OracleError, RecoveryError
from headwise.models.norms import Kind, Norm
from headwise.oracle.access import Access
from headwise.parts.block.spikes import spike_signs, spiked
from headwise.parts.norm_after.detection import find_norm_after
from headwise.probing import measure
from headwise.probing.subject import APART
from headwise.reasons import Cause, Reason

SPIKES = 2.0**50, 2.0**30, 2.0**14  # float32 holds the first one's square, and float16 the last
SIZES = 4.0 ** np.arange(-17, 13)  # of entries, from below the root of any eps in use
ROWS = 5
TURN = 0.02  # an angle over which even a sharp head is nearly linear
SAME = 0.1  # answers that differ by less than this share are the same, even in bfloat16
FADING = 8  # in a step of `SIZES`, eps fades 16-fold, and an earlier block's output only 4-fold


def find_spike(access: Access, rng: np.random.Generator) -> float:
    """The size of a spike that passes through the oracle. It raises if there is none."""
    d = access.dim
    X = access.domain.sample(ROWS, 2, 1, rng)
    if (outputs := access.ask(X).shape[1]) != d or d < 4:
        raise RecoveryError(
            "A block must give its whole output, as wide as its tokens and at least 4 wide. This "
            f"oracle has dim={d} and outputs={outputs}."
        )
    signs, reason, unbounded = spike_signs(X[:, -1]), "Its answers to them overflow.", 0
    for size in SPIKES:
        X[:, -1] = size * signs
        if not access.domain.contains(X):
            reason = f"Here max_norm={access.domain.norm:g}."
            continue
        try:
            answers = access.ask_unchecked(X)
        except OracleError as error:
            reason = f"This one raises {error.__cause__!r} on them."
            continue
        if not np.isfinite(answers).all():
            continue
        if norm(answers * np.abs(signs) - X[:, -1]) < SAME / 4 * norm(X[:, -1]):
            if _sees_huge_context(access, X):
                return size
        else:
            reason = "This one's answers level off before that, or it has no residual connection."
            unbounded += norm(answers) > SAME * norm(X[:, -1])
    if unbounded > 1:
        raise _no_block(
            "its answer to a large last token is not that token, so it has no plain residual "
            "connection. `recover` needs none"
        )
    if find_norm_after(access, rng):
        raise RecoveryError(
            "The oracle is attention with a norm after its residual, and no block. Use `recover`."
        )
    raise RecoveryError(Cause.NO_SPIKE(seen=reason))


def _sees_huge_context(access: Access, X: Array) -> bool:
    """Whether a huge earlier token has an effect. It has none if the norm's squares overflow."""
    view = spiked(access, np.abs(X[:, -1]).max())
    huge = np.stack([np.roll(X[:, -1], 1, axis=1), X[:, -1]], axis=1)
    forth, back = (view.ask_unchecked(huge * [[sign], [1]]) for sign in (1, -1))
    return bool(X.max() <= SPIKES[-1] or (np.isfinite(forth).all() and (forth != back).any()))


def find_block_norm(access: Access, size: float, rng: np.random.Generator) -> Norm:
    """The block's norm, from how the effect of one token levels off as that token grows."""
    view, d = spiked(access, size), access.dim
    X, sizes = rng.standard_normal((ROWS, 2, d)), SIZES[size / 8 > SIZES]
    X[:, 1] = spike_signs(X[0, 1])

    def answers(first: Array) -> Array:
        return view.ask(np.stack([first, X[:, 1]], axis=1))

    *rising, top = (answers(factor * X[:, 0]) for factor in sizes)
    gaps = np.array([rms(x - top) for x in rising])
    drift = rms(answers(0.7 * sizes[-1] * X[:, 0]) - top)
    rounding = max(measure.noise(view, sizes[-1] / 2 * X, rng), EPSILON * rms(top))
    # Without a norm, a token's values may show only once it is about as large as the spike.
    spikes = spike_signs(X[::-1, :1])
    large, huge = (view.ask(np.hstack([x * X[:, :1], spikes])) for x in (sizes[-1], size / 16))
    if max(drift, rms(huge - large)) > SAME * gaps[0] + 3 * rounding:
        if rms(top) < np.sqrt(size):
            raise RecoveryError(Cause.NORMED_OUTPUT_ALONE())
        raise _no_block(
            "the effect of a token keeps growing with its size, so no norm comes before the "
            "attention"
        )
    if not gaps[0]:
        raise RecoveryError("The tokens before the last have no effect on the block's output.")
    # Halfway up, a token is normalised to half its final length, and its square is a third of eps.
    halfway = np.interp(-0.5, -np.minimum.accumulate(gaps) / gaps[0], np.log(sizes[:-1]))
    # Clipping and tanh also level off, but then follow a token's direction only in jumps.
    turn = TURN * rng.standard_normal((ROWS, d))

    def slopes(first: Array, centre: Array) -> Array:
        """Each row's move, less its bend. It is negative across a jump, and zero between jumps."""
        forth, back = (answers(sizes[-1] * (first + x)) - centre for x in (turn, -turn))
        return np.asarray(lengths(forth - back) - 2 * lengths(forth + back))

    moves, least = slopes(X[:, 0], top), SAME * TURN * gaps[0] - 4 * rounding
    # A sharp head may ignore all these tokens, but then it attends to their negatives.
    flat = moves.max() < least and slopes(-X[:, 0], answers(-sizes[-1] * X[:, 0])).max() < least
    # Jumps can pass for rounding, but true rounding shows on small tokens too.
    small = X * [[np.exp(halfway) / 4], [1]]
    jagged = rounding > SAME / 4 * gaps[0] and rounding > APART * measure.noise(view, small, rng)
    if flat or jagged or np.median(moves) <= -4 * rounding:
        raise _no_block(
            "the effect of a token levels off as it grows, but then no longer follows its "
            "direction smoothly, as it does under a norm"
        )
    if _is_stack(gaps / gaps[0], sizes, max(rounding, drift) / gaps[0], np.exp(halfway)):
        raise RecoveryError(_stack_or_positions(access, rng))
    shifted = rms(answers(sizes[-1] * (X[:, 0] + 1)) - top)
    kind: Kind = "layer" if shifted < SAME * gaps[0] + 3 * rounding else "rms"
    return Norm.plain(kind, "before", 3 * np.exp(2 * halfway), d)


def _is_stack(gaps: Array, sizes: Array, noise: float, halfway: float) -> bool:
    """`gaps` are how far a token's effect is from its limit at each size, relative to the first."""
    tail = np.flatnonzero((gaps < 1.5 * SAME) & (gaps > 10 * noise))
    if len(tail) < 2:  # but even coarse answers show whether ordinary tokens are at the limit
        return bool(gaps[np.searchsorted(sizes, 1)] > max(5 * noise, SAME / 5))
    if gaps[tail[-2]] >= FADING * gaps[tail[-1]]:
        return False
    if gaps[tail[-1]] * sizes[tail[-1]] > min(10 * halfway, SAME / 10):
        return True
    raise RecoveryError(
        "The block's norm levels off more slowly than a LayerNorm or an RMSNorm. An eps that is "
        "added outside the root is the likely cause."
    )


def _stack_or_positions(access: Access, rng: np.random.Generator) -> Reason:
    """A stack answers copies of a token as it does that token, unless positions are added."""
    X = access.domain.sample(ROWS, 1, 1, rng)
    alone = access.ask(X)
    moved = rms(access.ask(X.repeat(3, axis=1)) - alone) / rms(alone)
    return Cause.POSITION_TABLE(share=moved) if moved > SAME / 3 else Cause.STACK()


def _no_block(seen: str) -> RecoveryError:
    return RecoveryError(Cause.NO_BLOCK(seen=seen))
