"""The units' output vectors: those of the rank-one matrices in the span of the slopes.

They are found by a shifted power method from many starts at once (Kileel and Pereira's subspace
power method).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from headwise.errors import RecoveryError
from headwise.learners.network.slopes import Slopes
from headwise.learners.network.units import Hidden
from headwise.least_squares.solving import rough, unit
from headwise.reasons import Cause

INSIDE = 0.99  # the share of a unit's matrix that must lie in the span
SHIFT = 0.35  # it speeds the climb, which still converges
FIRST = 8  # steps from a start, in what is unexplained
LEG, LEGS = 4, 50  # steps between looks at which starts have settled
STILL = 1.5e-4  # a start has settled if it moves no further between two looks
IDLE = 2  # rounds in a row that find nothing new end the search
STARTS, FEWEST = 2, 32  # for each dimension of the span; and in a round, from what is unexplained


class Directions(NamedTuple):
    along: Tensor  # (m, 1 or 2, p): an orthonormal basis of the a_j
    outputs: Tensor  # (m, d): the o_j, whitened, of length one

    def matrices(self) -> Tensor:
        return (self.along[..., None] * self.outputs[:, None, None]).flatten(2).flatten(0, 1)


def find_directions(f: Hidden, slopes: Slopes) -> Directions:
    span = rest = slopes.span.float()
    p, found, starts = len(slopes.E), None, STARTS * len(span) + 10 * FEWEST
    idle, quick = 0, rough(span)
    while starts > 0 and idle < IDLE:
        before, idle = len(rest), idle + 1
        starts -= (count := max(FEWEST, min(len(rest), len(span) // 3)))
        a, o = unit(f.normal(count, p)).float(), unit(f.normal(count, f.sphere.dim)).float()
        a, o, _ = _climbed(a, o, rest.to(quick), FIRST, shift=0)
        if not len(o := _settled(*_settled(a, o, quick), span)[1]):
            continue
        inside = torch.einsum("kpd,nd->npk", span.view(len(span), p, -1), o)
        shares, axes = torch.linalg.eigh(inside @ inside.mT)
        width = found.along.shape[1] if found else 1 + int(shares[:, -2].median() > INSIDE)
        whole = shares[:, -width] > INSIDE
        new = Directions(axes[whole, :, -width:].mT, o[whole])
        found = _distinct(
            Directions(*map(torch.cat, zip(found, new, strict=True))) if found else new
        )
        if len(matrices := found.matrices()) >= len(span):
            break
        rest = torch.linalg.qr(span @ matrices.T, mode="complete").Q[:, len(matrices) :].T @ span
        idle *= len(rest) == before
    if not found:
        raise RecoveryError(Cause.NO_DIRECTIONS())
    return Directions(found.along.double(), found.outputs.double())


def _climbed(
    a: Tensor, o: Tensor, span: Tensor, steps: int, shift: float
) -> tuple[Tensor, Tensor, Tensor]:
    """After so many steps; and the share of each a ⊗ o that lies in the span."""
    for _ in range(steps):
        x = (a[:, :, None] * o[:, None]).flatten(1).to(span)
        inside = x @ span.T
        y = torch.addmm(x, inside, span, beta=-shift).float().view(len(a), a.shape[1], -1)
        for _ in range(2):
            o = unit((a[:, None] @ y)[:, 0])
            a = unit((y @ o[:, :, None])[..., 0])
    return a, o, inside.float().square().sum(1)


def _settled(a: Tensor, o: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
    """The starts that climb into the span."""
    still = max(STILL, torch.finfo(span.dtype).eps)
    moving, shares = torch.arange(len(a), device=a.device), a.new_zeros(len(a))
    for _ in range(LEGS):
        if not len(moving):
            break
        before = o[moving]
        a[moving], o[moving], shares[moving] = _climbed(a[moving], before, span, LEG, SHIFT)
        moving = moving[(o[moving] - before).norm(dim=1) > still]
    shares[moving] = 0
    return a[shares > INSIDE], o[shares > INSIDE]


def _distinct(found: Directions) -> Directions:
    along, outputs = found
    overlaps = torch.einsum("aip,bjp->abij", along, along).square().sum((2, 3)) / along.shape[1]
    kept = ~(overlaps * (outputs @ outputs.T).square() > INSIDE).tril(-1).any(1)
    return Directions(along[kept], outputs[kept])
