"""One pair's heads from its samples:  R(m) = Σ_h c_h r_h / (m + r_h),  r_h = exp(score_h).

Call everything here inside `precision.working`.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from flint import arb, arb_mat, arb_poly, ctx, fmpz_poly

from headwise.arrays import Array
from headwise.errors import Setback
from headwise.precision import entries, from_binary, matrix, objects, to_binary

UNRESOLVED = "the answers have too few digits to resolve a pair's poles"


@dataclass(frozen=True)
class Poles:
    """For each pair, its heads' scores and the values c, both (pairs, H), in no order."""

    scores: Array
    values: Array

    def in_order(self, order: Array) -> "Poles":
        return Poles(*(np.take_along_axis(x, order, 1) for x in (self.scores, self.values)))

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_binary, self._binary

    @cached_property
    def _binary(self) -> tuple[Array, Array]:
        """Kept, since the first column goes to a worker with every other one."""
        return to_binary(np.stack([self.scores, self.values]))


def _from_binary(mantissas: Array, exponents: Array) -> Poles:
    return Poles(*from_binary(mantissas, exponents))


def decode(samples: Array) -> Poles:
    """The poles of R(1..2H), for samples (pairs, 2H).

    R = P/D with deg P < H = deg D, so the (2H−1)th difference kills R·D·m^k for k < H. That is
    a Hankel system for D in the moments of R. We write it in r = −m, where its roots are the r_h.
    """
    count, H = len(samples), samples.shape[1] // 2
    if not count * H:
        return Poles(np.empty((count, H), object), np.empty((count, H), object))
    denominators = [_denominator(moments, H) for moments in _moments(samples)]
    roots = np.array([*map(_roots, denominators, _guesses(denominators, H))], object)
    if not all(r > 0 for r in roots.flat):
        raise Setback(UNRESOLVED)

    # P(r) = −R·D is known at H points, and each residue is P/D' at its root.
    nodes = [arb(-m) for m in range(1, H + 1)]
    at_nodes = np.array([D.evaluate(nodes, "iter") for D in denominators], object)
    vandermonde = arb_mat([[node**k for node in nodes] for k in range(H)])
    tops = entries(matrix(-samples[:, :H] * at_nodes) * vandermonde.inv())
    residues = [
        objects(arb_poly(list(top)).evaluate(list(r), "iter"))
        / objects(D.derivative().evaluate(list(r), "iter"))
        for top, D, r in zip(tops, denominators, roots, strict=True)
    ]
    return Poles(np.log(roots), np.array(residues, object) / roots)


def fits(samples: Array, H: int, noise: arb) -> bool:
    """Whether H poles explain one pair's first 2H + 1 samples to within the noise."""
    moments = _moments(samples[None, : 2 * H + 1])[0]
    try:
        D = _denominator(moments, H)
    except Setback:
        return False
    # The defect is the difference of R·D², so that is how the noise enters it.
    defect = sum(a * moment for a, moment in zip(D.coeffs(), moments[H:], strict=True))
    allowed = noise * sum(math.comb(2 * H, m) * D(arb(-m - 1)) ** 2 for m in range(2 * H + 1))
    return bool(abs(arb(defect).mid()) <= allowed.mid())


def _moments(samples: Array) -> Array:
    n = samples.shape[1]
    weights = [
        [(-1) ** m * math.comb(n - 1, m) * (-m - 1) ** k for k in range(n)] for m in range(n)
    ]
    return entries(matrix(samples) * arb_mat(weights))


def _denominator(moments: Array, H: int) -> arb_poly:
    if not H:
        return arb_poly([1])
    mu = moments.tolist()
    hankel = arb_mat(H, H, [x for row in range(H) for x in mu[row : row + H]])
    try:
        solution = hankel.solve(arb_mat(H, 1, mu[H : 2 * H]), algorithm="approx")
    except ZeroDivisionError:
        raise Setback(UNRESOLVED) from None
    return arb_poly([*(-x for x in solution.entries()), 1])


def _guesses(denominators: list[arb_poly], H: int) -> Array:
    """Roots in float64, from the polynomials centred on their roots' mean."""
    centres = np.nan_to_num([-float(D[H - 1]) / H for D in denominators])
    companions = np.tile(np.eye(H, k=-1), (len(denominators), 1, 1))
    for companion, D, centre in zip(companions, denominators, centres, strict=True):
        companion[0] = [-float(a) for a in D(arb_poly([centre, 1])).coeffs()[H - 1 :: -1]]
    companions[~np.isfinite(companions)] = 0
    return np.asarray(np.linalg.eigvals(companions).real + centres[:, None])


def _roots(D: arb_poly, guesses: Array) -> list[arb]:
    """Newton's method from the guesses, or exact isolation where floats cannot part the roots."""
    slope, roots, converged = D.derivative(), [], arb(2) ** (-ctx.prec // 2)
    for guess in guesses.tolist():
        root = arb(guess)
        for _ in range(ctx.prec.bit_length()):
            step = D(root) / slope(root)
            root = (root - step).mid()
            if abs(step) < converged:
                roots.append(root)
                break
    rough = np.sort([float(root) for root in roots])
    if len(roots) == len(guesses) and np.all(np.diff(rough) > 1e-9 * np.abs(rough[1:])):
        return roots

    if not all(a.is_finite() for a in D.coeffs()):
        raise Setback(UNRESOLVED)
    parts = [a.mid().man_exp() for a in D.coeffs()]
    least = min(exponent for _, exponent in parts)
    found = fmpz_poly([m << int(e - least) for m, e in parts]).complex_roots()
    if len(found) < len(guesses) or not all(z.imag == 0 for z, _ in found):
        raise Setback(UNRESOLVED)
    return [z.real.mid() for z, _ in found]
