"""What the curves leave open: the weights along E, and a gated unit's second input."""

import torch
from torch import Tensor

from headwise.learners.network.curves import SMOOTH
from headwise.learners.network.directions import Directions
from headwise.learners.network.slopes import Slopes
from headwise.learners.network.units import Inputs
from headwise.least_squares.solving import conjugate_gradients, solved, unit, with_one

INNER = 40  # steps of conjugate gradients


def whole_inputs(
    slopes: Slopes, found: Directions, signals: Tensor, W: Tensor, name: str
) -> tuple[Inputs, Tensor]:
    """With the whitened outputs. W, (m, d + 1), is what the activation reads, across E."""
    X = with_one(slopes.points)
    y, rising = (curve(W @ X.T) for curve in SMOOTH[name][:2])
    if signals.shape[1] == 1:
        weights, centred = W[None].clone(), _centred(rising)[:, None]
        along = [(signals * centred).sum(2) / centred.square().sum(2).clamp(min=1e-300)]
    else:
        *along, second = _gated(X, signals, y, rising)
        weights, y = torch.stack([W, second]), y * (second @ X.T)
    # The slopes show only the product of those weights and the output's length. Values show that.
    y = y - y @ torch.linalg.pinv(X, rtol=1e-9).T @ X.T
    overlaps, values = found.outputs @ found.outputs.T, slopes.values @ slopes.white
    lengths = solved(y @ y.T * overlaps, (y * (found.outputs @ values.T)).sum(1))
    for weight, part in zip(weights, along, strict=True):
        inside = ((part / lengths[:, None])[:, None] @ found.along)[:, 0].nan_to_num(0, 0, 0)
        # A faint unit's length is poorly known, and must not make these dwarf the other weights.
        excess = (inside.norm(dim=1) / weight[:, :-1].norm(dim=1)).nan_to_num(1).clamp(min=1)
        weight[:, :-1] += inside / excess[:, None] @ slopes.E
    return Inputs(weights.mT.contiguous(), name), lengths[:, None] * found.outputs


def _gated(X: Tensor, signals: Tensor, y: Tensor, rising: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """E g, E u and the rest of u, from signals that are act′·(u·z)·E g + act·E u."""
    signals, y = _centred(signals), _centred(y)
    mix = unit(solved(signals @ signals.mT, signals @ y[..., None])[..., 0])  # across E g
    gate, own = torch.stack([-mix[:, 1], mix[:, 0]], dim=1), unit(y)
    across, along = ((x[:, None] @ signals)[:, 0] for x in (mix, gate))
    inverse = torch.linalg.pinv(X.T @ X, rtol=1e-9, hermitian=True)

    def share(rows: Tensor) -> Tensor:
        return (rows * own).sum(1, keepdim=True)

    def pulled(rows: Tensor) -> Tensor:
        return (rising * (_centred(rows) - own * share(rows))) @ X

    u = conjugate_gradients(
        lambda u: pulled(rising * (u @ X.T)), pulled(along), lambda u: u @ inverse, INNER, 1e-4
    )
    both = share(across) * mix + share(along - rising * (u @ X.T)) * gate
    return gate, both / y.norm(dim=1, keepdim=True), u


def _centred(rows: Tensor) -> Tensor:
    return rows - rows.mean(-1, keepdim=True)
