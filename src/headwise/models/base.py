"""What every kind of model provides, so that no other code needs to know which kind it has."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from typing import ClassVar, Self

from numpy.typing import ArrayLike

from headwise.arrays import Array
from headwise.models.feed_forward import FeedForward
from headwise.models.files import Format, Stored, write
from headwise.models.layer import Layer


class Model(ABC):
    """The members with an underscore are for headwise's own modules, and not for users."""

    _format: ClassVar[Format]

    @property
    def heads(self) -> int:
        return len(self._attention().heads)

    @property
    def dim(self) -> int:
        return self._attention().dim

    @property
    def caveats(self) -> tuple[str, ...]:
        """Sentences that say how the model falls short of the layer that it came from.

        It may lack a block's network and offset, or hold only at position 0 or up to some length.
        They are printed and saved with it, and what they leave unknown is never compared.
        """
        return self._attention().caveats

    @abstractmethod
    def __call__(self, X: ArrayLike) -> Array: ...

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a safetensors file that `headwise.load` opens. It appears whole or not at all."""
        write(path, self._stored())

    @abstractmethod
    def _attention(self) -> Layer:
        """The layer that holds the heads which answers can identify."""

    @abstractmethod
    def _stored(self) -> Stored: ...

    @classmethod
    @abstractmethod
    def _restored(cls, stored: Stored) -> Model: ...

    def _canonical(self) -> Model:
        """The form in which a recovery returns it."""
        return self

    def _wired_network(self) -> tuple[FeedForward, bool] | None:
        """A block's network with all the offset that may be its own, and whether it is parallel."""
        return None

    def _other_parts(self) -> dict[str, int]:
        """The count of each part beside the heads, by its name, for summaries."""
        return {}

    def _output_gap(self, other: Self) -> float | None:
        """How far two models' outputs differ, or None if their heads alone decide that."""
        return None


def attention_of(model: object) -> Layer:
    if not isinstance(model, Model):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        raise TypeError(f"expected a headwise.Attention, not {type(model).__name__}{hint}")
    return model._attention()
