"""The first queries: is the oracle well behaved, could it be attention, and how precise is it?"""

from dataclasses import replace

import numpy as np

from headwise.arrays import EPSILON, floats, norm, relative, rms
from headwise.errors import RecoveryError
from headwise.oracle.access import Access
from headwise.precision import FLOAT_DIGITS, MAX_DIGITS, digits_held
from headwise.probing import diagnose, measure
from headwise.probing.clipping import clipping_limit
from headwise.probing.diagnose import BEYOND_NOISE
from headwise.probing.digits import digit_queries, right_digits
from headwise.probing.findings import LARGE, Findings, noise_at
from headwise.probing.subject import Subject
from headwise.reasons import Cause

DWARFED = 100  # answers that vary by fewer rounding steps than this say nothing about the oracle


def probe(
    access: Access, rng: np.random.Generator, rotary: bool = False
) -> tuple[Access, Findings]:
    """Measure the oracle. The access that comes back knows its outputs, and avoids any clipping.

    Order may matter only if `rotary` positions are allowed.
    """
    X = access.domain.shrink(rng.standard_normal((measure.SAMPLES, 3, access.dim)))
    first = access.ask_exact(X)
    diagnose.require_range(answers := floats(first))
    access = replace(access, outputs=answers.shape[1])
    if (entry := clipping_limit(access)) < np.inf:
        access = access.within(replace(access.domain, entry=entry))
        answers = access.ask(X := access.domain.shrink(X))
    offset = access.ask(np.zeros((1, 1, access.dim)))[0]
    offset_noise = measure.offset_rounding(access, rms(answers - offset), offset, rng)
    variation = max(rms(answers - offset), DWARFED * offset_noise)
    diagnose.require_repeatable(
        access, X, answers, jitter := rms(access.ask(X) - answers), variation
    )
    mixing = measure.row_mixing(access, X, answers, rng)
    if mixing > diagnose.GROSS * variation + 4 * jitter:
        subject = Subject(access, 1.0, variation, jitter, 4 * jitter + mixing / BEYOND_NOISE, rng)
        raise diagnose.rows_mix(subject, relative(mixing, variation))

    floor = measure.nonlinearity(access, 1.0, rng)[0]
    scale = measure.soft_scale(access, X[:4], offset, floor)
    if scale != 1:
        X = access.domain.sample(len(X), 3, scale, rng)
        access.replay.spot_check_next("soft")
        answers = access.ask(X)
        floor = measure.nonlinearity(access, scale, rng)[0]
    size = max(rms(answers - offset), DWARFED * offset_noise)
    reordered, rotates = measure.reordering(access, X, answers), False

    # For attention all three are noise. A smooth departure is not, so measure the roughness.
    defect = max(relative(max(floor, reordered), size), relative(mixing, variation))
    if defect > 1e4 * EPSILON:
        rough = measure.roughness(access, X[:4], defect, rng)
        limit = max(
            min(BEYOND_NOISE * rough, max(diagnose.GROSS * size, 5 * rough)), 4 * offset_noise
        )
        least = 1e4 * EPSILON * size
        subject = Subject(access, scale, size, max(rough, least), max(limit, least), rng)
        if relative(mixing, variation) > relative(limit, size):
            raise diagnose.rows_mix(subject, relative(mixing, variation))
        if floor > subject.limit:
            raise diagnose.not_linear(subject, floor)
        if reordered > subject.limit:
            if not (rotates := rotary and answers.shape[1] > 1 and diagnose.may_rotate(subject)):
                raise diagnose.order_matters(subject, reordered)
            reordered = measure.noise(access, X[:4], rng)

    background = max(floor * LARGE, norm(offset))
    large_scale, precision = measure.large_scale(access, LARGE * scale, background, rng)
    if not size and 0 < precision < np.inf:
        raise RecoveryError(Cause.CONSTANT(size=large_scale))
    if floor or precision == np.inf:
        precision = min(precision, relative(floor, size))
    if reordered > 4 * max(floor, offset_noise):  # the softmax is less precise than the rest
        precision = max(precision, relative(reordered, size))
    precision = max(precision, EPSILON)
    noise = max(relative(max(floor, reordered, offset_noise / 4), rms(answers)), EPSILON)
    digits = -np.log10(noise)
    large_allowed = access.domain.largest_scale >= LARGE * scale
    if noise < 1e4 * EPSILON and first.dtype == object and large_allowed:
        most = min(digits_held(first), MAX_DIGITS)
        batches = digit_queries(access.dim, scale, most, rng)
        digits = right_digits([access.ask_balls(X)[:, 0] for X in batches], most)
        noise = noise_at(digits)
    if digits > FLOAT_DIGITS:
        access.replay.record_noise(0, noise)
    else:
        access.replay.record_noise(max(floor, reordered), precision)
    digits = max(round(digits), 1)
    found = Findings(scale, noise, precision, floor, offset, digits, large_scale, size, rotates)
    return access, found
