"""The methods, sizes and kinds of a sweep, from the ways in which people write them."""

import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import Any

from headwise.arguments import Claims, dimension, whole
from headwise.learners.protocol import Learner
from headwise.models.base import Model
from headwise.recovery.methods import DEFAULTS, name_of
from headwise.sweeping.kinds import KINDS
from headwise.sweeping.layers import Population

BUILT_IN: dict[str, Learner | None] = {"auto": None} | {name_of(x).lower(): x for x in DEFAULTS}


def listed(name: str, given: Any) -> list[Any]:
    """The items of a collection, of text with commas between, or one item alone."""
    if isinstance(given, str):
        given = filter(None, map(str.strip, given.split(",")))
    alone = not isinstance(given, Iterable) or hasattr(given, "learn")
    if not (items := [given] if alone else list(given)):
        raise ValueError(f"{name} is empty; give at least one")
    return items


def methods_of(given: Any) -> dict[str, Learner | None]:
    """Each method by its name. None stands for `recover`'s own choice."""
    if isinstance(given, Mapping):
        pairs = [(str(name), method) for name, method in listed("methods", given.items())]
    else:
        pairs = [(_name(method), method) for method in listed("methods", given)]
    methods: dict[str, object] = {}
    for name, method in pairs:
        same = _name(method) if method is None or isinstance(method, str) else method
        if methods.setdefault(name, same) != same:
            raise ValueError(f"two methods are called {name!r}; pass a dict from names to methods")
    return {name: _learner(name, method) for name, method in pairs}


def _name(method: object) -> str:
    if method is None or isinstance(method, str):
        return "auto" if method is None else method.lower()
    return str(getattr(method, "__name__", name_of(method)))


def _learner(name: str, method: Any) -> Learner | None:
    if method is None or isinstance(method, str):
        if _name(method) not in BUILT_IN:
            raise ValueError(
                f"{method!r} is not among the built-in methods: {', '.join(BUILT_IN)}. Give your "
                "own as an object in Python, or as file.py:name on the command line."
            )
        return BUILT_IN[_name(method)]
    if callable(getattr(method, "learn", None)):
        try:
            learner: Learner = method() if isinstance(method, type) else method
        except TypeError as error:
            raise TypeError(f"{name}() failed, so give an instance of it: {error}") from None
        return learner
    if callable(method) and not isinstance(method, type | Model):
        # A class of the function's name, since errors call a learner by its class.
        return _learner(name, type(_name(method), (), {"learn": staticmethod(method)}))
    raise TypeError(f"the method {name} has no `learn(problem)`, and is no such function itself")


def populations_of(kinds: Any, sizes: Any, outputs: int) -> list[Population]:
    """Each kind at each size. "all" means the kinds that a size has room for."""
    sizes = listed("sizes", sizes)
    sizes = [sizes] if all(isinstance(x, Integral) for x in sizes) else sizes
    sizes, populations = [_size(size) for size in sizes], []
    for word in listed("kinds", kinds):
        for kind in KINDS if (every := _plain(word) == "all") else [_kind(word)]:
            for dim, heads in sizes:
                if (population := Population(kind, dim, heads, outputs)).exists():
                    populations.append(population)
                elif not every:
                    raise ValueError(
                        f"no layer of the kind {kind!r} has dim={dim} and heads={heads}"
                    )
    return list(dict.fromkeys(populations))


def _size(given: Any) -> tuple[int, int]:
    if isinstance(given, str):
        match = re.fullmatch(r"\s*(\d+)\s*[xX×*]\s*(\d+)\s*", given)
        pair = list(map(int, match.groups())) if match else []
    else:
        pair = listed("a size", given)
    if len(pair) != 2:
        raise ValueError(f"a size is a dimension and a head count, such as 8x4, and not {given!r}")
    dim, heads = dimension(pair[0], None), whole("heads", pair[1], 0)
    Claims(heads, rank=dim).require_room(dim)
    return dim, heads


def _kind(word: object) -> str:
    for kind in KINDS:
        if _plain(kind) == _plain(word):
            return kind
    raise ValueError(f"{word!r} is not a kind of layer. Choose from: all, {', '.join(KINDS)}")


def _plain(word: object) -> str:
    """A name less what is awkward to type. Only a minus sign after "=" or in "1e-4" counts."""
    return re.sub(r"[\s_·*]|(?<!\de)(?<=\w)-", "", str(word).lower().replace("−", "-"))
