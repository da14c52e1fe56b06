"""The rotary positions that a Hugging Face model hands to its attention modules."""

import copy
import gc
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.adapters.families import LAST, forward_owner
from headwise.arrays import Array


class Positions:
    """The model's own rotary embedding, and its window."""

    def __init__(self, attention: Any, at_zero: bool) -> None:
        embedding, config = _embedding_of(attention), attention.config
        embedding(torch.zeros(1, device="cpu"), torch.zeros(1, 1, dtype=torch.long, device="cpu"))
        self._embedding, self.at_zero = embedding, at_zero  # that call reset it to short sequences
        self.angles: Array = embedding.inv_freq.double().numpy()  # a step, for each plane
        self.gain = float(embedding.attention_scaling)  # of those planes, in queries and in keys
        if at_zero and self.gain != 1:
            raise ValueError(
                f"This layer has rotary positions of the type {embedding.rope_type!r}, which "
                f"rescale its scores even at position 0, by {self.gain**2:.3g}. Leave `positions` "
                "out to run it at its real positions."
            )
        # The model applies a window through its mask. Qwen2 sets it by layer, and Llama has none.
        self.window: int | None = None
        if config.model_type == "mistral" or (
            config.model_type == "qwen2"
            and config.layer_types[attention.layer_idx] == "sliding_attention"
        ):
            self.window = config.sliding_window
        self.max_length = self.window or np.inf  # up to which the layer is attention at `angles`
        if embedding.rope_type == "longrope" and not at_zero:
            longest = config.rope_parameters["original_max_position_embeddings"]
            self.max_length = min(self.max_length, longest)
        if embedding.rope_type == "dynamic" and not at_zero:
            self.max_length = min(self.max_length, embedding.original_max_seq_len)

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

    def gains(self, rows: int, width: int) -> Array:
        """A column: the factor by which the embedding scales each query row's part of a score."""
        return np.where(np.arange(rows)[:, None] % width < 2 * len(self.angles), self.gain**2, 1)


def _embedding_of(attention: Any) -> Any:
    """A copy of the host's, since a later cast, or an edit of the config, sets the two apart.

    A layer has no link to its host, so that is looked for. Without one it has only its config.
    """
    owner = forward_owner(attention)
    name = owner.__name__.replace("Attention", "RotaryEmbedding")
    kind = getattr(sys.modules[owner.__module__], name)
    for host in (x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module)):
        found = vars(host).get("_modules", {}).get("rotary_emb")
        if isinstance(found, kind) and not found.inv_freq.is_meta and attention in host.modules():
            return copy.deepcopy(found).cpu()
    with torch.device("cpu"):
        return kind(copy.deepcopy(attention.config))
