"""An approximate inverse of the polish's normal matrix, for points of mean zero and unit spread."""

import torch
from torch import Tensor

from headwise.least_squares.solving import Map, unit

PEAKS = 128  # the most points that each unit is given apart
AT_ONCE = 256  # units, which bounds the memory


def conditioner(
    Z: Tensor, u: Tensor, D: Tensor, moves: list[Tensor], outputs: Tensor, ridge: Tensor
) -> Map:
    """Units by units across each unit's own direction u, and apart for its length and its bias.

    D holds the slopes at the points Z. `moves` is what each length, and then each bias, changes.
    """
    kinds, overlaps = len(D), outputs @ outputs.T
    rows = (D - D.mean(1, keepdim=True)).mT.flatten(0, 1)
    peaks, places = rows.abs().topk(min(PEAKS, Z.shape[1] // 3) + 1)
    rows = rows.clamp(-peaks[:, -1:], peaks[:, -1:])
    gram = rows @ rows.T * overlaps.repeat(kinds, kinds)
    floor = ridge.flatten() + 1e-3 * gram.diagonal()
    across = torch.cholesky_inverse(torch.linalg.cholesky_ex(gram + floor.diag()).L)
    usual = (gram.diagonal() + floor) / overlaps.diagonal().repeat(kinds).clamp(min=1e-30)
    excess = (peaks[:, :-1].square() - peaks[:, -1:].square()) / usual[:, None].clamp(min=1e-30)
    flattened = _flattening(Z, u.mT.flatten(0, 1), places[:, :-1], excess)

    small = torch.stack([torch.stack([(a * b).sum(0) for a in moves]) for b in moves])
    small = small.permute(2, 0, 1) * overlaps.diagonal()[:, None, None]
    small = torch.linalg.inv(small + (0.1 * floor.view(kinds, -1).repeat(2, 1).T).diag_embed())

    def conditioned(G: Tensor) -> Tensor:
        along = (G[:, :-1] * u).sum(1, keepdim=True)
        V = flattened(across @ flattened((G[:, :-1] - u * along).mT.flatten(0, 1)))
        V = V.view(kinds, -1, V.shape[1]).mT
        both = torch.einsum("mab,bm->am", small, torch.cat([along[:, 0], G[:, -1]]))[:, None]
        V = V + u * (both[:kinds] - (V * u).sum(1, keepdim=True))
        return torch.cat([V, both[kinds:]], dim=1)

    return conditioned


def _flattening(Z: Tensor, u: Tensor, places: Tensor, excess: Tensor) -> Map:
    """(I + Σ excess·z zᵀ)^(−1/2) for each unit, over its own points z less their part along u.

    A unit that is rarely on owes most of its curvature to a few points.
    """
    axes = Z.new_empty(*places.shape, Z.shape[1])
    for some in (slice(j, j + AT_ONCE) for j in range(0, len(u), AT_ONCE)):
        z, own = Z[places[some]], unit(u[some])[:, None]
        z = torch.baddbmm(z, z @ own.mT, own, alpha=-1).mul_(excess[some, :, None].sqrt())
        energies, turn = torch.linalg.eigh(z @ z.mT)
        root = (1 + energies.clamp(min=0)).sqrt()
        axes[some] = (turn / (root * (1 + root)).sqrt()[:, None]).mT @ z
    return lambda V: V - (V[:, None] @ axes.mT @ axes)[:, 0]
