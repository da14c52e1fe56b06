"""Answers to random sequences of moderate tokens, gathered for least squares."""

from dataclasses import replace

import numpy as np

from headwise.arrays import Array, lengths, rms
from headwise.least_squares.dense import Data
from headwise.models.layer import Layer
from headwise.models.response import rounding_gain
from headwise.oracle.access import Access
from headwise.probing.findings import Findings


class Samples:
    def __init__(
        self, access: Access, findings: Findings, rng: np.random.Generator, up_to: float = 0
    ) -> None:
        """Tokens are drawn at the probe's scale and a little above, or `up_to` this size."""
        self._access, self._findings, self._rng = access, findings, rng
        # At d = 1, heads differ in sharpness alone.
        self._octaves = max(1.5 + 2 / access.dim**2, np.log2(max(up_to / findings.scale, 1)))
        self._X, self._answers = np.empty((0, 3, access.dim)), np.empty((0, len(findings.offset)))

    def draw(self, count: int, length: int) -> Array:
        """Fresh tokens from soft to fairly sharp, with short entries that half precision holds."""
        sizes = self._findings.scale * 2 ** self._rng.uniform(0, self._octaves, (count, 1, 1))
        mantissa, exponent = np.frexp(self._access.domain.sample(count, length, sizes, self._rng))
        return np.asarray(np.ldexp(np.trunc(mantissa * 256) / 256, exponent))

    def at_least(self, wanted: int) -> Data:
        """All the answers so far, after asking for more if there are fewer than `wanted`."""
        if (count := wanted - len(self._X)) > 0:
            self._access.ledger.expect(count, firm=False)
            X = self.draw(count, 3)
            answers = self._access.ask(X, extreme=True)
            self._X, self._answers = np.vstack([self._X, X]), np.vstack([self._answers, answers])
        sizes = lengths(self._X).max(axis=1)
        gain = sizes / rms(sizes) * rms(self._answers - self._findings.offset)
        return Data(self._X, self._answers, 1 / self._findings.expected_noise(gain)[:, None])

    def reweighted(self, layer: Layer, data: Data) -> Data:
        """The data with each answer weighted by the rounding that `layer` would give it."""
        noise = self._findings.expected_noise(rounding_gain(layer, data.X))
        return replace(data, weights=1 / noise[:, None])
