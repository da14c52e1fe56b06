"""The rotary positions that a Hugging Face model hands to its attention modules."""

import copy
import sys
from typing import Any

import torch
from torch import Tensor

from headwise.adapters.families import LAST, Affine, forward_owner


class Positions:
    """The model's own rotary embedding, built from the config that its attention holds."""

    def __init__(self, attention: Any, at_zero: bool) -> None:
        kind = forward_owner(attention)
        name = kind.__name__.replace("Attention", "RotaryEmbedding")
        with torch.device("cpu"):
            embedding = getattr(sys.modules[kind.__module__], name)(copy.deepcopy(attention.config))
        self._embedding, self.at_zero = embedding, at_zero
        self.angles: Tensor = embedding.inv_freq  # a step, for each plane that turns
        self.gain = float(embedding.attention_scaling)  # of those planes, in queries and in keys
        if at_zero and self.gain != 1:
            raise ValueError(
                f"This layer has rotary positions of the type {embedding.rope_type!r}, which "
                f"rescale its scores even at position 0, by {self.gain**2:.3g}. Leave `positions` "
                "out to run it at its real positions."
            )
        # The model applies a window through its mask. Qwen2 sets it by layer, and Llama has none.
        owner = attention.config if attention.config.model_type == "mistral" else attention
        self.window: int | None = getattr(owner, "sliding_window", None)

    def __call__(self, x: Tensor, at: slice) -> tuple[Tensor, dict[str, Any]]:
        """The tokens that those `at` attend to, and the keywords that give their positions."""
        places = torch.arange(x.shape[1], device=x.device)[None] * (not self.at_zero)
        if self.window and at == LAST:
            x, places = x[:, -self.window :], places[:, -self.window :]
        # Some types remember the longest sequence so far, so each call starts from a new copy.
        config = self._embedding.config
        embedding = copy.deepcopy(self._embedding, {id(config): config})
        embedding.to(x.device, torch.promote_types(x.dtype, torch.float32))
        return x, {"position_embeddings": embedding(x, places), "attention_mask": None}

    def require_same_turns(self, places: Tensor, cos: Tensor, sin: Tensor) -> None:
        """The host's tables for these places must be those of `angles`, to rounding."""
        turns = places[..., None].float() * self.angles.to(places.device)
        pairs = (cos, turns.cos()), (sin, turns.sin())
        slack = torch.finfo(cos.dtype).eps + torch.finfo(turns.dtype).eps * (4 + 4 * turns.abs())
        if any(((a[..., : b.shape[-1]] / self.gain - b).abs() > slack).any() for a, b in pairs):
            raise ValueError(
                f"On positions up to {int(places.max()):,}, the host's rotary angles are not those "
                "that its config gives short sequences, and a substituted layer keeps its own. "
                "LongRoPE and dynamic scaling change them past some length. So does editing the "
                "config after loading, or a cast to half precision after loading."
            )

    def scaled(self, query: Affine, width: int) -> Affine:
        """The query projection with the gain that its turning rows and the key's are given."""
        weight, bias = query
        gains = weight.new_ones(len(weight))
        gains.view(-1, width)[:, : 2 * len(self.angles)] = self.gain**2
        return gains[:, None] * weight, None if bias is None else gains * bias
