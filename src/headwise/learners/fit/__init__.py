"""Fit: least squares on moderate tokens, for noisy answers, bounded inputs and parallel heads."""

from dataclasses import dataclass, replace

import numpy as np

from headwise.arguments import Claims
from headwise.arrays import Array, lengths, norm, relative, rms
from headwise.errors import Setback
from headwise.learners.attempt import Attempt
from headwise.learners.fit.rounds import (
    FINISHING,
    SEARCHING,
    converged,
    finish,
    queries_for,
    search,
    too_large,
)
from headwise.least_squares.covariance import with_uncertainty
from headwise.least_squares.descent import Data
from headwise.models.canonical import separation
from headwise.models.layer import Layer, Matrix
from headwise.models.response import rounding_gain
from headwise.oracle.gateway import Gateway
from headwise.precision import FLOAT_DIGITS
from headwise.probing import Findings

NOISY = 1e-6  # answers this coarse are worth averaging


@dataclass(frozen=True)
class Fit:
    """Least squares, for noisy or rounded outputs and bounded inputs. Small layers only."""


class Fitter:
    advice = "It may have more heads than Fit can find from such answers, or not be attention."
    method = Fit()

    def __init__(
        self, gateway: Gateway, findings: Findings, claims: Claims, rng: np.random.Generator
    ) -> None:
        self.gateway, self.rng = gateway, rng
        self.findings, self.outputs = findings.limited_to(FLOAT_DIGITS), len(findings.offset)
        if reason := too_large(gateway.dim, self.outputs, claims.heads):
            raise Setback(reason)
        entry = min(gateway.domain.entry, self._largest_entry())
        self.domain = replace(gateway.domain, entry=entry)
        if gateway.domain.limited:
            self.advice += " On tokens within a low limit, the heads may barely differ."
        # Rounds of growth are retries enough, but for the narrow valleys of exact, tiny layers.
        self.attempts = 3 if gateway.dim <= 2 and self.findings.noise < 1e-12 else 1
        self._octaves = 1.5 + 2 / gateway.dim**2  # at d = 1, heads differ in sharpness alone
        self._X, self._answers = np.empty((0, 3, gateway.dim)), np.empty((0, self.outputs))

    def attempt(self, number: int) -> Attempt:
        nothing = Layer((), np.zeros((self.gateway.dim, self.outputs)), self.findings.offset)
        # An offset can dwarf the noise, which still hides heads.
        varied = rms(self._data(queries_for(nothing, 1, SEARCHING)).answers - nothing.offset)
        noisy = self.findings.noise >= NOISY or self.findings.floor > NOISY * varied
        layer = search(nothing, self._data, self.findings.scale, noisy, self.rng)
        found = finish(layer, self._data, self._weigh, self.findings.scale, noisy, self.rng)
        return replace(found, draw=self._draw)

    def appraise(self, layer: Layer) -> Attempt:
        """A model from elsewhere, as unsure as the best fit near it, or as far from that."""
        if reason := too_large(layer.dim, layer.outputs, len(layer.heads) - 1):
            raise Setback(f"on limited inputs it rests on a fit, and {reason}")
        dense = tuple(replace(head, W=Matrix(head.W.dense())) for head in layer.heads)
        data = self._weigh(layer, self._data(queries_for(layer, len(dense), FINISHING)))
        fit = with_uncertainty(converged(replace(layer, heads=dense), data), data, self.rng)
        uncertainty = {
            head: max(
                error,
                separation(head, near),
                relative(norm(head.v.dense() - near.v.dense()), head.v.norm),
            )
            for head, (near, error) in zip(layer.heads, fit.uncertainty.items(), strict=True)
        }
        return Attempt(layer, uncertainty, self._draw, fit.layer)

    def _draw(self, count: int, length: int) -> Array:
        """Tokens from soft to fairly sharp, with short entries that half precision holds."""
        sizes = self.findings.scale * 2 ** self.rng.uniform(0, self._octaves, (count, 1, 1))
        X = self.domain.project(sizes * self.rng.standard_normal((count, length, self.gateway.dim)))
        mantissa, exponent = np.frexp(X)
        return np.asarray(np.ldexp(np.trunc(mantissa * 256) / 256, exponent))

    def _weigh(self, layer: Layer, data: Data) -> Data:
        noise = self.findings.expected(rounding_gain(layer, data.X))
        return replace(data, weights=1 / noise[:, None])

    def _data(self, wanted: int) -> Data:
        if (count := wanted - len(self._X)) > 0:
            self.gateway.expect(count)
            X = self._draw(count, 3)
            answers = self.gateway.ask(X, extreme=True)
            self._X, self._answers = np.vstack([self._X, X]), np.vstack([self._answers, answers])
        sizes = lengths(self._X).max(axis=1)
        gain = sizes / rms(sizes) * rms(self._answers - self.findings.offset)
        return Data(self._X, self._answers, 1 / self.findings.expected(gain)[:, None])

    def _largest_entry(self) -> float:
        """The largest entries, up to any that we would send, that do not overflow."""
        signs = self.rng.choice([-1.0, 1.0], (4, 1, self.gateway.dim))
        size = 32 * self.findings.scale
        while size > self.findings.scale / 2:
            X = self.gateway.domain.shrink(size * signs)
            whole, half = np.split(self.gateway.ask_unchecked(np.vstack([X, X / 2])), 2)
            if np.isfinite(whole).all() and np.isfinite(half).all():
                noise = self.findings.expected(np.array(rms(whole)))
                if rms(whole - 2 * half + self.findings.offset) < 30 * noise:
                    break
            size /= np.sqrt(2)
        return float(size)
