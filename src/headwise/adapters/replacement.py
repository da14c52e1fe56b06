"""A model in the place of a Hugging Face attention module."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.models.layer import Layer
from headwise.models.torch_modules import AttentionModule

CACHES = ("cache", "past_key_values", "layer_past")  # the keyword, by family and by version


class Replacement(nn.Module):
    """Takes a block's mask, positions and cache, and gives no attention weights back."""

    def __init__(self, layer: Layer, index: int, causal: bool) -> None:
        super().__init__()
        self.copy = AttentionModule(layer, scalar=False, causal=causal)
        self.layer_idx, self.is_causal = index, causal

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **keywords: Any
    ) -> tuple[Tensor, None]:
        x, allowed, positions = hidden_states, attention_mask, keywords.get("position_ids")
        if positions is None:  # a rotary host always passes them
            positions = torch.arange(x.shape[1], device=x.device)[None]
        keys, values = self.copy.keys_and_values(x, positions)
        cache = next((keywords[name] for name in CACHES if keywords.get(name) is not None), None)
        if cache is not None:
            cache = getattr(cache, "self_attention_cache", cache)
            keys, values = cache.update(keys, values, self.layer_idx)
        if allowed is not None and allowed.is_floating_point():
            allowed = allowed == 0  # eager attention adds its mask to the scores
        # Hosts leave the mask out where it would be plainly causal, or allow everything.
        causal = self.is_causal and allowed is None and x.shape[1] > 1
        return self.copy.attend(x, positions, keys, values, allowed, causal=causal), None
