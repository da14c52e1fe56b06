"""The network's slopes along a few directions E, whose span holds one matrix for each unit.

At any point at right angles to E they are Σ_j a_j ⊗ o_j, where o_j is unit j's output vector. For a
plain unit a_j is a multiple of E w_j, and for a gated one it lies in a plane.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from headwise.errors import RecoveryError
from headwise.learners.network.units import Hidden
from headwise.least_squares.solving import unit
from headwise.reasons import Cause

DIRECTIONS = 12  # the span must be well short of their count times d
STEPS = [1.5 / 2.7**k for k in range(9)]  # long ones bend or cross kinks, and short ones drown
TRIED = 3  # points that choose the step
FEWEST = 200  # points, since a ReLU shows only which side of it each one is on
GROWTH = 1.15  # of the points, until the rank shows
SPARE = 1.25  # points for each dimension of the span
KINKED = 8  # times the bend at the straighter points
GAP = 2  # between the last singular value of the span and the first of the noise


@dataclass(frozen=True)
class Slopes:
    E: Tensor  # (p, d), orthonormal
    points: Tensor  # (n, d)
    values: Tensor  # (n, d)
    white: Tensor  # (d, d): it evens out the outputs
    slopes: Tensor  # (n, p, d), whitened
    span: Tensor  # (rank, p·d), orthonormal, of the slopes less their mean


def read_slopes(f: Hidden, max_units: int | None) -> Slopes:
    """At more and more points, until their rank stops growing."""
    d = f.sphere.dim
    p = min(DIRECTIONS, d * 3 // 8)
    most = min(p * d * 2 // 3, 2 * max_units if max_units else p * d)
    E = torch.linalg.qr(f.tensor(f.sphere.random(p)).T).Q.T

    def draw(count: int) -> Tensor:
        Z = f.tensor(f.sphere.random(count))
        return unit(Z - Z @ E.T @ E).mul(d**0.5)

    def differences(Z: Tensor, step: float) -> tuple[Tensor, Tensor]:
        """The slopes at each point, and how unequally the network bends along E there."""
        forth, back = (f(Z[:, None] + sign * step * E) for sign in (1, -1))
        return (forth - back) / (2 * step), (forth + back).std(1).norm(dim=1)

    tried = draw(TRIED)
    ladder = list[Tensor]()
    for step in STEPS:
        ladder.append(differences(tried, step)[0])
        errors = torch.stack(ladder).diff(dim=0)
        if len(errors) > 2 and (errors[-3:].flatten(1).norm(dim=1).log().diff() > 0.7).all():
            break  # rounding has taken over
    best = int(errors.flatten(1).norm(dim=1).argmin())
    Z, J, error, asked = tried[:0], errors.new_empty(0, p, d), errors[best], 0
    wanted = max(3 * d, FEWEST)
    while len(Z) <= SPARE * most + 2 and asked < 2 * SPARE * most + FEWEST:
        asked += len(more := draw(max(wanted - len(Z), 8)))
        parts = [differences(x, STEPS[best + 1]) for x in torch.split(more, 256)]
        slopes, bends = map(torch.cat, zip(*parts, strict=True))
        # A ReLU's kink within a step would add a dimension to the span.
        smooth = bends <= KINKED * bends.quantile(0.25)
        Z, J = torch.cat([Z, more[smooth]]), torch.cat([J, slopes[smooth]])
        rows = (J - J.mean(0)).flatten(0, 1)
        energies, axes = torch.linalg.eigh(rows.T @ rows / len(rows))
        floor = 1e-3 * energies.median() + 1e-8 * energies.mean() + 100 * error.square().mean()
        white = axes / (energies + floor).sqrt()
        noise = float((error @ white).norm()) / TRIED**0.5
        rows = (rows @ white).view(len(Z), -1)
        rank = _rank(gram := rows @ rows.T, noise)
        if (wanted := int(SPARE * rank) if rank else int(GROWTH * len(Z))) <= len(Z):
            energies, axes = (x[..., -rank:] for x in torch.linalg.eigh(gram))
            return Slopes(E, Z, f(Z), white, J @ white, (axes / energies.sqrt()).T @ rows)
    raise RecoveryError(Cause.ENDLESS_SLOPES(rank=most))


def _rank(gram: Tensor, noise: float) -> int:
    """At the widest gap above the rows' noise. It is zero if that needs more rows."""
    sizes = torch.linalg.eigvalsh(gram).flip(0).abs().sqrt()[: len(gram) * 19 // 20]
    if sizes[0] < 10 * noise:
        raise RecoveryError(Cause.NO_UNITS())
    least = 1e-6 * sizes[0]
    across = (sizes[:-1] > noise) & (sizes[1:] < 10 * noise + least)
    gaps = sizes[:-1] / sizes[1:].clamp(least) * across
    if gaps.max() >= GAP:
        return int(gaps.argmax()) + 1
    # Rarely active units can fill the gap, and then the faintest are left out.
    level, before = (sizes[int(len(gram) / SPARE * share)] for share in (1, 0.95))
    return int((sizes > 2 * GAP * level).sum()) if max(level / noise, before / level) < GAP else 0
