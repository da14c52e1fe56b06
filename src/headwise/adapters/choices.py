"""What the rest of headwise needs to know of torch targets, without importing torch."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

if TYPE_CHECKING:
    import torch

PARTS = ("attention", "sublayer", "block")


def is_module(found: object) -> TypeGuard[torch.nn.Module]:
    torch = sys.modules.get("torch")  # whoever made a module has imported it
    return torch is not None and isinstance(found, torch.nn.Module)


def is_zero(positions: object) -> bool:
    if positions not in (None, "zero"):
        raise ValueError(f'positions must be None or "zero", not {positions!r}')
    return positions == "zero"


def part_name(part: object) -> str:
    if part not in PARTS:
        raise ValueError(f"part must be one of {', '.join(PARTS)}, not {part!r}")
    return str(part)
