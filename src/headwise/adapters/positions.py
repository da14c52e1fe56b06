"""The rotary positions that a Hugging Face model hands to its attention modules."""

import copy
import gc
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from headwise.adapters.families import Family
from headwise.adapters.modules import class_of, forward_owner
from headwise.arrays import Array

LAST, EVERY = slice(-1, None), slice(None)  # the positions whose outputs are wanted


class Positions:
    """The model's own rotary embedding, and its window."""

    def __init__(self, attention: Any, family: Family, at_zero: bool) -> None:
        (embedding, layer), config = _from_host(attention, family), attention.config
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
        self.window: int | None = None  # the tokens that the host's mask leaves to the last one
        typed = (
            family.window == "by layer type" and config.layer_types[layer] == "sliding_attention"
        )
        if (typed or family.window == "all layers") and config.sliding_window:
            # A bidirectional window is a distance, and so does not count the last token.
            self.window = config.sliding_window + (getattr(config, "is_causal", True) is False)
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


def _from_host(attention: Any, family: Family) -> tuple[Any, int]:
    """A copy of the host's embedding, and the layer's place. Both can change after loading.

    A layer has no link to its host, so that is looked for. Without one it has only its config.
    """
    name = family.attention_class.replace("Attention", "RotaryEmbedding")
    kind = getattr(sys.modules[forward_owner(attention).__module__], name)
    for host in (x for x in gc.get_objects() if issubclass(type(x), torch.nn.Module)):
        parts = vars(host).get("_modules") or {}
        blocks = parts["layers"] if "rotary_emb" in parts and "layers" in parts else ()
        for place in (i for i, block in enumerate(blocks) if attention in block.modules()):
            if not issubclass(class_of(found := parts["rotary_emb"]), kind):
                raise ValueError(
                    f"The model that holds this layer has a {class_of(found).__name__} in the "
                    f"place of its {name}, so its rotary angles cannot be read. Pass `call`."
                )
            if not found.inv_freq.is_meta:
                return copy.deepcopy(found).cpu(), place
    with torch.device("cpu"):
        return kind(copy.deepcopy(attention.config)), attention.layer_idx or 0
