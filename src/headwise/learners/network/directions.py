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
from headwise.least_squares.solving import unit
from headwise.reasons import Cause

INSIDE = 0.99  # the share of a unit's matrix that must lie in the span
SHIFT = 0.35  # it speeds the climb, which still converges
LEG, LEGS = 8, 25  # steps between looks at which starts have settled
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
    idle = 0
    while starts > 0 and idle < IDLE:
        before, idle = len(rest), idle + 1
        starts -= (count := max(FEWEST, min(len(rest), len(span) // 3)))
        a, o = unit(f.normal(count, p)).float(), unit(f.normal(count, f.sphere.dim)).float()
        o = _settled(*_climbed(a, o, rest, shift=0)[:2], span)
        if not len(o):
            continue
        inside = torch.einsum("kpd,nd->npk", span.view(len(span), p, -1), o)
        shares, axes = torch.linalg.eigh(inside @ inside.mT)
        width = found.along.shape[1] if found else 1 + int(shares[:, -2].median() > INSIDE)
        new = Directions(axes[..., -width:].mT, o)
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


def _climbed(a: Tensor, o: Tensor, span: Tensor, shift: float) -> tuple[Tensor, Tensor, Tensor]:
    """After one leg; and the share of each a ⊗ o that lies in the span."""
    for _ in range(LEG):
        x = (a[:, :, None] * o[:, None]).flatten(1)
        inside = x @ span.T
        y = torch.addmm(x, inside, span, beta=-shift).view(len(a), a.shape[1], -1)
        for _ in range(2):
            o = unit((a[:, None] @ y)[:, 0])
            a = unit((y @ o[:, :, None])[..., 0])
    return a, o, inside.square().sum(1)


def _settled(a: Tensor, o: Tensor, span: Tensor) -> Tensor:
    """The output vectors of the starts that climb into the span."""
    moving, shares = torch.arange(len(a), device=a.device), a.new_zeros(len(a))
    for _ in range(LEGS):
        before = o[moving]
        a[moving], o[moving], shares[moving] = _climbed(a[moving], before, span, SHIFT)
        if not len(moving := moving[(o[moving] - before).norm(dim=1) > 3e-4]):
            break
    shares[moving] = 0
    return o[shares > INSIDE]


def _distinct(found: Directions) -> Directions:
    along, outputs = found
    overlaps = torch.einsum("aip,bjp->abij", along, along).square().sum((2, 3)) / along.shape[1]
    kept = ~(overlaps * (outputs @ outputs.T).square() > INSIDE).tril(-1).any(1)
    return Directions(along[kept], outputs[kept])
