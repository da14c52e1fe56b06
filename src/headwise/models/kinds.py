"""The table of the kinds of model, and opening a file of any of them."""

import os

from headwise.models.attention import Attention
from headwise.models.block import Block
from headwise.models.files import Stored, read
from headwise.models.transformer import Transformer

AnyModel = Attention | Block | Transformer
KINDS: tuple[type[AnyModel], ...] = (Attention, Block, Transformer)


def load(path: str | os.PathLike[str]) -> AnyModel:
    """Open a saved model. A damaged, foreign or newer file raises `FormatError`."""
    return restored(read_stored(path))


def read_stored(path: str | os.PathLike[str]) -> Stored:
    return read(path, [kind._format for kind in KINDS])


def restored(stored: Stored) -> AnyModel:
    return next(kind for kind in KINDS if kind._format == stored.format)._restored(stored)
