"""Trial runs that confirm a copy of a torch module against the original, and leave no trace."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from headwise.errors import OracleError

Trace = Callable[[], Tensor]
SUSPECTS = "a hook, a patched `forward` or a custom `__deepcopy__` or `__getstate__`"


@contextmanager
def restored(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Afterwards, put back the module's attributes and buffers, and torch's random state."""
    holders = [x for part in module.modules() for x in (vars(part), *vars(part).values())]
    dicts = [(x, dict(x)) for x in holders if isinstance(x, dict)]
    lists = [(x, list(x)) for x in holders if isinstance(x, list)]
    buffers = [(x, x.clone()) for x in module.buffers() if x.layout == torch.strided]
    others = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(others, device_type=device.type), torch.no_grad():
            yield
    finally:
        for mapping, entries in dicts:
            if _differ(mapping.values(), entries.values()):
                mapping.clear()
                mapping.update(entries)
        for sequence, items in lists:
            if _differ(sequence, items):
                sequence[:] = items
        for buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data.copy_(value)


def _differ(a: Iterable[object], b: Iterable[object]) -> bool:
    return list(map(id, a)) != list(map(id, b))


def agree(a: Tensor, b: Tensor, noise: float = 0.0) -> bool:
    """Whether two runs of the same steps agree, to rounding and to a given noise."""
    if a.shape != b.shape:
        return False
    rounding = 4 * torch.finfo(a.dtype).eps if a.is_floating_point() else 0.0
    return not gap(a, b) > rounding * gap(a, 0 * a) + noise  # the probe reports NaN


def gap(a: Tensor, b: Tensor) -> float:
    return float((a.cpu().double() - b.cpu().double()).norm())


def require_same(original: Trace, copy: Trace) -> None:
    """Both start from one random state, so that dropout drops the same entries."""
    expected = original()
    try:
        found = copy()
    except Exception as error:
        raise ValueError(
            f"The module runs, but a copy of it raises {error!r}. Look for {SUSPECTS}."
        ) from error
    # A module may draw noise from a generator other than torch's.
    if not agree(expected, found) and not agree(expected, found, 4 * gap(expected, original())):
        raise ValueError(
            f"A copy of this module gives other outputs than the module. Look for {SUSPECTS} "
            "that tells them apart, or pass `recover` a function that calls the module itself."
        )


def require_independent(original: nn.Module, device: torch.device, copy: Trace) -> None:
    """The copy, now in eval mode and in its new type, must run, whatever the original's mode."""
    try:
        with restored(original, device):
            first = copy()
        with restored(original, device):
            for part in original.modules():
                part.training = False
            second, third = copy(), copy()
    except OracleError as error:
        raise ValueError(str(error)) from error
    except Exception as error:
        raise ValueError(
            f"The module runs, but its copy, in eval mode and in the type asked for, raises "
            f"{error!r}. A part that has one type only, such as a quantised one, can cause this. "
            "So can a hook or a `forward` that uses the original's tensors."
        ) from error
    if agree(second, third) and not agree(first, second):
        raise ValueError(
            "A hook or a patched `forward` makes the copy call the original module, which is in "
            "training mode. Call `.eval()` on the module first."
        )
