"""Telling the heads apart on a slice: steps from q in the span of a few directions.

With ξ a step's coordinates, the answer to [q + u, q, q], less that to [q], is

    Σ_h σ(ξ·κ_h − ln 2) · ξ A_h

where κ_h is head h's key on the slice and A_h its values there. The A_h enter linearly, so only
the κ_h are searched for. This is variable projection (Golub and Pereyra), with Kaufman's Jacobian.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr, solve_triangular
from scipy.special import expit

from headwise.arrays import Array, lengths, norm
from headwise.learners.scores.differences import Differences
from headwise.least_squares.driver import Step, descended

COPIES = 2  # of q. With one, a head could not be told from its negative beside a uniform head.
FINEST = 1e-9  # a closer fit takes very many steps, and further heads would only speed it up
WIDEST = 96  # outputs that the search keeps: the principal ones


class Keys(NamedTuple):
    """In `Differences`, head h gives the step u the weight σ(u·vectors[h] + shifts[h])."""

    vectors: Array  # (H, d)
    shifts: Array  # (H,)


@dataclass(frozen=True)
class Slice:
    basis: Array  # (p, d), orthonormal
    steps: Array  # (N, p): the coordinates ξ; and if the scores are shifted, one that is constant
    answers: Array  # (N, k)
    weights: Array  # (N, 1): one over each answer's noise, up to a constant
    precision: float
    noise: float  # the misfit that the probe's figures lead one to expect
    linear: bool = False  # whether a linear term is fitted too, so that no head's sign matters

    @classmethod
    def ask(cls, g: Differences, basis: Array, steps: Array) -> "Slice":
        steps = g.fitting(steps @ basis) @ basis.T
        answers, sizes = g(steps @ basis, COPIES), lengths(steps)
        # Rounding grows with the step, from a floor that the last token and the offset set.
        gain = np.median(lengths(answers) / sizes) or 1
        floor = max(norm(g.q), norm(g.alone(g.q)) / gain)
        weights = 1 / np.hypot(sizes, floor)
        noise = g.findings.expected_noise(np.hypot(lengths(answers), gain * floor))
        noise = np.maximum(noise, FINEST * lengths(answers))
        if g.shifted:
            steps = np.column_stack([steps, np.full(len(steps), np.median(sizes) / 2)])
        misfit = norm(weights * noise)
        return cls(basis, steps, answers, weights[:, None], g.findings.precision, misfit, g.shifted)

    def keys_from(self, keys: Keys) -> Array:
        """The keys in this slice's coordinates."""
        inner, constant = keys.vectors @ self.basis.T, self.steps[0, len(self.basis) :]
        return np.hstack([inner, (keys.shifts[:, None] + np.log(COPIES)) / constant])

    @cached_property
    def target(self) -> Array:
        weighted = self.weights * self.answers
        if weighted.shape[1] <= WIDEST:
            return np.asarray(weighted)
        return np.asarray(weighted @ np.linalg.eigh(weighted.T @ weighted)[1][:, -WIDEST:])

    def shares(self, keys: Array) -> Array:
        """Each head's attention to the step's token, (N, H)."""
        return np.asarray(expit(self.steps @ keys.T - np.log(COPIES)))

    @cached_property
    def fixed(self) -> Array:
        """The columns that no key moves. A constant takes up the rounding in the answer to [q]."""
        return np.asarray(self.weights * self.steps if self.linear else self.weights)

    def features(self, keys: Array) -> Array:
        """(N, H, p), weighted."""
        return np.asarray(self.shares(keys)[:, :, None] * (self.weights * self.steps)[:, None])


class SliceFit:
    """The best values for the given keys (H, p), and what they leave of the answers."""

    def __init__(self, data: Slice, keys: Array) -> None:
        self.data, self.keys, count = data, keys, len(data.steps)
        design = np.hstack([data.features(keys).reshape(count, -1), data.fixed])
        # This ridge stops two heads from fitting the noise with huge, opposite values.
        sizes = np.tile(_column_sizes(data.weights * data.steps), len(keys))
        ridge = data.precision * np.append(sizes, _column_sizes(data.fixed))
        span, self._triangle = qr(
            np.vstack([design, np.diag(ridge)]), mode="economic", check_finite=False
        )
        self.span = span[:count]
        self._along = self.span.T @ data.target
        self.residual = data.target - self.span @ self._along
        self.misfit = norm(self.residual)
        self.over_noise = self.misfit / (data.noise or 1e-300)

    @classmethod
    def empty(cls, data: Slice) -> "SliceFit":
        return cls(data, np.empty((0, data.steps.shape[1])))

    def values(self) -> Array:
        """The A_h for every output, (H, p, k). Any linear term follows them, as one more."""
        along = self.span.T @ (self.data.weights * self.data.answers)
        solved = solve_triangular(self._triangle, along)[: None if self.data.linear else -1]
        return solved.reshape(-1, self.keys.shape[1], along.shape[1])[:, : len(self.data.basis)]

    def with_signs(self) -> "SliceFit":
        """The fit without a linear term, and with a uniform head last for what is left of that.

        Since σ(s) = 1 − σ(−s), a head with the wrong sign leaves its values in the linear term.
        """
        *values, linear = self.values().reshape(len(self.keys) + 1, -1)
        wrong = np.linalg.lstsq(np.reshape(values, (-1, len(linear))).T, -linear)[0] > 0.5
        vectors, shifts = self.in_full()
        signs = np.append(np.where(wrong, -1, 1), 1)
        keys = Keys(np.pad(vectors, [(0, 1), (0, 0)]), np.append(shifts, -np.log(COPIES)))
        data = replace(self.data, linear=False)
        return SliceFit(data, data.keys_from(Keys(signs[:, None] * keys[0], signs * keys[1])))

    def in_full(self) -> Keys:
        """The keys' parts on the slice, in the tokens' coordinates."""
        inner, shifts = self.on_slice()
        return Keys(inner @ self.data.basis, shifts)

    def on_slice(self) -> Keys:
        """The keys, in the slice's own coordinates."""
        p = len(self.data.basis)
        shifts = self.keys[:, p:] * self.data.steps[0, p:] - np.log(COPIES)
        return Keys(self.keys[:, :p], shifts.sum(axis=1))

    def descended(self, steps: int, stall: float) -> "SliceFit":
        """After Levenberg–Marquardt on the keys, until a step leaves over `stall` of the misfit."""
        return descended(self, steps if len(self.keys) else 0, stall, damping=1e-3)

    def linearised(self, damping: float) -> Step["SliceFit"]:
        curvature, gradient = self._normal_equations()
        scales = np.diag(curvature.diagonal() + 1e-9 * curvature.diagonal().mean() + 1e-300)

        def take(damping: float) -> SliceFit:
            step = np.linalg.solve(curvature + damping * scales, gradient)
            return SliceFit(self.data, self.keys + step.reshape(self.keys.shape))

        return Step(take, most=3e5 * damping)  # six tries: tiny steps would only creep on

    def removal_costs(self) -> Array:
        """How far the squared misfit would rise without each head, if the other keys stayed."""
        inverse = solve_triangular(self._triangle, np.eye(len(self._triangle)))[: self.keys.size]
        spans = np.linalg.qr(inverse.reshape(*self.keys.shape, -1).mT)[0]
        return np.asarray(np.sum((spans.mT @ self._along) ** 2, axis=(1, 2)))

    def gains(self, candidates: Array) -> Array:
        """How far the squared misfit would fall with each of these keys, if the others stayed."""
        new = self.data.features(candidates)
        flat = new.reshape(len(new), -1)
        new = (flat - self.span @ (self.span.T @ flat)).reshape(new.shape).swapaxes(0, 1)
        return np.asarray(np.sum((np.linalg.qr(new)[0].mT @ self.residual) ** 2, axis=(1, 2)))

    def _solved(self, along: Array) -> Array:
        return solve_triangular(self._triangle, along)[: self.keys.size].reshape(
            *self.keys.shape, along.shape[1]
        )

    def _normal_equations(self) -> tuple[Array, Array]:
        (H, p), xi, shares = self.keys.shape, self.data.steps, self.data.shares(self.keys)
        A = self._solved(self._along)
        # By key entry (h, a), the answers move by  by_key[n, h, a] · ξ A_h.
        by_key = (self.data.weights * shares * (1 - shares))[:, :, None] * xi[:, None]
        carried = (xi @ A).swapaxes(0, 1)
        gradient = np.einsum("nha,nh->ha", by_key, (carried @ self.residual[:, :, None])[..., 0])
        overlaps, flat = carried @ carried.mT, by_key.reshape(len(xi), -1)
        curvature = np.vstack(
            [by_key[:, h].T @ (flat * overlaps[:, h].repeat(p, axis=1)) for h in range(H)]
        )
        # What a change in the values could do as well is taken out.
        a, j = np.triu_indices(p)
        pairs = (by_key[:, :, a] * xi[:, None, j]).reshape(len(xi), -1)
        along = np.empty((self.span.shape[1], H, p, p))
        along[:, :, a, j] = along[:, :, j, a] = (self.span.T @ pairs).reshape(len(along), H, -1)
        absorbed = (along.transpose(1, 2, 0, 3).reshape(H, -1, p) @ A).reshape(H * p, -1)
        return curvature - absorbed @ absorbed.T, gradient.ravel()


def _column_sizes(columns: Array) -> Array:
    return np.asarray(np.sqrt(np.mean(columns**2, axis=0)))
