"""Least squares on all the units at once, by variable projection with conjugate gradients.

Residuals are in float64, and the search for each step is in float32.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from headwise.learners.network.conditioning import conditioner
from headwise.learners.network.units import Inputs
from headwise.least_squares.driver import Step
from headwise.least_squares.solving import Map, conjugate_gradients, rough, unit, with_one

STEPS, DAMPING = 30, 1e-2  # of a descent
INNER = 25  # steps of conjugate gradients
REACH = 0.5  # the largest relative change of a unit in one step
RIDGE = 1e-13


@dataclass(frozen=True)
class Values:
    """Answers at points of the sphere.

    A `linear` term in the fit takes up any error in the attention, and any unit's wrong sign.
    """

    Z: Tensor
    answers: Tensor
    white: Tensor  # it evens out the outputs
    linear: bool
    still: Inputs | None = None  # units whose inputs stay as they are, and whose outputs are free

    @cached_property
    def X(self) -> Tensor:
        return with_one(self.Z)

    @cached_property
    def even(self) -> Tensor:
        """X @ even has points of mean zero and unit spread. Aimed points are far from that."""
        energies, axes = torch.linalg.eigh(self.Z.T.cov())
        even = torch.eye(len(axes) + 1).to(axes)
        even[:-1, :-1] = axes / energies.where(energies > 1e-9, 1).sqrt()
        even[-1, :-1] = -self.Z.mean(0) @ even[:-1, :-1]
        return even

    @cached_property
    def unwhite(self) -> Tensor:
        return self.white.inverse()

    @cached_property
    def free(self) -> Tensor:
        """Orthonormal columns that span the terms which need no unit."""
        X = self.X if self.linear else self.X[:, -1:]
        X = unit(torch.cat([X, self.still(self.Z)], dim=1).T).T if self.still else X
        energies, axes = torch.linalg.eigh(X.T @ X)
        kept = energies > 1e-10 * energies[-1]
        return torch.as_tensor(X @ (axes[:, kept] / energies[kept].sqrt()))

    @cached_property
    def target(self) -> Tensor:
        return self.curved(self.answers @ self.white)

    def joined(self, Z: Tensor, answers: Tensor) -> "Values":
        return replace(self, Z=torch.cat([self.Z, Z]), answers=torch.cat([self.answers, answers]))

    def curved(self, columns: Tensor) -> Tensor:
        free = self.free.to(columns)
        return columns - free @ (free.T @ columns)


class NetworkGuess:
    """The best output vectors for these inputs, and what they leave of the whitened values."""

    def __init__(self, inputs: Inputs, data: Values) -> None:
        self.inputs, self.data = inputs, data
        self.features = data.curved(inputs.values(data.X @ inputs.weights))
        gram = self.features.T @ self.features
        ridge = RIDGE * (gram.diagonal() + gram.diagonal().median())
        self.root = torch.linalg.cholesky_ex(gram + ridge.diag()).L
        self.outputs = torch.cholesky_solve(self.features.T @ data.target, self.root)
        self.residual = data.target - self.features @ self.outputs
        self.misfit = float(self.residual.square().mean().sqrt())

    def linearised(self, damping: float) -> Step["NetworkGuess"]:
        outputs, weights = self.outputs.float(), self.inputs.weights
        D = self.inputs.slopes(t := self.data.X.float() @ weights.float())
        X = (self.data.X @ self.data.even).float()
        span = torch.linalg.solve_triangular(self.root.T, self.features, upper=True, left=False)
        span = torch.cat([span.float(), self.data.free.float()], dim=1)

        gradient = (X.T @ (D * ((self.residual / self.misfit).float() @ outputs.T)))[None]
        # A linear term takes up the mean slopes, which would cancel too coarsely in a rough type.
        slopes = rough(D - self.data.linear * D.mean(1, keepdim=True))
        span = span.to(slopes)
        few = len(outputs) < outputs.shape[1]  # then fewer columns give the same inner products
        points, vectors = X.to(span), (torch.linalg.qr(outputs.T).R.T if few else outputs).to(span)

        def curvature(step: Tensor) -> Tensor:
            moved = (points @ step.to(span)).mul_(slopes)
            change = (moved.sum(0) if len(moved) > 1 else moved[0]) @ vectors
            change = torch.addmm(change, span, span.T @ change, alpha=-1)
            return (points.T @ (slopes * (change @ vectors.T))).float()

        scales = D.var(1, keepdim=True) * outputs.square().sum(1) * len(X)
        scales = scales + 0.01 * scales.median()
        inverse = _conditioner(self, X, t, D, damping * scales)

        def take(damping: float) -> NetworkGuess:
            def damped(x: Tensor) -> Tensor:
                return curvature(x[0]) + damping * scales * x

            step = conjugate_gradients(damped, gradient, lambda x: inverse(x[0])[None], INNER)
            step = self.misfit * self.data.even @ step[0].double()
            # A sharp unit barely shows its size, which one step could then send anywhere.
            excess = step.norm(dim=1, keepdim=True) / (REACH * weights.norm(dim=1, keepdim=True))
            moved = weights + step / excess.nan_to_num(1).clamp(min=1)
            return NetworkGuess(replace(self.inputs, weights=moved), self.data)

        return Step(take, least=1e-7, most=max(1e2 * damping, 1.0))


def _conditioner(guess: NetworkGuess, X: Tensor, t: Tensor, D: Tensor, ridge: Tensor) -> Map:
    weights = torch.linalg.solve(guess.data.even, guess.inputs.weights).float()
    lengths = weights[:, :-1].norm(dim=1, keepdim=True).clamp(min=1e-15)
    own = unit(guess.features.float().T).T
    moves = [guess.data.curved(x) for x in (*(D * (t - weights[:, -1:]) / lengths), *D)]
    moves = [x.sub_(own * (own * x).sum(0)) for x in moves]
    return conditioner(X[:, :-1], weights[:, :-1] / lengths, D, moves, guess.outputs.float(), ridge)
