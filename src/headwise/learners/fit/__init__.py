"""Fit: least squares on moderate tokens, for noisy answers, bounded inputs and parallel heads."""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arguments import Claims
from headwise.arrays import Array, lengths, rms
from headwise.errors import Setback
from headwise.learners.attempt import Attempt
from headwise.learners.covariance import with_uncertainty
from headwise.learners.descent import Data, descend
from headwise.learners.fit.growth import better, grown, pruned
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain
from headwise.oracle.bounds import Bounds
from headwise.oracle.gateway import Gateway
from headwise.oracle.probe import Findings
from headwise.precision import FLOAT_DIGITS

MAX_PARAMETERS = 1_500  # a step costs the cube of this, and a fit takes hundreds
MAX_HEADS = 12  # or growth would go on and on towards a function that is not attention
SEARCHING, FINISHING = 5, 30  # answers for each parameter; the second only if they are noisy
NOISY = 1e-6
AT_NOISE = 8  # the largest misfit that the probe's rough figure for the noise allows
PATIENCE = 6  # rounds of growth that may fail in a row


@dataclass(frozen=True)
class Fit:
    """Least squares, for noisy or rounded outputs and bounded inputs. Small layers only."""


def most_heads(dim: int, outputs: int) -> int:
    return min(MAX_HEADS, (MAX_PARAMETERS - (dim + 1) * outputs) // (dim * (dim + 1 + outputs)))


def too_large(dim: int, outputs: int, heads: int | None) -> str | None:
    """Why Fit cannot take this layer, if it cannot. It needs room for one spare head."""
    if most_heads(dim, outputs) > (heads or 1):
        return None
    return (
        f"Fit takes at most {MAX_PARAMETERS:,} parameters and {MAX_HEADS} heads, one spare "
        f"included, and each head here has {dim * (dim + 1 + outputs):,} or more"
    )


class Fitter:
    attempts = 1  # its rounds of growth are its retries
    advice = "It may have more heads than Fit can find from such answers, or not be attention."
    method = Fit()

    def __init__(
        self, gateway: Gateway, findings: Findings, claims: Claims, rng: np.random.Generator
    ) -> None:
        self.gateway, self.claims, self.rng = gateway, claims, rng
        self.findings, self.outputs = findings.limited_to(FLOAT_DIGITS), len(findings.offset)
        if reason := too_large(gateway.dim, self.outputs, claims.heads):
            raise Setback(reason)
        gateway.stage = "learn"
        self.bounds = Bounds(gateway.bounds.norm, self._largest_entry())
        self._X, self._answers = np.empty((0, 3, gateway.dim)), np.empty((0, self.outputs))

    def attempt(self, number: int) -> Attempt:
        d, k = self.gateway.dim, self.outputs
        best, failures = Layer((), np.zeros((d, k)), self.findings.offset), 0
        while True:
            count = min(2, most_heads(d, k) - len(best.heads))
            data = self._data(SEARCHING, len(best.heads) + count)
            layer = grown(best, data, count, self.findings.scale, self.rng)
            layer = pruned(layer, data, floor=self.findings.noise < NOISY)
            if better(layer, best, data) and count:
                best, failures = layer, 0
            else:
                failures += 1
            # Noise hides weak heads, so there a round must also fail to find one.
            if data.misfit(best) < AT_NOISE and (failures or self.findings.noise < NOISY):
                break
            if failures > PATIENCE or not count:
                raise Setback(
                    f"the best fit, of {len(best.heads)} heads, stays {data.misfit(best):.1e} "
                    "times above the noise"
                )

        data = self._data(FINISHING if self.findings.noise >= NOISY else SEARCHING, len(best.heads))
        weights = 1 / self.findings.expected(rounding_gain(best, data.X))[:, None]
        data = Data(data.X, data.answers, weights)
        found = with_uncertainty(descend(best, data, 1e-9, 30, 0.9999), data, self.rng)
        return replace(found, draw=self._draw)

    def _draw(self, count: int, length: int) -> Array:
        """Tokens from soft to fairly sharp, with short entries that half precision holds."""
        sizes = self.findings.scale * 2 ** self.rng.uniform(0, 1.5, (count, 1, 1))
        X = self.bounds.clamp(sizes * self.rng.standard_normal((count, length, self.gateway.dim)))
        mantissa, exponent = np.frexp(X)
        return np.asarray(np.ldexp(np.trunc(mantissa * 256) / 256, exponent))

    def _data(self, each: int, heads: int) -> Data:
        """The answers so far, with more if there are under `each` for each parameter."""
        d, k = self.gateway.dim, self.outputs
        scoring, linear = heads * d * (d + 1), (heads + 1) * d + 1
        wanted = max(each * (scoring // k + linear), 2 * scoring // max(min(heads, k), 1)) + 200
        if (count := wanted - len(self._X)) > 0:
            self.gateway.expect(count)
            X = self._draw(count, 3)
            answers = self.gateway.ask(X, extreme=True)
            self._X, self._answers = np.vstack([self._X, X]), np.vstack([self._answers, answers])
        sizes = lengths(self._X).max(axis=1)
        gain = sizes / rms(sizes) * rms(self._answers - self.findings.offset)
        return Data(self._X, self._answers, 1 / self.findings.expected(gain)[:, None])

    def _largest_entry(self) -> float:
        """The largest entries, up to any that we would send, that are not clipped."""
        signs = self.rng.choice([-1.0, 1.0], (4, 1, self.gateway.dim))
        size = 16 * self.findings.scale
        while size > self.findings.scale / 2:
            X = self.gateway.bounds.shrink(size * signs)
            whole, half = np.split(self.gateway.ask_unchecked(np.vstack([X, X / 2])), 2)
            if np.isfinite(whole).all() and np.isfinite(half).all():
                noise = self.findings.expected(np.array(rms(whole)))
                if rms(whole - 2 * half + self.findings.offset) < 30 * noise:
                    break
            size /= np.sqrt(2)
        return float(size)
