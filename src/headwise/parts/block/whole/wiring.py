"""How a block joins its network to its attention: the offset between them, and the second norm."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from scipy.optimize import brentq

from headwise.arrays import Array, lengths, norm, rms, svd
from headwise.errors import RecoveryError, Setback
from headwise.least_squares.driver import Step, descended
from headwise.models.feed_forward import FeedForward
from headwise.models.layer import Layer
from headwise.models.sphere import Sphere
from headwise.oracle.access import Access
from headwise.parts.block.whole.reach import ROWS, Reach
from headwise.reasons import Cause

LARGER = 4  # the second size of token, at which the network must give the same
SLOPES = 768  # queries for its slopes. Each point takes d, and there are three at least.
STEPS, STALL, DAMPING = 30, 0.95, 0.1
BLIND = 20  # times less than usual: the network all but ignores such a direction
TURNS = 2  # between those directions and the others
SAME = 3e-3  # the share of what the block adds by which the two sizes may differ, beside noise
ARCS, CUTS, ZOOMS = 4, 8, 7  # of the search for a jump
SHOWN = 100  # times the root of eps: on a larger h, eps shows too little to be fitted
SHORTENINGS = 6
RUNG = 5  # between the sizes of h on which the offset is refined


@dataclass(frozen=True)
class _FewUnknowns:
    """A guess at a small problem. `residuals` maps rows of unknowns to rows of residuals."""

    x: Array
    residuals: Callable[[Array], Array]
    slopes: Array | Callable[[Array], Array]  # of the residual, with a row for each unknown
    floor: float = 0  # the least curvature by which an unknown is damped

    @cached_property
    def residual(self) -> Array:
        return np.asarray(self.residuals(self.x[None])[0])

    @property
    def misfit(self) -> float:
        return norm(self.residual)

    def linearised(self, damping: float) -> Step["_FewUnknowns"]:
        J = self.slopes(self.x) if callable(self.slopes) else self.slopes
        gram, gradient = J @ J.T, J @ self.residual

        def take(damping: float) -> _FewUnknowns:
            ridge = np.diag(damping * gram.diagonal().clip(min=self.floor) + 1e-300)
            return replace(self, x=self.x - np.linalg.solve(gram + ridge, gradient))

        return Step(take, least=1e-6)


def _differences(f: Callable[[Array], Array], steps: Array, x: Array) -> Array:
    """The slopes of f at x. An unknown with a step of zero has none, whatever f's rounding."""
    moved = f(x + np.eye(len(x) + 1, len(x)) * steps)
    return np.asarray((moved[:-1] - moved[-1]) / np.where(steps, steps, np.inf)[:, None])


def find_reach(access: Access, layer: Layer, rng: np.random.Generator) -> tuple[Reach, Sphere]:
    """The way to the network, and the sphere on which its inputs lie."""
    d, centred = layer.dim, Sphere(layer.dim, True, rng)
    x = centred.random(ROWS)
    added = rms(access.ask(x[:, None]) - x)
    Z = centred.random(max(3, SLOPES // d))
    serial, misfit = _with_offset(access, Reach.of(layer, False, added), centred, Z)
    parallel = replace(serial, offset=np.zeros(d), parallel=True)
    gap = norm(
        parallel.answers(access, Z) - parallel.resized(LARGER * serial.size).answers(access, Z)
    )
    reach = parallel if gap < misfit / 2 else serial

    Z = centred.random(ROWS)
    here, shifted, turned = (reach.answers(access, Z + x / 2) for x in (0, 1, centred.random(ROWS)))
    far, loud = reach.resized(LARGER * reach.size), LARGER * noise_of(access, reach, centred)
    if rms(here - here.mean(axis=0)) < loud:
        raise RecoveryError(Cause.NO_UNITS())
    if (gap := rms(far.answers(access, Z) - here)) > SAME * added + 3 * loud:
        share = gap / rms(here)
        raise Setback(
            f"what is left beside the attention changes by {share:.0%} with a token's size"
        )
    return reach, Sphere(d, rms(shifted - here) < rms(turned - here) / 3, rng)


def _with_offset(access: Access, reach: Reach, sphere: Sphere, Z: Array) -> tuple[Reach, float]:
    """With the right offset, the tokens' size makes no difference to the network."""

    def added(at: Reach, offsets: Array, Z: Array = Z) -> Array:
        x = at.tokens(Z, offsets[:, None]).reshape(-1, Z.shape[1])
        return np.asarray(access.ask(x[:, None]) - at.half(x)).reshape(len(offsets), -1)

    far, farther = (reach.resized(LARGER**k * reach.size) for k in (1, 2))
    # There the offset barely moves the network's input, so these slopes are those at the solution.
    slopes = _differences(
        partial(added, farther), np.full(Z.shape[1], farther.size / 4), reach.offset
    )
    slopes *= LARGER * (LARGER - 1)
    floor = float(np.median(lengths(slopes)) ** 2)
    start = _FewUnknowns(reach.offset, lambda c: added(reach, c) - added(far, c), slopes, floor)
    found = descended(start, STEPS, STALL, DAMPING)
    if not len(blind := _blind(slopes)):
        return replace(reach, offset=found.x), found.misfit

    # Directions that the network ignores still count in its norm, most for points along them.
    points = sphere.random(3 * len(blind) // 2 + 2)
    points = sphere.nearest(points + sphere.nearest(points @ blind.T @ blind))

    def gaps(offset: Array, moves: Array) -> Array:
        offsets = offset + moves @ blind
        return added(reach, offsets, points) - added(far, offsets, points)

    steps = np.full(len(blind), reach.size / 20)
    for _ in range(TURNS):
        moved = partial(gaps, found.x)
        along = _FewUnknowns(0 * steps, moved, _differences(moved, steps, 0 * steps))
        offset = found.x + descended(along, STEPS, 0.5, DAMPING / 1000).x @ blind
        found = descended(replace(start, x=offset), STEPS, STALL, DAMPING)
    return replace(reach, offset=found.x), found.misfit


def _blind(slopes: Array) -> Array:
    """Directions of the offset, at right angles to its mean, that barely change the answers."""
    directions, sizes, _ = svd(np.column_stack([slopes, np.full(len(slopes), norm(slopes))]))
    return np.asarray(directions.T[sizes < np.median(sizes) / BLIND][-ROWS:])


def noise_of(access: Access, reach: Reach, sphere: Sphere) -> float:
    """The length of an answer's noise. A slightly larger token is rounded otherwise."""
    Z = sphere.random(ROWS)
    both = (reach.resized(reach.size * x).answers(access, Z) for x in (1, 1.003))
    return rms(np.subtract(*both))


def require_no_jump(access: Access, reach: Reach, sphere: Sphere, allowed: float) -> None:
    """Follow the largest change along some arcs. Only a jump outlasts the cutting."""
    ends, arcs = sphere.random(2 * ARCS).reshape(2, ARCS, 1, -1), np.arange(ARCS)
    for _ in range(ZOOMS):
        Z = ends[0] + np.linspace(0, 1, CUTS + 1)[:, None] * (ends[1] - ends[0])
        answers = reach.answers(access, sphere.nearest(np.vstack([*Z]))).reshape(Z.shape)
        changes = np.diff(answers, axis=1)
        changes = lengths(changes - np.median(changes, axis=1, keepdims=True))
        ends = np.array([Z[arcs, changes.argmax(axis=1) + x, None] for x in (0, 1)])
    if changes.max() > allowed:
        raise RecoveryError(Cause.EXPERTS())


def settled(
    access: Access, reach: Reach, network: FeedForward, sphere: Sphere
) -> tuple[Reach, FeedForward]:
    """With the offset and each norm's eps fitted to small inputs, on which they show most."""
    d, root = sphere.dim, np.sqrt(reach.before.eps)
    count = max(8, SLOPES // d)
    while (size := reach.size / RUNG) > root and not reach.parallel:
        x = _giving(reach, size * sphere.random(count))
        reach, network = _fitted(
            access, reach.resized(size), network, x, [False, size < SHOWN * root]
        )
    Z = np.geomspace(root / 3, RUNG * root, count)[:, None] * sphere.random(count)
    x = np.vstack([Z, _giving(reach, Z)])
    return _fitted(access, reach.resized(root), network, x, [True, True])


def _giving(reach: Reach, small: Array) -> Array:
    """Tokens for which the network's input is about as short as these vectors."""
    if reach.parallel:
        return small

    def excess(size: float) -> float:
        zero = reach.before.centred(reach.offset @ reach.resized(size).inverse)
        return float(np.mean(zero**2) + reach.before.eps - size**2)

    low = np.sqrt(reach.before.eps) / 2
    size = brentq(excess, low, 4 * (low + norm(reach.summed) + norm(reach.offset)), rtol=1e-9)
    zero, steps = (x @ reach.resized(size).inverse for x in (-reach.offset, small))
    # If Σv is singular, as when heads share values, a step can be far too long for that slope.
    for _ in range(SHORTENINGS):
        steps *= np.sqrt(lengths(small) / lengths(reach.half(zero + steps))).clip(max=1)[:, None]
    return np.asarray(zero + steps)


def _fitted(
    access: Access, reach: Reach, network: FeedForward, x: Array, with_eps: list[bool]
) -> tuple[Reach, FeedForward]:
    """The unknowns are the relative change in each eps, and the change in the offset."""
    answers = access.ask(x[:, None])

    def with_(change: Array) -> tuple[Reach, FeedForward]:
        first, second = (
            replace(x, eps=x.eps * (1 + share if share > 0 else np.exp(max(share, -5))))
            for x, share in zip((reach.before, network.norm), change, strict=False)
        )
        return replace(reach, before=first), replace(network, norm=second)

    def residuals(changes: Array) -> Array:
        found = np.empty((len(changes), *x.shape))
        for shares in np.unique(changes[:, :2], axis=0):
            now, net = with_(shares)
            rows = (changes[:, :2] == shares).all(axis=1)
            moved = now.entering(x) + (0 if reach.parallel else changes[rows, None, 2:])
            found[rows] = answers - now.half(x) - net(moved)
        return found.reshape(len(changes), -1)

    steps = np.append(
        1e-3 * np.array(with_eps), [1e-3 * reach.size] * (x.shape[1] * (not reach.parallel))
    )
    start = _FewUnknowns(np.zeros(len(steps)), residuals, partial(_differences, residuals, steps))
    change = descended(start, STEPS, 0.5, DAMPING / 1000).x
    reach, network = with_(change)
    moved = np.resize(change[2:], x.shape[1])
    return replace(reach, offset=reach.offset + moved), replace(
        network, offset=network.offset - moved
    )
