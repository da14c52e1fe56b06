"""The student for a target whose architecture is unknown: one general block."""

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad, scaled_dot_product_attention

from headwise.arrays import Array
from headwise.imitation.student import Student

HEADS, UNITS = 8, 4  # the fewest heads, and the units for each entry of a token
NEAR = 8  # distances that have a bias each. Longer ones share the last.
STEEP = 10  # lets a bias on the scores grow into a mask within a short training


def guessed_student(X: Array, Y: Array, length: int, device: torch.device) -> Student:
    """For answers Y to X. It can learn what is added to each of the first `length` positions."""
    with torch.inference_mode(False), torch.random.fork_rng([]):
        block = GeneralBlock(X.shape[2], Y.shape[2], length).to(device, torch.float32)
    inward, outward = float(X.std()) or 1.0, float(Y.std()) or 1.0
    at = slice(-1 if Y.shape[1] < X.shape[1] else 0, None)
    return Student(lambda x: outward * block(x / inward, at), list(block.named_parameters()))


class GeneralBlock(nn.Module):
    """Attention and a feed-forward network, with heads and units to spare, and a linear head.

    Its weights also say where it has norms, whether it has a residual, and what positions do.
    """

    def __init__(self, dim: int, outputs: int, length: int) -> None:
        super().__init__()
        self.heads, width = max(HEADS, dim // 16), 2 * min(max(dim // 4, 4), 32)
        self.before, self.between = SoftNorm(0.5), SoftNorm(0.0)
        self.inner, self.after = SoftNorm(0.5), SoftNorm(0.0)
        self.qkv = nn.Linear(dim, 3 * self.heads * width)
        self.out = nn.Linear(self.heads * width, dim)
        self.up, self.down = nn.Linear(dim, UNITS * dim), nn.Linear(UNITS * dim, dim)
        self.head = nn.Linear(dim, outputs)
        self.skip = nn.Parameter(torch.empty(dim))
        self.places = nn.Parameter(torch.empty(length, dim))
        self.distance_bias = nn.Parameter(torch.empty(2 * NEAR + 1))

    def forward(self, x: Tensor, at: slice) -> Tensor:
        """The outputs `at` some positions."""
        x = x + pad(self.places, (0, 0, 0, x.shape[1] - len(self.places)))
        x = self.between(self.skip * x[:, at] + self._attend(self.before(x), at))
        x = self.after(x + self.down(gelu(self.up(self.inner(x)))))
        y: Tensor = self.head(x)
        return y + x if y.shape == x.shape else y

    def _attend(self, x: Tensor, at: slice) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        places = torch.arange(x.shape[1], device=x.device)
        bias = STEEP * self.distance_bias[(places[at, None] - places).clamp(-NEAR, NEAR) + NEAR]
        mixed = scaled_dot_product_attention(q[:, :, at], k, v, bias)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class SoftNorm(nn.Module):
    """(x − c·mean) / rms^p: a LayerNorm at (c, p) = (1, 1), an RMSNorm at (0, 1), none at 0."""

    def __init__(self, start: float) -> None:
        super().__init__()
        self.start, self.bias = start, nn.Parameter(torch.empty(2))

    def forward(self, x: Tensor) -> Tensor:
        c, p = self.start + self.bias
        x = x - c * x.mean(-1, keepdim=True)
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).pow(-p / 2)
