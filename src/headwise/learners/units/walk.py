"""Finding the kinks. z is odd in X, so the half circle cos t·X0 + sin t·X1 crosses every unit."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from headwise.arrays import Array, lengths, norm, rms, svd, unit
from headwise.errors import Setback
from headwise.models.layer import Layer
from headwise.models.network import features, token_size
from headwise.oracle.access import Access

GRID = 256  # points on the path, which show where to look
CROWDED = "two units' kinks are too near each other for the oracle's precision"
PATHS = 5
# A gradient's largest relative error. Units merge within it, so precise answers first try for less.
STRICT_ERROR, LOOSE_ERROR = 1e-5, 0.05
SPARE = 4  # queries past a gradient's size, which expose a step across a kink
CLEAR = 5  # a departure this many times the expected error is real
NOISY = 1e-11
SHRINKS = (0.5, 3, 20, 1e3, 1e5)  # of a step; the first is worth its risk only against noise
MAX_UNITS = 1_024


@dataclass(frozen=True)
class Noise:
    """Relative errors in T: the oracle's rounding, and that with the heads' errors."""

    rounding: float
    total: float

    @property
    def quiet(self) -> bool:
        return self.total <= NOISY


@dataclass(frozen=True)
class Kinks:
    normals: Array  # (m, D)
    signs: Array  # (m,)
    linear: Array  # (D,)
    errors: Array  # (m,): of each normal


@dataclass(frozen=True)
class Region:
    """Around X(t), T = gradient·z."""

    t: float
    z: Array
    gradient: Array
    error: float


def sequences(access: Access, layer: Layer, count: int, rng: np.random.Generator) -> Array:
    """Long enough for the heads' mean tokens to move apart, and with room within the bounds."""
    length = access.domain.length(2 * len(layer.heads) + 2)
    X = token_size(layer) * rng.standard_normal((count, length, layer.dim))
    return access.domain.project(1.6 * X) / 1.6


def walk(
    access: Access, layer: Layer, linear: Array, noise: Noise, rng: np.random.Generator
) -> Kinks:
    """Find every kink. If two are too near on one path, keep those found and draw another."""
    path = _Path(access, layer, noise, rng)
    for _ in range(PATHS - 1):
        with suppress(_Crowded):
            return _along(path, linear)
        path.redraw()
        path.max_error = min(30 * path.max_error, LOOSE_ERROR * path.steepness)
    return _along(path, linear)


class _Crowded(Setback):
    pass


def _along(path: _Path, linear: Array) -> Kinks:
    here = path.region(0.0, np.pi / GRID)
    ahead = [Region(np.pi, -here.z, 2 * linear - here.gradient, 2 * here.error)]
    regions = 0
    while ahead:
        jump, error = path.jump(here, ahead[-1])
        # Jumps can cancel, as in a bump, so equal gradients do not show that no kink is between.
        level = norm(jump) <= CLEAR * error / 2
        if level and path.explains(here, ahead[-1]):
            here = ahead.pop()
        elif level or not path.add_unit(here, ahead[-1], jump, error):
            ahead.append(path.region(*path.between(here, ahead[-1])))
            regions += 1
        if len(path.signs) > MAX_UNITS or regions > 30 + 3 * len(path.signs):
            raise Setback(
                f"the answers are too coarse to part the kinks, or there are over {MAX_UNITS:,}"
            )
    return Kinks(path.normals, path.signs, linear, path.errors)


class _Path:
    """The half circle, the answers on it, and the units found so far."""

    def __init__(
        self, access: Access, layer: Layer, noise: Noise, rng: np.random.Generator
    ) -> None:
        self.access, self.layer, self.rng = access, layer, rng
        self.width = (len(layer.heads) + 1) * layer.dim
        self.normals, self.signs, self.errors = np.empty((0, self.width)), np.empty(0), np.empty(0)
        self.redraw()
        self.quiet = noise.quiet
        # Precise answers have digits to spare, so there we allow for far more noise than was seen.
        size = max((30 if self.quiet else 1) * rms(self.answers), 1e-200)
        self.steepness = rms(self.answers) / rms(self.z) * np.sqrt(self.width) + 1e-100
        self.max_error = (STRICT_ERROR if self.quiet else LOOSE_ERROR) * self.steepness
        self.rounding, self.noise = size * noise.rounding, size * noise.total

    def redraw(self) -> None:
        self.ends = sequences(self.access, self.layer, 2, self.rng)
        self.t, self.z, self.answers = np.empty(0), np.empty((0, self.width)), np.empty(0)
        self.sample(np.linspace(0, np.pi, GRID))

    def at(self, t: Array) -> Array:
        return np.tensordot(np.column_stack([np.cos(t), np.sin(t)]), self.ends, 1)

    def sample(self, t: Array) -> tuple[Array, Array]:
        z, answers = self._ask(self.at(t))
        order = np.argsort(np.append(self.t, t))
        self.t, self.answers = np.append(self.t, t)[order], np.append(self.answers, answers)[order]
        self.z = np.vstack([self.z, z])[order]
        return z, answers

    def region(self, t: float, room: float) -> Region:
        """The gradient at t, where the next kink is likely `room` away or more."""
        X = self.at(np.array([t]))
        z, size = features(self.layer, X)[0], rms(X.ravel())
        basis = np.eye(X.size).reshape(-1, *X.shape[1:])
        slopes = (features(self.layer, X + 1e-6 * size * basis) - z) / (1e-6 * size)
        moves, sizes, _ = svd(slopes)
        if len(sizes) < self.width or sizes[-1] < 1e-6 * sizes[0]:
            raise Setback(
                "the heads' mean tokens do not span their space: heads are too alike, or too "
                "sharp, or `max_length` is under H + 1"
            )
        steps = np.vstack([np.eye(self.width), unit(self.rng.standard_normal((SPARE, self.width)))])
        steps = (steps / sizes.clip(min=0.03) @ moves.T).reshape(-1, *X.shape[1:])
        self.access.ledger.expect(int(self.width * (len(self.signs) + 4) * (np.pi - t) / (t + 0.3)))
        for shrink in SHRINKS[self.quiet :]:
            near, answers = self._ask(np.vstack([X, X + norm(z) * room / shrink * steps]))
            # The heads' errors are smooth, so differences lose them. T = gradient·z does not.
            trust = self.rounding / self.noise
            near = np.vstack([trust * near[0], near[1:] - near[0]])
            answers = np.append(trust * answers[0], answers[1:] - answers[0])
            left, sizes, right = svd(near)
            gradient = (answers @ left / sizes) @ right
            gradient += ((answers - near @ gradient) @ left / sizes) @ right
            if norm(answers - near @ gradient) <= CLEAR * self.rounding + self.noise * room:
                drift = 3 * self.noise / rms(z)
                if (error := self.rounding * norm(1 / sizes) + drift) > self.max_error:
                    raise _Crowded(CROWDED)
                return Region(t, z, gradient, error)
        raise Setback(
            "the answers are not piecewise linear in the heads found. A head whose effective value "
            "Σ_j w[j]·B[j,h] is zero does that, since T(X) − T(−X) hides it. So does an "
            "activation that is only nearly a ReLU, such as GELU on large inputs"
        )

    def jump(self, a: Region, b: Region) -> tuple[Array, float]:
        """What the known units leave of the change in the gradient, and its error."""
        before, after = np.sign(self.normals @ a.z), np.sign(self.normals @ b.z)
        known = (self.signs * (after - before) / 2) @ self.normals
        error = norm(np.append(self.errors[before != after], [a.error, b.error]))
        return b.gradient - a.gradient - known, error

    def add_unit(self, a: Region, b: Region, jump: Array, error: float) -> bool:
        """Whether the jump is one unit's: then that unit explains the answers round its kink."""
        low, high = a.t, b.t
        if (rising := jump @ b.z > 0) == (jump @ a.z > 0):
            return False
        for _ in range(10):
            t = np.linspace(low, high, 33)
            past = (features(self.layer, self.at(t)) @ jump > 0) == rising
            first = max(int(past.argmax()), 1)
            low, high = t[first - 1], t[first]
        before = self.normals, self.signs, self.errors
        self.normals = np.vstack([self.normals, jump])
        self.signs = np.append(self.signs, 2.0 * rising - 1)
        self.errors = np.append(self.errors, error)
        near = np.outer([a.t - low, b.t - low], [1e-5, 1e-3, 0.1])
        if self._departs(a, *self.sample(low + np.append(near, 0))).any():
            self.normals, self.signs, self.errors = before
        return len(self.signs) > len(before[1])

    def explains(self, a: Region, b: Region) -> bool:
        _, past_a, short_of_b = self._departures(a, b)
        return not (past_a & short_of_b).any()

    def between(self, a: Region, b: Region) -> tuple[float, float]:
        """A place just past the first unknown kink and short of the last, and the room there."""
        for _ in range(12):
            t, past_a, short_of_b = self._departures(a, b)
            if (past_a & short_of_b).any():
                i = 1 + int((past_a & short_of_b).argmax())
                room = 0.3 * min(t[i + 1] - t[i], np.pi / GRID)
                return t[i] + room, room
            i = 1 + int(np.append(past_a, True).argmax())
            self.sample(np.linspace(t[i - 1], t[i], 9)[1:-1])
        raise _Crowded(CROWDED)

    def _departures(self, a: Region, b: Region) -> tuple[Array, Array, Array]:
        """The places from a to b, and which of those inside a, and then b, does not explain."""
        inside = (self.t > a.t) & (self.t < b.t)
        z, answers = self.z[inside], self.answers[inside]
        t = np.concatenate([[a.t], self.t[inside], [b.t]])
        return t, self._departs(a, z, answers), self._departs(b, z, answers)

    def _departs(self, region: Region, z: Array, answers: Array) -> Array:
        """Which answers the region's gradient and the known units do not explain."""
        inputs = z @ self.normals.T
        crossed = np.sign(inputs) != np.sign(self.normals @ region.z)
        predicted = z @ region.gradient + (crossed * np.abs(inputs)) @ self.signs
        errors = np.hypot(region.error, lengths(crossed * self.errors))
        expected = self.noise + errors * lengths(z - region.z) / np.sqrt(self.width)
        return np.asarray(np.abs(answers - predicted) > CLEAR * expected)

    def _ask(self, X: Array) -> tuple[Array, Array]:
        return features(self.layer, X), self.access.ask(X, extreme=True)[:, 0]
