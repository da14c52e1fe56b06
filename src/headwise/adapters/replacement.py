"""A model in the place of a Hugging Face attention module."""

from typing import Any

import torch
from torch import Tensor, nn

from headwise.adapters.positions import Positions
from headwise.models.layer import Layer
from headwise.models.torch_modules import AttentionModule

CACHES = ("cache", "past_key_values", "layer_past")  # the keyword, by family and by version


class Replacement(nn.Module):
    """Takes what the host gives to the `old` attention, and refuses what it cannot honour."""

    def __init__(self, layer: Layer, old: Any, config: Any) -> None:
        super().__init__()
        self.layer_idx, self.is_causal = getattr(old, "layer_idx", None), bool(old.is_causal)
        self.copy, self.config = AttentionModule(layer, False, self.is_causal), config
        self.positions: Positions | None = None
        if isinstance(old, Replacement):
            self.positions = old.positions
        elif layer.rotary:
            self.positions = Positions(old, at_zero=False)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, **keywords: Any
    ) -> tuple[Tensor, None]:
        x, mask, positions = hidden_states, attention_mask, keywords.get("position_ids")
        if positions is None:  # a rotary host always passes them
            positions = torch.arange(x.shape[1], device=x.device)[None]
        if keywords.get("output_attentions", self.config.output_attentions):
            raise ValueError(
                "A substituted layer gives no attention weights, so with output_attentions the "
                "other layers' would take its place. Leave that option out."
            )
        if mask is not None and mask.ndim == 4 and (mask != mask[:, :1]).any():
            raise ValueError(
                "A substituted layer takes no mask that differs by head, since its heads are not "
                "in the host's order."
            )
        if self.positions:
            self.positions.require_same_turns(positions, *keywords["position_embeddings"])
        keys, values = self.copy.keys_and_values(x, positions)
        cache = next((keywords[name] for name in CACHES if keywords.get(name) is not None), None)
        if cache is not None:
            keys, values = self._cached(getattr(cache, "self_attention_cache", cache), keys, values)
        # Hosts leave the mask out where it would be plainly causal, or allow everything.
        causal = self.is_causal and keywords.get("is_causal") is not False
        if mask is not None:
            return self.copy.attend(x, positions, keys, values, mask[:, :1]), None
        return self.copy.attend(x, positions, keys, values, causal=causal and x.shape[1] > 1), None

    def _cached(self, cache: Any, keys: Tensor, values: Tensor) -> Any:
        if cache.is_compileable and not cache.get_seq_length(self.layer_idx):
            # A static cache may have been laid out ahead, for the host's heads.
            cache.layers[self.layer_idx].lazy_initialization(keys, values)
        return cache.update(keys, values, self.layer_idx)
