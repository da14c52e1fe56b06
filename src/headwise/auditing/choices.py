"""From the user's arguments, or the defaults, to the settings that an audit tries."""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import islice
from typing import Any

from headwise.arguments import largest_norm, real_number, whole
from headwise.arrays import BITS, Array, lengths, rms
from headwise.auditing.settings import Setting, harshness

Combined = bool | Iterable[Mapping[str, Any]] | None

MAX_SETTINGS = 200
LOUDEST_NOISE = 1e30  # students train in float32


def chosen_settings(X: Array, combined: Combined, **lists: object) -> list[Setting]:
    """No defence, then each one of `lists` by itself, and then defences together.

    The defaults apply only if no list is given at all. X holds sequences from normal use.
    """
    if isinstance(combined, bool | None) and all(x is None for x in lists.values()):
        lists, together = _defaults(X)
        combined = [] if combined is False else together
    singles = [
        _setting({name.replace("dtypes", "dtype"): value})
        for name, values in lists.items()
        for value in _listed(name, values)
    ]
    settings = [Setting(), *singles, *_together(combined, singles)]
    if len(settings) > MAX_SETTINGS:
        raise ValueError(f"an audit takes at most {MAX_SETTINGS} settings")
    return list(dict.fromkeys(settings))


def _defaults(X: Array) -> tuple[dict[str, object], list[dict[str, Any]]]:
    usual = float(f"{rms(lengths(X).ravel()) or math.sqrt(X.shape[-1]):.2g}")
    singles: dict[str, object] = {
        "decimals": (5, 3, 1),
        "noise": (1e-4, 1e-2),
        "max_norm": (4 * usual, usual),
        "max_queries": (100_000, 10_000, 1_000),
        "dtypes": ("float16", "bfloat16"),
    }
    return singles, [
        {"dtype": "float16", "decimals": 3},
        {"dtype": "bfloat16", "max_norm": usual},
        {"noise": 1e-3, "max_norm": 4 * usual},  # long tokens would otherwise escape the noise
    ]


def _together(combined: Combined, singles: list[Setting]) -> list[Setting]:
    if combined is True:
        rising = sorted(singles, key=lambda x: harshness(x.kind, x.defences[x.kind]))
        if len(harshest := {x.kind: x.defences[x.kind] for x in rising}) < 2:
            raise ValueError("combined needs defences of two kinds or more to put together")
        return [Setting(**harshest)]
    return [] if combined is False else list(map(_setting, _listed("combined", combined)))


def _listed(name: str, values: object) -> Iterable[object]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable | None):
        raise TypeError(f"{name} must be a list, not {values!r}")
    return () if values is None else islice(values, MAX_SETTINGS + 1)  # it may be endless


def _setting(defences: object) -> Setting:
    if not isinstance(defences, Mapping):
        raise TypeError(
            'combined must hold dictionaries, such as {"dtype": "float16", "max_norm": 20}, '
            f"not {defences!r}"
        )
    if unknown := [kind for kind in defences if kind not in CHECKS]:
        raise ValueError(f"combined takes the defences {', '.join(CHECKS)}, not {unknown[0]!r}")
    return Setting(**{kind: CHECKS[kind](value) for kind, value in defences.items()})


def _deviation(value: object) -> float:
    if not 0 < (deviation := real_number("noise", value)) <= LOUDEST_NOISE:
        raise ValueError(f"noise must be a standard deviation above 0 and up to 1e30, not {value}")
    return deviation


def _norm_limit(value: object) -> float:
    if (limit := largest_norm(value)) == math.inf:
        raise ValueError("max_norm must be finite")
    return limit


def _type_name(value: object) -> str:
    if (name := str(getattr(value, "__name__", value)).removeprefix("torch.")) not in BITS:
        raise ValueError(f"dtypes must be among {', '.join(BITS)}, not {value!r}")
    return name


CHECKS: dict[str, Callable[[object], Any]] = {
    "decimals": partial(whole, "decimals", least=-15, most=30),
    "noise": _deviation,
    "max_norm": _norm_limit,
    "max_queries": partial(whole, "max_queries", least=1),
    "max_tokens": partial(whole, "max_tokens", least=1),
    "dtype": _type_name,
}
