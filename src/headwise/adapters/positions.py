"""A layer's rotary angles and its window, read from the arguments that its model gives it."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from headwise.arrays import Array

if TYPE_CHECKING:
    from headwise.adapters.hosts import Host

LAST, EVERY = slice(-1, None), slice(None)  # the positions whose outputs are wanted
NARROW = 2  # a window in the place of the config's, which a short mask then shows
OTHER_WINDOWS = "window_size", "attention_chunk_size"  # taken to apply to every layer


class Positions:
    def __init__(self, host: "Host", path: str) -> None:
        self._host, self._path = host, path
        self.angles: Array | None = None  # a step, for each plane
        self.gain = 1.0  # of those planes, in queries and in keys
        self.rounded = False  # whether the tables stay in float32, and so fit no angles exactly
        two = torch.zeros(1, 2, host.dim, dtype=torch.float64, device="cpu")
        tables = [x.flatten(0, -2) for x in host.call(path, two).tensors if _is_table(x)]
        if len(tables) == 2 and getattr(host.block.get_submodule(path), "use_rope", True):
            sin, cos = sorted((x.numpy() for x in tables), key=lambda x: x[0, 0])
            self.angles = np.array([*dict.fromkeys(np.arctan2(sin[1], cos[1]))])
            self.gain, self.rounded = float(cos[0, 0]), bool((sin == sin.astype("f4")).all())
            self.rounded &= not host.at_zero
        self.rotary = self.angles is not None
        self.at_zero = host.at_zero and self.rotary
        if self.at_zero and self.gain != 1:
            raise ValueError(
                f"This layer has rotary positions of the type {self._rope.get('rope_type')!r}, "
                f"which rescale its scores even at position 0, by {self.gain**2:.3g}. Leave "
                "`positions` out to run it at its real positions."
            )

    @cached_property
    def max_length(self) -> float:
        """Up to which the layer is attention at `angles`."""
        config, rope = self._host.config, {} if self.at_zero else self._rope
        limits = [self._window(), *(getattr(config, name, None) for name in OTHER_WINDOWS)]
        if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
            limits.append(rope["original_max_position_embeddings"])
        if rope.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
        return min((x for x in limits if isinstance(x, int) and x > 0), default=np.inf)

    def gains(self, rows: int, width: int) -> Array:
        """A column: the factor by which the embedding scales each query row's part of a score."""
        turned = 0 if self.angles is None else 2 * len(self.angles)
        return np.where(np.arange(rows)[:, None] % width < turned, self.gain**2, 1)

    @property
    def _rope(self) -> dict[str, Any]:
        """Some configs have a set of parameters for each type of layer."""
        rope = getattr(self._host.config, "rope_parameters", None) or {}
        types = getattr(self._host.config, "layer_types", None)
        return dict(rope.get(types[self._host.layer], rope) or {} if types else rope)

    def _window(self) -> int | None:
        """The tokens that the model's mask leaves to the last one."""
        if not (window := getattr(self._host.config, "sliding_window", None)):
            return None
        call = self._host.with_config(self._path, n := 4 * NARROW, sliding_window=NARROW)
        for row in (x[0, 0, -1] for x in call.tensors if x.shape[-2:] == (n, n) and x.ndim == 4):
            if (seen := int((row == 0 if row.is_floating_point() else row).sum())) < n:
                return int(window + seen - NARROW)
        return None


def _is_table(x: torch.Tensor) -> bool:
    return x.is_floating_point() and x.ndim in (2, 3) and x.shape[-2] == 2
