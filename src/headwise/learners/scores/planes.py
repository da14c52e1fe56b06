"""A head's rotating planes, fitted to its tables of scores at every shift at once.

Real keys and queries are often far stronger along one axis of a plane than along the other. The
table at one shift then barely shows the weak axes, although rotation brings them out, so the keys,
the queries and the angles must move together.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from headwise.arrays import Array, norm
from headwise.least_squares.driver import Step, descended
from headwise.models.rotary import as_planes, as_rows

STEPS = 6  # of Gauss–Newton
INNER = 60  # conjugate gradient steps in each
ENOUGH = 0.98  # a step that leaves this share of the misfit is the last


@dataclass(frozen=True)
class Planes:
    """The table at shift s is keys @ turned(s).T. Columns 2j and 2j + 1 make a plane."""

    keys: Array  # (rows, 2p)
    queries: Array  # (columns, 2p)
    angles: Array  # (p,)

    def turned(self, shifts: Array) -> Array:
        return _times(self.queries, np.exp(1j * shifts * self.angles))

    def in_order(self) -> "Planes":
        """The same tables, from angles that fall from at most π to at least 0."""
        angles = np.angle(np.exp(1j * self.angles))
        order = np.argsort(-np.abs(angles), kind="stable")
        keys, queries = (
            as_rows(np.where(angles < 0, x.conj(), x)[:, order])
            for x in map(as_planes, (self.keys, self.queries))
        )
        return Planes(keys, queries, np.abs(angles)[order])


def planes_of(R: Array) -> tuple[Array, Array]:
    """Columns in whose basis R turns one plane after another, and the angles."""
    values, vectors = np.linalg.eig(R)
    turning = values.imag > 0
    planes, angles = [vectors[:, turning].conj()], [np.angle(values[turning])]
    for angle in (0, np.pi):  # real eigenvectors pair up, and an odd one has a plane alone
        still = vectors[:, (values.imag == 0) & (np.angle(values) == angle)].real
        still = np.pad(still, [(0, 0), (0, still.shape[1] % 2)])
        planes.append(still[:, ::2] + 1j * still[:, 1::2])
        angles.append(np.full(planes[-1].shape[1], angle))
    return as_rows(np.hstack(planes)), np.concatenate(angles)


def fitted(start: Planes, rank: int, corners: dict[int, Array], noise: float) -> Planes:
    """The planes that best explain the top left corner of the table at each shift.

    The keys and the queries have that rank, and keep their spans. No noise is less than `noise`.
    """
    tables, shifts = np.array([*corners.values()]), np.array([*corners])[:, None, None]
    _, rows, columns = tables.shape
    left, right = _span(start.keys, rank, rows), _span(start.queries, rank, columns)
    cores = left[:rows].T @ tables @ right[:columns]
    outside = tables - left[:rows] @ cores @ right[:columns].T
    variances = np.sum(outside**2, axis=(1, 2), keepdims=True) / (rows * columns - rank**2)
    weights = 1 / np.sqrt(variances).clip(min=max(noise, 1e-15 * np.abs(tables).max(), 1e-100))
    keys, queries = left[:rows].T @ start.keys[:rows], right[:columns].T @ start.queries[:columns]
    fit = _PlanesGuess(Planes(keys, queries, start.angles), shifts, weights, weights * cores)
    fit = descended(fit, STEPS, ENOUGH)
    return Planes(left @ fit.planes.keys, right @ fit.planes.queries, fit.planes.angles)


def _span(matrix: Array, rank: int, rows: int) -> Array:
    """A basis of its columns, whose first rows are orthonormal by themselves."""
    span = np.linalg.svd(matrix, full_matrices=False)[0][:, :rank]
    return np.asarray(span @ np.linalg.pinv(np.linalg.qr(span[:rows], mode="r")))


def _times(rows: Array, factors: Array) -> Array:
    return as_rows(as_planes(rows) * factors)


def _inverse(gram: Array) -> Array:
    return np.asarray(np.linalg.inv(gram + (1e-12 * np.trace(gram) + 1e-100) * np.eye(len(gram))))


class _PlanesGuess:
    """Planes, and what they miss of the weighted tables."""

    def __init__(self, planes: Planes, shifts: Array, weights: Array, tables: Array) -> None:
        self.planes, self._data = planes, (shifts, weights, tables)
        self._turned = weights * planes.turned(shifts)
        self.residual = tables - planes.keys @ self._turned.mT
        self.misfit = norm(self.residual)

    def linearised(self, damping: float) -> Step["_PlanesGuess"]:
        return Step(lambda _: self._stepped())

    def _stepped(self) -> "_PlanesGuess":
        """After a step of Gauss–Newton, in which each kind of unknown has its own conditioner."""
        (shifts, weights, _), turned = self._data, self._turned
        keys, queries, angles = self.planes.keys, self.planes.queries, self.planes.angles
        turns, p = weights * np.exp(1j * shifts * angles), len(angles)
        back, slopes = _times(keys, turns.conj()), _times(turned, 1j * shifts)
        by_angle = (keys.T @ keys * (slopes.mT @ slopes).sum(0)).reshape(p, 2, p, 2).sum((1, 3))
        # An angle that the tables do not show stays within a radian at the farthest shift.
        prior = float(shifts.max()) ** 2
        grams = (turned.mT @ turned).sum(0), (back.mT @ back).sum(0), by_angle + prior * np.eye(p)
        inverses = list(map(_inverse, grams))

        def parts(x: Array) -> list[Array]:
            *both, last = np.split(x, [keys.size, keys.size + queries.size])
            return [*(part.reshape(-1, 2 * p) for part in both), last]

        def gradient(E: Array) -> Array:
            pulled = E.mT @ keys
            along = (pulled * slopes).sum((0, 1)).reshape(p, 2).sum(1)
            sums = (E @ turned).sum(0), _times(pulled, turns.conj()).sum(0), along
            return np.concatenate(sums, axis=None)

        def curvature(x: Array) -> Array:
            key, query, angle = parts(x)
            moved = key @ turned.mT + keys @ (_times(query, turns) + slopes * angle.repeat(2)).mT
            return np.asarray(gradient(moved) + prior * np.pad(angle, (len(x) - p, 0)))

        def conditioner(x: Array) -> Array:
            return np.concatenate(list(map(np.matmul, parts(x), inverses)), axis=None)

        target = gradient(self.residual)
        A, M = (LinearOperator((len(target),) * 2, f) for f in (curvature, conditioner))
        with np.errstate(all="ignore"):  # on tables of mere noise it can break down, and gives NaN
            step = cg(A, target, M=M, maxiter=INNER, rtol=1e-9)[0]
        key, query, angle = parts(step if np.isfinite(step).all() else np.zeros(len(step)))
        return _PlanesGuess(
            Planes(keys + key, queries + query, angles + angle), *self._data
        )._best_keys()

    def _best_keys(self) -> "_PlanesGuess":
        """The tables are linear in the keys, so this undoes most of a step's curvature."""
        planes, turned = self.planes, self._turned
        step = (self.residual @ turned).sum(0) @ _inverse((turned.mT @ turned).sum(0))
        return _PlanesGuess(Planes(planes.keys + step, planes.queries, planes.angles), *self._data)
