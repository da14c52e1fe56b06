"""Each head's rotation, from the same steps read at greater and greater distances.

The table of scores is (steps' keys) @ (last tokens' queries). Moving the steps s places back turns
it into keys @ Rˢ @ queries, which gives R in the basis of those factors. Nothing is assumed of
the angles, or of which coordinates pair up.
"""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp, softmax

from headwise.arrays import Array, norm, svd
from headwise.errors import OracleError
from headwise.learners.scores.low_rank import CLEAR, rank_above_noise
from headwise.learners.scores.opposed import OddAndEven, Opposed
from headwise.learners.scores.planes import Planes, fitted, planes_of
from headwise.learners.scores.tables import SPARE
from headwise.models.matrix import Matrix
from headwise.models.rotary import Rotary, as_planes, as_rows

RATIO = 4  # between shifts, so that each one's angles are well predicted by the one before
SURPRISE = 0.3  # a shift that misses its prediction by this share meets a mask, or other angles
FAINT = 3 * CLEAR  # of the largest singular value that noise gives
STEPS = 3  # of Gauss–Newton, for each new shift


def read_rotations(
    reader: Opposed,
    last: Array,
    tables: list[Matrix],
    noise: Array,
    to_tokens: Array,
    to_last: Array,
    longest: int,
) -> list[Rotary]:
    """`to_tokens` and `to_last` take the tables' rows and columns to the tokens' coordinates."""
    count, m, _ = reader.mixer.rows.shape
    rotations = list(map(_Rotation, tables, noise))
    wanted = int(SPARE * max(len(x.R) for x in rotations)) + 24
    groups, last = min(count, -(-wanted // m)), last[:wanted]
    readings = {0: reader.read(1, last)}
    for shift in _shifts(longest - m - 1):
        try:
            reading = reader.read(groups, last, shift)
        except OracleError:  # the check will find how long a sequence may be
            break
        misses = [x.miss(shift, odd) for x, odd in zip(rotations, reading.odd, strict=True)]
        if shift > 1 and np.median(misses) > SURPRISE:
            break
        readings[shift] = reading
        for rotation, odd in zip(rotations, reading.odd, strict=True):
            rotation.add(shift, odd)
    centres = reader.centres(last)
    found = [
        _rotary(x.planes(), m - np.arange(count * m) % m, to_tokens, to_last) for x in rotations
    ]
    return [_with_key_bias(x, h, readings, centres, last) for h, x in enumerate(found)]


def _shifts(farthest: int) -> list[int]:
    farthest = max(farthest, 1)
    count = int(np.ceil(np.log(farthest) / np.log(RATIO))) + 1
    return sorted({round(shift) for shift in np.geomspace(1, farthest, count)})


class _Rotation:
    """One head's table as `keys @ queries`, and the rotation R between them."""

    def __init__(self, table: Matrix, noise: float) -> None:
        span, core = np.linalg.qr(table.factors[0])
        left, sizes, right = svd(core @ table.factors[1] if len(table.factors) == 2 else core)
        rank = len(sizes) if len(table.factors) == 2 else rank_above_noise(core, np.array(noise))
        self.keys, self.queries = span @ left[:, :rank] * sizes[:rank], right[:rank]
        self.R = np.eye(len(self.queries))
        self._noise, self._corners = noise, dict[int, Array]()
        self._measured: dict[int, tuple[Array, float]] = {}  # keys @ Rˢ, and its noise

    def miss(self, shift: int, scores: Array) -> float:
        rows, columns = scores.shape
        values, vectors = np.linalg.eig(self.R)
        power = (vectors * np.exp(1j * shift * np.angle(values))) @ np.linalg.inv(vectors)
        turned = self.keys[:rows] @ power.real
        return norm(scores - turned @ self.queries[:, :columns]) / (norm(scores) or 1)

    def add(self, shift: int, scores: Array) -> None:
        self._corners[shift], queries = scores, self.queries[:, : scores.shape[1]]
        turned = scores @ (inverse := np.linalg.pinv(queries))
        spare = len(scores) * max(scores.shape[1] - len(queries), 1)
        noise = norm(scores - turned @ queries) / np.sqrt(spare) + 1e-16 * np.abs(scores).max()
        self._measured[shift] = turned, noise * norm(inverse) / np.sqrt(len(queries)) + 1e-150
        for _ in range(STEPS):
            self._improve()

    def _improve(self) -> None:
        """In R's eigenbasis, a change in entry (a, b) moves that of Rˢ by Σ_j λ_aʲ λ_bˢ⁻¹⁻ʲ."""
        values, vectors = np.linalg.eig(self.R)
        angles, inverse = np.angle(values), np.linalg.inv(vectors)
        half = (angles[:, None] - angles) / 2
        change, total = np.zeros(self.R.shape, complex), np.zeros(self.R.shape)
        for shift, (turned, noise) in self._measured.items():
            keys, power = (
                self.keys[: len(turned)],
                (vectors * np.exp(1j * shift * angles)) @ inverse,
            )
            # Directions that are weaker than the noise keep the rotation that they have.
            gram = keys.T @ keys + len(keys) * noise**2 * np.eye(len(self.R))
            missed = (
                inverse @ np.linalg.solve(gram, keys.T @ (turned - keys @ power.real)) @ vectors
            )
            gain = shift * np.sinc(shift * half / np.pi) / np.sinc(half / np.pi)
            gain = gain * np.exp(0.5j * (shift - 1) * (angles[:, None] + angles))
            weight = (min(x for _, x in self._measured.values()) / noise) ** 2
            change, total = change + weight * gain.conj() * missed, total + weight * abs(gain) ** 2
        self.R = (vectors @ (np.diag(np.exp(1j * angles)) + change / total) @ inverse).real

    def planes(self) -> Planes:
        """R's planes, which are then fitted to all that was read."""
        basis, angles = planes_of(self.R)
        queries = (np.linalg.pinv(basis) @ self.queries).T
        found = Planes(self.keys @ basis, queries, angles)
        if self._corners:
            rows, columns = self._corners[1].shape
            corners = {0: self.keys[:rows] @ self.queries[:, :columns], **self._corners}
            found = fitted(found, len(self.R), corners, self._noise)
        return _without_flips(found.in_order(), self._noise)


def _without_flips(planes: Planes, noise: float) -> Planes:
    """A direction of mere noise may seem to change its sign at each position, an angle of π."""
    keys, queries = as_planes(planes.keys), as_planes(planes.queries)
    sizes = np.linalg.norm(keys, axis=0) * np.linalg.norm(queries, axis=0)
    faint = sizes < FAINT * noise * (np.sqrt(len(keys)) + np.sqrt(len(queries)))
    if (kept := ~(faint & np.isclose(planes.angles, np.pi))).any():
        return Planes(as_rows(keys[:, kept]), as_rows(queries[:, kept]), planes.angles[kept])
    return planes


def _rotary(planes: Planes, distances: Array, to_tokens: Array, to_last: Array) -> Rotary:
    """With no key bias. `distances` are those at which the table's rows were read."""
    key = as_rows(as_planes(planes.keys) * np.exp(1j * distances[:, None] * planes.angles))
    key = np.pad(to_tokens @ key, [(0, 1), (0, 0)])
    return Rotary(key, planes.queries.T @ to_last, planes.angles)


def _with_key_bias(
    rotary: Rotary, h: int, readings: dict[int, OddAndEven], centres: Array, last: Array
) -> Rotary:
    """The key bias adds to the scores whatever the step, so it is in their even part."""
    queries, m = last @ rotary.query[:, :-1].T + rotary.query[:, -1], readings[0].even.shape[1]
    queries, bias = queries.view(complex), np.zeros(rotary.key.shape[1])

    likely = np.linalg.norm(rotary.key.view(complex), axis=0).repeat(2)  # an ordinary token's key

    def linearised(shift: int) -> Array:
        turns = np.exp(1j * np.arange(shift + m + 1)[:, None, None] * rotary.angles)
        copies, steps = np.split((turns * queries).view(float), [shift + 1])
        own = np.sum(copies * (last @ rotary.key[:-1] + bias), axis=2)
        scores = np.sum(steps * (centres @ rotary.key[:-1] + bias), axis=2) - logsumexp(own, axis=0)
        slopes = steps - np.sum(softmax(own, axis=0)[..., None] * copies, axis=0)
        both = np.dstack([slopes, readings[shift].even[h, :m][::-1] - scores])
        # Errors in the values shift each step's score alike for every q, so that is left out.
        both -= both.mean(axis=1, keepdims=True)
        # The scores of one query also share an error. Each part is weighted by its own misfit.
        parts = [both.mean(axis=0), *(both - both.mean(axis=0))[1:]]
        return np.vstack([x / (x[:, -1].std() or 1) for x in parts])

    for count in [*range(1, len(readings)), *[len(readings)] * STEPS]:
        slopes, missed = np.hsplit(np.vstack([*map(linearised, list(readings)[:count])]), [-1])
        left, sizes, right = svd(slopes * likely)
        parts = left.T @ (target := missed[:, 0] + slopes @ bias)
        noise = norm(target - left @ parts) / np.sqrt(len(target))
        seen = np.minimum(np.abs(parts), sizes) > CLEAR * noise
        bias = (parts[seen] / sizes[seen]) @ right[seen] * likely
    return replace(rotary, key=np.vstack([rotary.key[:-1], bias]))
