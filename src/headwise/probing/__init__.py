"""The first queries: is the oracle well behaved, could it be attention, and how precise is it?"""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arrays import EPSILON, Array, norm, relative, rms
from headwise.errors import OracleError, RecoveryError
from headwise.oracle.gateway import Gateway
from headwise.precision import FLOAT_DIGITS, MAX_DIGITS
from headwise.probing.clipping import clipping_limit
from headwise.probing.digits import digit_queries, right_digits

SAMPLES = 12
GROSS = 0.03  # of the outputs' spread: above bfloat16's rounding, below the effect of dropout
BEYOND_NOISE = 100  # noise seen at a few points can be well below its typical size
RUNGS = 4.0 ** np.arange(-5, 6)  # token sizes that suit weights from 1e-6 to 1e6
LARGE = 1024  # tokens this many times larger leave absolute noise behind
LEAP = 1e9  # the most that tokens grow at once, in search of answers that vary
LOUDEST = 1e18  # squares of larger tokens would overflow in float32
RANGE = 1e100  # for the outputs' size and its inverse, since their squares must fit in a float
SINGLE = 2.0**-23  # float32's rounding
DWARFED = 100  # a spread of fewer rounding steps than this says nothing about the oracle


@dataclass(frozen=True)
class Findings:
    scale: float  # entries of this size give scores of order one
    noise: float  # relative to the outputs at that scale
    precision: float  # the part of the noise that grows with the tokens, as a fraction
    floor: float  # the part that need not shrink with them, in the output's units
    offset: Array  # the answer to one zero token
    digits: int  # that are right in each answer
    large_scale: float  # entries of this size leave the floor and the offset behind

    def limited_to(self, digits: int) -> "Findings":
        """The findings for a reader that keeps only so many digits."""
        if digits >= self.digits:
            return self
        return replace(self, noise=max(self.noise, noise_at(digits)), digits=digits)

    def expected(self, gain: Array) -> Array:
        """The noise in answers that have the given rounding gain. It is never zero."""
        floor = self.floor or self.precision * norm(self.offset) or 1e-150
        return np.asarray(np.hypot(self.precision * gain, floor))


def probe(gateway: Gateway, rng: np.random.Generator) -> Findings:
    X = gateway.domain.shrink(rng.standard_normal((SAMPLES, 3, gateway.dim)))
    _require_range(answers := gateway.ask(X))
    if (entry := clipping_limit(gateway)) < np.inf:
        gateway.domain = replace(gateway.domain, entry=entry)
        answers = gateway.ask(X := gateway.domain.shrink(X))
    offset = gateway.ask(np.zeros((1, 1, gateway.dim)))[0]
    grain = _grain(gateway, rms(answers - offset), offset, rng)
    spread = max(rms(answers - offset), DWARFED * grain)
    jitter = _require_repeatable(gateway, X, answers, spread)
    mixing = _mixing(gateway, X, answers, rng)
    if mixing > GROSS * spread + 4 * jitter:
        raise _rows_mix(mixing, spread)

    floor = _bend(gateway, 1.0, rng)[0]
    scale = _soft_scale(gateway, X[:4], offset, floor)
    if scale != 1:
        X = gateway.domain.project(scale * rng.standard_normal(X.shape))
        gateway.spot_check_next("soft")
        answers = gateway.ask(X)
        floor = _bend(gateway, scale, rng)[0]
    size = max(rms(answers - offset), DWARFED * grain)
    reordered = _reordering(gateway, X, answers)

    # Attention leaves all three at the noise. But so much may be smooth, and then it is no noise.
    defect = max(relative(max(floor, reordered), size), relative(mixing, spread))
    if defect > 1e4 * EPSILON:
        rough = _roughness(gateway, X[:4], defect, rng)
        limit = min(BEYOND_NOISE * rough, max(GROSS * size, 5 * rough))
        limit = max(limit, 4 * grain)
        if relative(mixing, spread) > relative(limit, size):
            raise _rows_mix(mixing, spread)
        limit = max(limit, 1e4 * EPSILON * size)
        if floor > limit:
            raise _not_linear(gateway, scale, floor, size, rng)
        if reordered > limit:
            raise _minds_order(gateway, X, reordered, size, limit)

    loud, precision = _loud(gateway, LARGE * scale, max(floor * LARGE, norm(offset)), rng)
    if not size and 0 < precision < np.inf:
        raise RecoveryError(
            f"The answers are all the same on ordinary tokens, but vary on those of {loud:.0e}. "
            "Rounding far coarser than the outputs is the likely cause: keep more decimals."
        )
    if floor or precision == np.inf:
        precision = min(precision, relative(floor, size))
    if reordered > 4 * max(floor, grain):  # the softmax is less precise than the rest
        precision = max(precision, relative(reordered, size))
    noise = relative(max(floor, reordered, grain / 4), rms(answers))
    noise, digits = max(noise, EPSILON), -np.log10(max(noise, EPSILON))
    if noise < 1e4 * EPSILON and gateway.digits_seen and not gateway.domain.limited:
        most = min(gateway.digits_seen, MAX_DIGITS)
        batches = digit_queries(gateway.dim, scale, most, rng)
        digits = right_digits([gateway.ask_balls(X)[:, 0] for X in batches], most)
        noise = noise_at(digits)
    if digits > FLOAT_DIGITS:
        gateway.record_noise(0, noise)
    else:
        gateway.record_noise(max(floor, reordered), max(precision, EPSILON))
    precision, digits = max(precision, EPSILON), max(round(digits), 1)
    return Findings(scale, noise, precision, floor, offset, digits, loud)


def _grain(gateway: Gateway, spread: float, offset: Array, rng: np.random.Generator) -> float:
    """The offset's own rounding, where so little varies beside it that this can matter."""
    if spread > SINGLE * 1e3 * norm(offset):
        return 0.0
    precision = _loud(gateway, LARGE, norm(offset), rng)[1]
    return 4 * norm(offset) * float(np.clip(precision, EPSILON, SINGLE))


def _loud(
    gateway: Gateway, size: float, background: float, rng: np.random.Generator
) -> tuple[float, float]:
    """A size, from `size` up, at which single tokens drown `background`; and the noise there."""
    bend, varied = _bend(gateway, size, rng, may_overflow=True)
    while varied <= 30 * background and size < LOUDEST and not gateway.domain.limited:
        larger = size * (min(LARGE * background / varied, LEAP) if varied else LEAP)
        far = _bend(gateway, larger, rng, may_overflow=True)
        clipped = far[1] < 4 * varied or relative(*far) > 4 * relative(bend, varied) + 1e-6
        if far[0] == np.inf or (varied and clipped):
            break
        size, (bend, varied) = larger, far
    return size, relative(bend, varied)


def noise_at(digits: float) -> float:
    # A float holds no less; and at float64's own length, it is float64's rounding.
    return EPSILON if 16 <= digits <= FLOAT_DIGITS else float(10 ** -min(digits, 300.0))


def _require_range(answers: Array) -> None:
    if (size := rms(answers)) and not 1 / RANGE <= size <= RANGE:
        raise OracleError(
            f"The oracle's answers to ordinary tokens are of size {size:.0e}, and must be from "
            f"{1 / RANGE:.0e} to {RANGE:.0e}. Multiply them by a constant, which leaves W as it is."
        )


def _require_repeatable(gateway: Gateway, X: Array, answers: Array, spread: float) -> float:
    jitter = rms(gateway.ask(X) - answers)
    if GROSS * spread >= jitter > 1e-5 * spread:
        # A large skip may hide it, so look at what the other tokens add, if they add anything.
        context = rms(answers - gateway.ask(X[:, -1:]))
        spread = context if context > 2 * jitter else spread
    if jitter > GROSS * spread:
        raise OracleError(
            f"The oracle's answers to the same batch differ by {relative(jitter, spread):.0%}. "
            "Dropout is probably on: call `.eval()` on the module, or use headwise.from_torch. "
            f"Noise is taken only up to {GROSS:.0%} of what varies in the answers."
        )
    return jitter


def _mixing(gateway: Gateway, X: Array, answers: Array, rng: np.random.Generator) -> float:
    """How far answers move when the other rows of their batch are replaced."""
    other = X.copy()
    other[::2] = gateway.domain.shrink(rng.standard_normal(other[::2].shape))
    return rms((gateway.ask(other) - answers)[1::2])


def _rows_mix(mixing: float, spread: float) -> OracleError:
    return OracleError(
        f"Rows of a batch affect each other: an answer moved by {relative(mixing, spread):.1e} of "
        "its size when other rows changed. The input is (batch, n, dim), so "
        "nn.MultiheadAttention needs `batch_first=True`, unless it goes to from_torch alone."
    )


def _bend(
    gateway: Gateway, scale: float, rng: np.random.Generator, may_overflow: bool = False
) -> tuple[float, float]:
    """How far answers to single tokens are from linear, and how far they vary."""
    coordinates = rng.standard_normal((SAMPLES, 2))
    tokens = scale * (coordinates @ rng.standard_normal((2, gateway.dim)))[:, None] / np.sqrt(2)
    ask = gateway.ask_unchecked if may_overflow else gateway.ask
    answers = ask(gateway.domain.shrink(tokens))
    if not np.isfinite(answers).all():
        return np.inf, 1.0
    design = np.column_stack([np.ones(SAMPLES), coordinates])
    return _misfit(design, answers), rms(answers - answers.mean(axis=0))


def _soft_scale(gateway: Gateway, X: Array, offset: Array, floor: float) -> float:
    """The least token size at which attention moves fast, from uniform towards hard."""
    X, largest = X / rms(X.ravel()), gateway.domain.widest(gateway.dim)
    rungs = RUNGS[RUNGS * gateway.domain.excess(X).max() <= 1]
    if len(rungs) < 2:
        return float(largest)
    answers = gateway.ask_unchecked(np.concatenate([rung * X for rung in rungs]))
    slopes = (answers - offset).reshape(len(rungs), -1) / rungs[:, None]
    slopes[~np.isfinite(slopes)] = np.nan
    moves = np.linalg.norm(np.diff(slopes, axis=0), axis=1) / np.sqrt(len(X))
    clear = np.nan_to_num(moves - 10 * floor / np.minimum(rungs[:-1], 1), nan=0)
    scale = 2 * rungs[np.argmax(clear > clear.max() / 3)] if clear.max() > 0 else 1
    return float(min(scale, largest))


def _reordering(gateway: Gateway, X: Array, answers: Array) -> float:
    """How far answers move when the tokens are shuffled and each is sent three times."""
    order = [1, 0, 2] * min(3, (gateway.max_length or 9) // 3)
    return rms(gateway.ask(X[:, order]) - answers)


def _roughness(gateway: Gateway, X: Array, defect: float, rng: np.random.Generator) -> float:
    """What a cubic leaves of the answers along short lines: noise, and nothing smooth."""
    t = rng.uniform(-1, 1, 7)
    extent = min(np.sqrt(defect), 0.05)  # many steps of any rounding as large as the defect
    while True:
        lines = X[:, None] + extent * t[:, None, None] * np.roll(X, 1, axis=0)[:, None]
        answers = np.split(gateway.ask(gateway.domain.shrink(np.concatenate(lines))), len(X))
        # A line that crosses few steps of a coarse rounding shows little of it.
        tied = np.mean(np.diff(np.sort(answers, axis=1), axis=1) == 0)
        if tied < 0.5 or extent > 0.5:
            break
        extent *= 4
    # One line may cross the place where a sharp head changes its mind.
    return sorted(_misfit(np.vander(t, 4), line) for line in answers)[-2]


def _misfit(design: Array, answers: Array) -> float:
    centred = answers - answers[0]
    residual = centred - design @ np.linalg.lstsq(design, centred)[0]
    return norm(residual) / float(np.sqrt(design.shape[0] - design.shape[1]))


def _not_linear(
    gateway: Gateway, scale: float, bend: float, size: float, rng: np.random.Generator
) -> RecoveryError:
    # A normalisation's output is bounded, so its bend does not grow with the tokens.
    near, far = (_bend(gateway, r * max(scale, 1), rng, may_overflow=True)[0] for r in (32, LARGE))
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


def _minds_order(
    gateway: Gateway, X: Array, moved: float, size: float, limit: float
) -> RecoveryError:
    # Among copies of one token, no change to the weights matters if they still sum to one.
    copies = rms(gateway.ask(X[:, [2, 2, 2]]) - gateway.ask(X[:, 2:]))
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
