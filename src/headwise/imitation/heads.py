"""The student for a layer of attention alone, whose heads can then be read."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from headwise.arrays import Array
from headwise.models.attention import Attention, unwrap, wrap

BASE = 10_000  # of the usual rotary angles, from which its own start


class HeadsStudent(nn.Module):
    """It maps (batch, n, dim) to the last token's output, (batch, 1, outputs)."""

    def __init__(self, dim: int, heads: int, width: int, outputs: int, rotary: bool) -> None:
        super().__init__()

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape))

        self.heads, planes = heads, width // 2 * rotary
        self.q, self.k, self.v = (empty(heads * width, dim) for _ in "qkv")
        self.o, self.skip = empty(outputs, heads * width), empty(dim, outputs)
        self.q_bias, self.o_bias = empty(heads * width), empty(outputs)
        self.turns, self.usual = empty(planes), BASE ** -(torch.arange(planes) / max(planes, 1))

    def forward(self, x: Tensor) -> Tensor:
        projected = x[:, -1:] @ self.q.T + self.q_bias, x @ self.k.T, x @ self.v.T
        q, k, v = (torch.unflatten(part, -1, (self.heads, -1)) for part in projected)
        if p := len(self.turns):
            angles = torch.arange(1 - x.shape[1], 1)[:, None, None] * self.turns * self.usual
            a, b, cos, sin = k[..., :p], k[..., p : 2 * p], angles.cos(), angles.sin()
            k = torch.cat([a * cos - b * sin, a * sin + b * cos, k[..., 2 * p :]], dim=-1)
        mixed = ((q * k).sum(-1, keepdim=True).softmax(1) * v).sum(1).flatten(1)
        return (mixed @ self.o.T + x[:, -1] @ self.skip + self.o_bias)[:, None]

    @torch.inference_mode(False)
    @torch.enable_grad()
    def finish(self, X: Array, Y: Array, steps: int) -> None:
        """L-BFGS on all the answers, so that they limit the error, and the optimiser does not."""
        x, y, weights = torch.tensor(X), torch.tensor(Y), self.double().parameters()
        search = torch.optim.LBFGS(weights, 1, steps, None, 0, 1e-6, 30, "strong_wolfe")

        def loss() -> Tensor:
            search.zero_grad()
            # The logarithm makes the tolerance a relative one.
            (value := ((self(x) - y).square().mean() + 1e-30).log()).backward()
            return torch.as_tensor(value).detach()

        search.step(loss)  # type: ignore[no-untyped-call]

    def model(self, size: float) -> Attention:
        """With its outputs multiplied by `size`."""
        own = {name: x.detach().double().numpy() for name, x in self.named_parameters()}
        model = Attention.from_qkv(
            own["q"],
            own["k"],
            own["v"],
            size * own["o"],
            self.heads,
            scale=1,
            q_bias=own["q_bias"],
            o_bias=size * own["o_bias"],
            angles=own["turns"] * self.usual.numpy() if len(self.turns) else None,
        )
        return wrap(replace(unwrap(model), skip=size * own["skip"]))
