"""Rigorous enclosures of Algorithm 1's result, given a bound on the answers' error."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
from flint import arb

from headwise.arguments import Seed, step_size, whole, whole_digits
from headwise.arrays import Array
from headwise.errors import RecoveryError
from headwise.learners.interpolation.proofs import Prover, broken_assumption
from headwise.learners.interpolation.reading import parameters, read
from headwise.learners.interpolation.schedule import draw_schedule, query_size
from headwise.learners.interpolation.sensitivity import stability_constant
from headwise.models.attention import Attention
from headwise.models.precise import Evaluator
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway
from headwise.oracle.ledger import Observer
from headwise.precision import ball, log10, mpfs, objects, working
from headwise.progress import Reporter, reporter

SPARE_DIGITS = 40  # past the answers', so that our own rounding widens no ball
HELD_OUT = 8


@dataclass(frozen=True, eq=False)
class Enclosure:
    """Each true parameter is within its radius of `model`'s, with the heads in some order."""

    model: Attention
    W_radius: Array
    """(H, d, d), of `mpf`."""
    v_radius: Array
    """(H, d), of `mpf`."""
    stability_constant: float
    """To first order, the largest parameter error per unit of answer error."""
    pole_gap: float
    """The least distance between two poles of a pair."""
    smallest_residue: float
    conditioning: float
    """The most that a pair's score or value moves per unit of error in its samples."""
    matching_margin: float
    """How near a wrong match came to fitting its bridge."""
    queries: int


def enclose(
    oracle: Oracle,
    dim: int | None = None,
    *,
    heads: int,
    answer_error: Any,
    direct: bool = True,
    t: float = 1.0,
    max_queries: int | None = None,
    batch_size: int | None = None,
    rng: Seed = None,
    progress: bool | Reporter | None = None,
    observer: Observer | None = None,
) -> Enclosure:
    """Run Algorithm 1 in ball arithmetic, and prove a bound on every parameter's error.

    The proof assumes that the oracle is the paper's model (scalar, with no query bias, skip or
    offset) with `heads` canonical heads, and that every answer is within the absolute
    `answer_error` of the exact one. A few more queries test that, but cannot prove it.

    Raises:
        RecoveryError: a separation quantity is too small for a proof, and the message names it;
            or the answers contradict the assumptions.
    """
    heads, t, generator = whole("heads", heads, 1), step_size(t), np.random.default_rng(rng)
    if not isinstance(direct, bool):
        raise TypeError(f"direct must be True or False, not {direct!r}")
    bound = ball(answer_error)
    if not bound > 0 or not bound.is_finite():
        raise ValueError(
            f"answer_error must be positive and finite, not {answer_error}. "
            "Below the range of floats, pass a Decimal."
        )
    digits = whole_digits(max(round(-log10(bound)), 0) + SPARE_DIGITS)
    with working(digits):
        error = objects([arb(0, bound * (1 + 1e-9))])  # a decimal bound may have been rounded down

    with ExitStack() as stack:
        access = Gateway(
            oracle,
            dim,
            max_queries=max_queries,
            batch_size=batch_size,
            report=stack.enter_context(reporter(progress)),
            observer=observer,
        ).access
        stack.enter_context(access.ledger.noting_queries())
        schedule, prover = draw_schedule(access.dim, heads, t, generator, direct=direct), Prover()

        def ask(X: Array) -> Array:
            answers = access.ask_balls(X)
            if answers.shape[1] != 1:
                raise RecoveryError(f"Enclosures need one output, not {answers.shape[1]}.")
            with working(digits):
                return np.asarray(answers[:, 0] + error)

        access.ledger.stage = "learn"
        access.ledger.expect(len(schedule) + HELD_OUT)
        reading = read(schedule, ask, prover, digits)
        access.ledger.stage = "check"
        X = np.sqrt(abs(t) * query_size(t)) * generator.standard_normal((HELD_OUT, 3, access.dim))
        held_out = ask(X)

    with working(digits), access.ledger.noting_queries():
        scoring, linear = parameters(schedule, reading)
        evaluate = Evaluator(scoring, reading.v[..., None], linear[:, None])
        if not all(evaluate(x)[0].overlaps(y) for x, y in zip(X, held_out, strict=True)):
            raise broken_assumption("fresh answers fall outside it")
        constant = stability_constant(schedule, reading)
        W, radius = scoring[:, :, :-1], np.frompyfunc(arb.rad, 1, 1)
        radii = mpfs(radius(W)), mpfs(radius(reading.v))
    return Enclosure(
        Attention(mpfs(W), mpfs(reading.v)),
        *radii,
        constant,
        prover.pole_gap,
        prover.smallest_residue,
        prover.conditioning,
        float(prover.matching_margin),
        access.ledger.queries,
    )
