"""What enters a Hugging Face model's layer on a user's own texts."""

import os
import re
from collections.abc import Iterable
from itertools import chain
from statistics import median_high

import numpy as np
import torch
from transformers import AutoTokenizer

from headwise.adapters.hosts import reaching
from headwise.adapters.saved import SHARED_TABLES, saved_stack
from headwise.arguments import MAX_CHARACTERS, whole
from headwise.arrays import Array

SHORTEST, LONGEST = 3, 256  # of a sequence. Fewer tokens do not determine the heads.
MAX_TOKENS = 100_000
BATCH_TOKENS = 4096
ON_THE_WAY = re.compile(f"emb|wte|wpe|{SHARED_TABLES.pattern}")  # from a text to a block


def entering(name: str | os.PathLike[str], texts: Iterable[str], layer: int | range) -> Array:
    texts = _checked(texts)
    layer = whole("layer", layer.start if isinstance(layer, range) else layer, 0)
    stack = saved_stack(name, range(layer + 1), "block", False, None, ON_THE_WAY)[0]
    if stack.takes != "input_ids":
        raise ValueError(f"{name} takes no text. Pass sequences of your own as `inputs`.")
    folder = os.path.expanduser(name)  # noqa: PTH111 (a name on the hub is no path)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    if set(tokenizer.get_vocab()) <= set(tokenizer.all_special_tokens):  # as when no file is found
        raise ValueError(f"{name} has no tokenizer. Save one beside the model.")
    places = getattr(stack.tower.config, "max_position_embeddings", LONGEST)
    longest = min(LONGEST, places, tokenizer.model_max_length)
    ids = torch.tensor(_rows(tokenizer(texts, verbose=False)["input_ids"], longest))

    model, block = stack.tower, stack.blocks[layer]
    model.to(torch.promote_types(model.dtype, torch.float32))  # half precision is slow on a CPU
    with torch.inference_mode():
        batches = torch.split(ids, BATCH_TOKENS // ids.shape[1])
        calls = (reaching(block, model, {"input_ids": batch}) for batch in batches)
        return torch.cat([call.tokens for call in calls]).double().numpy()


def _checked(texts: object) -> list[str]:
    if isinstance(texts, str) or not isinstance(texts, Iterable):
        raise TypeError(f"texts must be a list of strings, not a {type(texts).__name__}")
    listed = list(texts)
    if others := [x for x in listed if not isinstance(x, str)]:
        raise TypeError(f"texts must be a list of strings, and it holds {others[0]!r:.60}")
    if not (kept := [text for text in listed if text.strip()]):
        raise ValueError("There is no text: `texts` is empty, or holds only blank ones.")
    if (size := sum(map(len, kept))) > MAX_CHARACTERS:
        raise ValueError(f"The texts hold {size:,} characters; the limit is {MAX_CHARACTERS:,}.")
    return kept


def _rows(texts: list[list[int]], longest: int) -> Array:
    tokens, lengths = np.array([*chain(*texts)]), [len(text) for text in texts]
    if not 0 < len(tokens) <= MAX_TOKENS:
        raise ValueError(f"The texts must hold 1 to {MAX_TOKENS:,} tokens, not {len(tokens):,}.")
    n = min(max(median_high(lengths), SHORTEST), longest)
    ends = np.cumsum(lengths)
    starts = np.concatenate(
        [np.arange(end - k, end, n) for end, k in zip(ends, lengths, strict=True)]
    )
    return np.asarray(tokens.take(starts[:, None] + np.arange(n), mode="wrap"))
