"""Scores from opposite steps, for layers that give a step of zero a score of its own.

Under rotary positions a copy of q scores differently at each distance. And where q is as long as a
token can be, the others must start from a shorter a·q. Both add the same to the scores of
a·q + u and a·q − u, so half their difference is u·k_h(q).
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from headwise.arrays import Array, dots, lengths, unit
from headwise.learners.scores.mixtures import Mixer

SIGNS = np.array([1, -1])[:, None, None]
AT_ONCE = 64  # last tokens whose answers are unmixed together
WIDEST = 1.5  # the spread of scores past which they starve some tokens of weight
FLOOR = 0.15  # of a weight's noise. A weight that reads as less would give a wild logarithm.
SHORTENINGS = 4  # of steps that are far past that
STARVING = 4.5  # a gap between the scores of a·q and q that leaves one of them too little weight
HALVINGS = 3  # of the steps, to close that gap
SHORTEST = 1e-3  # of the usual step


class OddAndEven(NamedTuple):
    """Both are (heads, rows, last tokens). Row i of a group is m − i places before the copies."""

    odd: Array  # u·k_h(q), for a row u of the mixer
    even: Array  # the score of a·q, less the log of the summed weights of q and its copies


class _Start(NamedTuple):
    """Where the steps start from, for each of some last tokens."""

    last: Array
    centres: Array
    copies: int
    answers: Array  # to steps of zero
    own: list[Array]  # the heads' values of q, if the centres are not q itself


@dataclass(frozen=True)
class Opposed:
    """Reads the scores of some heads, with steps of the length `size`."""

    mixer: Mixer
    heads: Array
    size: float

    def read(self, groups: int, last: Array, copies: int = 0) -> OddAndEven:
        """For the first groups of rows. `copies` of q move them that many places further back."""
        parts = [
            self._table(groups, last[at : at + AT_ONCE], copies)
            for at in range(0, len(last), AT_ONCE)
        ]
        return OddAndEven(*np.concatenate(parts, axis=3))

    def centres(self, last: Array) -> Array:
        """Each a·q, with the largest a up to 1 for which every a·q ± u fits in the domain."""
        u = self.size * self.mixer.rows.reshape(-1, last.shape[1])
        if (radius := 0.999 * self.mixer.g.access.domain.radius) == np.inf:
            return last
        along, square = np.abs(last @ u.T).max(axis=1), dots(last, last)
        spare = radius**2 - lengths(u).max() ** 2
        share = (np.sqrt(along**2 + square * spare) - along) / square
        return np.asarray(np.minimum(share, 1)[:, None] * last)

    def _table(self, groups: int, last: Array, copies: int, halvings: int = HALVINGS) -> Array:
        """Where a·q scores far from q, one starves the other. Shorter steps let a be nearer one."""
        start = self._start(last, copies)
        # Rotations are read from the even part too, which needs the centres as they are.
        may_halve = halvings and start.own and not self.mixer.g.findings.rotary
        found = np.empty((groups, 2, len(last), len(self.heads), self.mixer.rows.shape[1]))
        sizes, starved = np.full(len(last), self.size), np.zeros(len(last), bool)
        for group in range(groups):
            self._read_group(group, start, np.flatnonzero(~starved), sizes, found[group])
            if may_halve and not group:
                starved = np.abs(found[0, 1].mean(axis=2)).max(axis=1) > STARVING
        table = found.transpose(1, 3, 0, 4, 2).reshape(2, len(self.heads), -1, len(last))
        if starved.any():
            shorter = replace(self, size=self.size / 2)
            table[..., starved] = shorter._table(groups, last[starved], copies, halvings - 1)
        return table

    def _start(self, last: Array, copies: int) -> _Start:
        if np.array_equal(centres := self.centres(last), last):
            return _Start(last, centres, copies, self.mixer.g.alone(last), [])
        # The values of a·q − q are mostly in this answer, so their errors cancel.
        no_step = np.zeros((len(last), 1, 1))
        answers = self._ask(self.mixer.rows[:1], no_step, centres, last, copies)[0]
        own = np.stack([v.after(last) for v in self.mixer.values], axis=1)
        return _Start(last, centres, copies, answers, [own])

    def _read_group(
        self, group: int, start: _Start, unread: Array, sizes: Array, found: Array
    ) -> None:
        """Fill `found` at the last tokens `unread`, and adapt the `sizes` of their steps.

        Steps whose scores are far too wide for a head are asked again, shorter. The other heads
        keep their first reading, which is the less noisy.
        """
        steps = SIGNS * self.mixer.rows[group]
        wanted = np.ones((len(unread), len(self.heads), 1), bool)
        for _ in range(SHORTENINGS):
            if not len(unread):
                return
            size, last = sizes[unread, None, None], start.last[unread]
            answers = self._ask(steps, size, start.centres[unread], last, start.copies)
            unknown = [self.mixer.g.hidden(last, answers), *(x[unread] for x in start.own)]
            added = answers - start.answers[unread]
            odd, even = self._scores(self._weights(group, added, unknown) / size)
            found[:, unread] = np.where(wanted, (odd / size, even), found[:, unread])
            excess = np.sqrt(np.mean(odd**2, axis=2, keepdims=True)) / WIDEST
            sizes[unread] = self._resized(sizes[unread], excess.max(axis=(1, 2)))
            wanted &= excess > 1.5
            again = wanted.any(axis=(1, 2))
            unread, wanted = unread[again], wanted[again]

    def _scores(self, weights: Array) -> tuple[Array, Array]:
        """The odd and the even part, from the weights that the steps forth and back were given."""
        least = max(1e-9, FLOOR * min(self.mixer.noise, 0.3) / (weights.shape[3] + 1))
        weights = weights * SIGNS[..., None]
        rest = 1 - weights.sum(axis=3, keepdims=True)
        forth, back = np.log(weights.clip(min=least) / rest.clip(min=least)) / 2
        return forth - back, forth + back

    def _resized(self, sizes: Array, excess: Array) -> Array:
        """A last token with a large key gets shorter steps, here and in the later groups.

        Noise can shorten them too. So they grow back, and never get so short as to read only noise.
        """
        divisor = np.select([excess > 1.2, excess < 0.5], [excess.clip(max=3), 2 / 3], 1)
        shortest = self.size * np.clip(self.mixer.noise, SHORTEST, 1)
        return np.asarray(np.clip(sizes / divisor, shortest, self.size))

    def _ask(self, steps: Array, sizes: Array, centres: Array, last: Array, copies: int) -> Array:
        """The answers for each set of steps (m, d) and each last token, with its size of step."""
        (sets, m, d), batches = steps.shape, []
        count = max(1, self.mixer.g.access.chunk(m + copies + 1) // sets)
        for at in range(0, len(last), count):
            X = np.empty((sets, len(last[at : at + count]), m + copies + 1, d))
            X[:, :, m:] = last[at : at + count, None]
            np.multiply(sizes[at : at + count], steps[:, None], out=X[:, :, :m])
            X[:, :, :m] += centres[at : at + count, None]
            batches.append(self.mixer.g.ask(X))
        return np.concatenate(batches, axis=1)

    def _weights(self, group: int, added: Array, unknown: list[Array]) -> Array:
        """From what the heads add, which is known only apart from the directions `unknown`."""
        lead = np.broadcast_shapes(*(x.shape[:-2] for x in unknown))
        rows = unit(np.concatenate([np.broadcast_to(x, lead + x.shape[-2:]) for x in unknown], -2))
        if count := rows.shape[-2]:
            span = self.mixer.spans[group]
            inside = (rows.reshape(-1, len(span)) @ span).reshape(*rows.shape[:-1], -1)
            gram = rows @ rows.mT - inside @ inside.mT + 1e-14 * np.eye(count)
            along = rows @ added[..., None] - inside @ (added @ span)[..., None]
            added = added - (np.linalg.solve(gram, along).mT @ rows)[..., 0, :]
        shares = (added @ self.mixer.unmix[group]).reshape(
            2, added.shape[1], len(self.mixer.values), -1
        )
        return np.asarray(shares[:, :, self.heads])
