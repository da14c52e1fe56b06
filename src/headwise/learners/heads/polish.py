"""Least squares on each head's key, query and rotation, against all the scores that were read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from headwise.arrays import Array
from headwise.learners.heads.readings import Scores
from headwise.learners.scores.planes import planes_of
from headwise.least_squares.autograd import HeadsGuess
from headwise.least_squares.driver import descended
from headwise.least_squares.solving import with_one
from headwise.models.matrix import Matrix, stacked
from headwise.models.rotary import Rotary

STEPS, STALL, DAMPING = 10, 0.8, 1e-4

# From the third weight and some distances, to the matrices (heads, distances, 2p, 2p).
Turns = Callable[[Tensor, Array], Tensor]


@dataclass(frozen=True)
class Scoring:
    """Every head's key and query, (heads, d + 1, 2p), and what turns them."""

    weights: list[Tensor]
    turns: Turns
    misfit: float = np.inf

    @classmethod
    def in_planes(cls, heads: list[Rotary], rotary: bool, device: torch.device) -> Self:
        size = len(heads[0].key)
        key, query = stacked([Matrix(x.key, x.query) for x in heads], size, size)
        angles = np.array(
            [[np.pad(x.angles, (0, key.shape[2] // 2 - len(x.angles)))] for x in heads]
        )
        weights = [torch.tensor(x.copy(), device=device) for x in (key, query.mT, angles)]
        return cls(weights if rotary else weights[:2], _by_angles)

    def loosened(self) -> "Scoring":
        """With any matrix for the rotation, since planes with like angles are slow to part.

        The keys become orthonormal, so that each of its rows meets even data.
        """
        key, query, angles = self.weights
        (span, core), eye = torch.linalg.qr(key), torch.eye(key.shape[2]).to(key)
        R = eye + core @ (_by_angles(angles, np.ones(1))[:, 0] - eye) @ torch.linalg.pinv(
            core, 1e-9
        )
        return Scoring([span.contiguous(), query @ core.mT, R], _by_powers)

    def heads(self) -> list[Rotary]:
        arrays = [x.cpu().numpy() for x in self.weights]
        if self.turns is _by_angles:
            angles = arrays[2][:, 0] if arrays[2:] else 0 * arrays[0][:, 0, ::2]
            return list(map(Rotary, arrays[0], arrays[1].mT, angles))
        return [
            Rotary(key @ basis, np.linalg.pinv(basis) @ query.T, angles)
            for key, query, (basis, angles) in zip(
                *arrays[:2], map(planes_of, arrays[2]), strict=True
            )
        ]

    @torch.inference_mode(False)  # a caller's would rule out derivatives
    def fitted(self, readings: list[Scores]) -> "Scoring":
        tensor = partial(torch.tensor, device=self.weights[0].device)
        designs = [[tensor(array) for array in x.design[:3]] for x in readings]

        def scores(*weights: Tensor) -> list[Tensor]:
            return [self._scores(weights, x, *y) for x, y in zip(readings, designs, strict=True)]

        now = [x.cpu().numpy() for x in scores(*self.weights)]
        trust = _joined([tensor(x.trust(y)) for x, y in zip(readings, now, strict=True)])

        def predicted(*weights: Tensor) -> Tensor:
            return _joined(scores(*weights)) * trust.to(weights[0])

        start = HeadsGuess(
            self.weights, predicted, _joined([tensor(x.scores) for x in readings]) * trust
        )
        found = descended(start, STEPS, STALL, DAMPING)
        return Scoring([*found.weights], self.turns, found.misfit)

    def _scores(
        self,
        weights: Sequence[Tensor],
        reading: Scores,
        steps: Tensor,
        last: Tensor,
        chosen: Tensor,
    ) -> Tensor:
        key, query, *rotation = weights
        queries, own = with_one(last).to(key) @ query, last.to(key) @ key[:, :-1]
        keys = torch.einsum("cmd,hdr->hmcr", steps.to(key), key[:, :-1])
        bias = key[:, -1:] if rotation else 0
        centres = (reading.centre * own + bias)[:, None]
        if rotation:
            turns = self.turns(rotation[0], reading.design.distances)
            keys, centres = keys @ turns, centres @ turns
        constants = ((centres - (own + bias)[:, None]) * queries[:, None]).sum(3)
        return (
            _picked(queries, chosen) @ keys.permute(0, 2, 3, 1) + _picked(constants.mT, chosen)
        ).mT


def _picked(rows: Tensor, chosen: Tensor) -> Tensor:
    return rows.index_select(1, chosen.flatten()).view(len(rows), *chosen.shape, -1)


def _joined(tables: list[Tensor]) -> Tensor:
    return torch.cat([x.flatten(1) for x in tables], dim=1)


def _by_angles(angles: Tensor, distances: Array) -> Tensor:
    turns = (torch.tensor(distances).to(angles)[:, None] * angles).repeat_interleave(2, dim=2)
    eye = torch.eye(turns.shape[2]).to(turns)
    across = torch.kron(eye[::2, ::2].contiguous(), turns.new_tensor([[0, -1], [1, 0]]))
    return turns.cos()[..., None] * eye + turns.sin()[..., None] * across


def _by_powers(R: Tensor, distances: Array) -> Tensor:
    """For consecutive distances."""
    powers = R[:, None]
    while (lacking := len(distances) - powers.shape[1]) > 0:
        powers = torch.cat([powers, powers[:, :lacking] @ powers[:, -1:]], dim=1)
    return R.matrix_power(int(distances[0]) - 1)[:, None] @ powers
