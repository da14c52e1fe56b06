"""Interpolation: Algorithm 1 of arXiv 2608.03294, as we reconstruct it. See docs/paper.md."""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arguments import Claims, step_size, whole_digits
from headwise.arrays import Array
from headwise.errors import RecoveryError, Setback
from headwise.learners.interpolation.pilot import choose_scale, count_heads, is_affine
from headwise.learners.interpolation.schedule import MAX_HEADS, draw_schedule
from headwise.learners.interpolation.solving import solve
from headwise.learners.protocol import Outline, Problem
from headwise.models.attention import Attention, wrap
from headwise.models.layer import Layer
from headwise.probing.findings import LARGE

SLACK = 3  # digits that an oracle may lose to its own rounding
AMPLE = 30  # with fewer digits, the pilot may miss heads that the schedule still finds


@dataclass(frozen=True)
class Interpolation:
    """The paper's Algorithm 1, for scalar outputs. Its "learn" stage is non-adaptive.

    Args:
        digits: how many digits of each answer are right. None: as many as the probe measures.
        direct: ask every one-token value, for 2d − 2 more queries and a smaller error.
        t: the step in [q + t·u, q, ..., q]. None: a power of two that suits the weights.
    """

    digits: int | None = None
    direct: bool = False
    t: float | None = None

    def __post_init__(self) -> None:
        if self.digits is not None:
            whole_digits(self.digits)
        if not isinstance(self.direct, bool):
            raise TypeError(f"direct must be True or False, not {self.direct!r}")
        if self.t is not None:
            step_size(self.t)

    plain_only = True

    def rules_out(self, outline: Outline) -> str | None:
        return "it cannot work within so low a max_norm" if outline.max_norm < LARGE else None

    def priority(self, problem: Problem) -> float | None:
        return 2 if problem.findings.digits >= AMPLE and problem.outputs == 1 else None

    def learn(self, problem: Problem) -> Attention:
        # The pilot counts as probing, so that the "learn" stage is the paper's own count.
        with problem.access.ledger.counting_as("probe"):
            run = Interpolator(self, problem)
        problem.method, problem.findings, problem.advice = run.method, run.findings, run.advice
        return wrap(run.solve())


class Interpolator:
    """One run of Algorithm 1. Making it asks the pilot's queries, and fixes all those to come."""

    advice = "Algorithm 1 loses about six digits a head: give it more, or use Isolation."

    def __init__(self, method: Interpolation, problem: Problem) -> None:
        access, findings, claims = problem.access, problem.findings, problem.claims
        if access.outputs != 1:
            raise RecoveryError(
                f"Interpolation needs a scalar output, and the oracle gives {access.outputs}. "
                "Read it through `readout=`, or use Isolation."
            )
        if method.digits is not None and findings.digits < method.digits - SLACK:
            raise RecoveryError(
                f"digits={method.digits} was asked for, but the oracle's answers are right to only "
                f"about {findings.digits} digits. Raise its precision, or leave `digits` out."
            )
        self.access, self.digits = access, method.digits or findings.digits
        self.findings = findings.limited_to(self.digits)
        piloting, drawing = problem.rng.spawn(2)  # the schedule must not depend on the answers
        affine = is_affine(self._ask, access.dim, findings.scale, self.findings.digits, piloting)
        bound = claims.heads
        if bound is None and claims.max_heads is not None and claims.max_heads <= MAX_HEADS:
            bound = claims.max_heads
        t, count = self._pilot(method.t, bound, claims, piloting)

        self.heads = claims.heads
        if self.heads is None and (bound is None or self.digits >= AMPLE):
            self.heads = count
        try:
            self.schedule = draw_schedule(
                access.dim,
                count if bound is None else bound,
                t,
                drawing,
                direct=method.direct,
                affine=affine,
                rank=claims.rank,
            )
        except ValueError as error:  # past a limit, which another method may not have
            raise Setback(str(error)) from None
        if 2 * self.schedule.heads + 1 > (access.domain.max_length or np.inf):
            raise Setback(f"{self.schedule.heads} heads need sequences longer than `max_length`")
        if claims.rank is not None:
            self.advice = f"A head's rank may be above rank={claims.rank}. {self.advice}"
        if method.t is not None:
            self.advice += f" t={t:g} may not suit the weights: leave it out to have it chosen."
        self.method = replace(method, digits=self.digits, direct=self.schedule.direct, t=t)

    def solve(self) -> Layer:
        self.access.ledger.expect(len(self.schedule))
        return solve(self.schedule, self._ask, self.digits, self.heads, self.access.run_jobs)

    def _ask(self, X: Array) -> Array:
        return self.access.ask_balls(X)[:, 0]

    def _pilot(
        self, given: float | None, bound: int | None, claims: Claims, rng: np.random.Generator
    ) -> tuple[float, int]:
        # No more heads can be resolved than about one for every three digits.
        most, d = min(MAX_HEADS, self.digits // 3 if bound is None else bound), self.access.dim
        longest = min(2 * most + 1, (self.access.domain.max_length or 2 * most + 2) - 1)
        if (t := given) is None:
            guess = self.findings.scale**2 * d / 4
            t, count = choose_scale(self._ask, d, guess, longest, self.findings.digits, rng)
        else:
            count = count_heads(self._ask, d, t, longest, self.findings.digits, rng)[0]

        or_t = "" if given is None else f", or t={t:g} is too large for the weights"
        if count is None and bound == longest // 2:
            name = "max_heads" if claims.heads is None else "heads"
            raise RecoveryError(
                f"The answers show more than {bound} heads, but {name}={bound}{or_t}. "
                f"Raise `{name}` or leave it out."
            )
        if count is None:
            limit = "the precision" if longest // 2 == most else "`max_length`"
            raise Setback(f"there are over {longest // 2} heads, more than {limit} allows{or_t}")
        if longest < 2 * most:
            self.advice += " And `max_length` must be at least 2H + 1."
        elif self.digits >= max(AMPLE, 10 * most) and given is None:
            claims.require_heads(count)
        return t, count
