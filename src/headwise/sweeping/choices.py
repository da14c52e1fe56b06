"""The methods and layers of a sweep, from the ways in which people write them."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import product
from numbers import Integral
from typing import Any

import numpy as np

from headwise.arguments import MAX_DIM, Claims, dimension, optional_whole, whole
from headwise.learners.protocol import Learner
from headwise.models.base import Model
from headwise.models.kinds import load
from headwise.recovery.methods import BY_NAME, name_of
from headwise.sweeping.kinds import KINDS
from headwise.sweeping.layers import FORMS, PROJECTED, Given, Population

BUILT_IN: dict[str, Callable[[], Learner | None]] = {"auto": lambda: None, **BY_NAME}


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
        return BUILT_IN[_name(method)]()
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


def counts_of(name: str, given: Any, least: int) -> list[int | None]:
    """Whole numbers, or None for no limit."""
    items = listed(name, given)
    items = [int(x) if isinstance(x, str) and x.isdecimal() else x for x in items]
    return list(dict.fromkeys(optional_whole(name, x, least) for x in items))


def sizes_of(given: Any) -> list[tuple[int, int]]:
    sizes = listed("sizes", given)
    return list(map(_size, [sizes] if all(isinstance(x, Integral) for x in sizes) else sizes))


def populations_of(
    kinds: Any, sizes: Any, outputs: Any, ranks: Any, forms: Any
) -> list[Population]:
    """Each kind at each size, rank and form. "all" means the kinds that those have room for."""
    outputs = None if outputs is None else whole("outputs", outputs, 1, MAX_DIM)
    shapes = sizes_of(sizes), counts_of("ranks", ranks, 1), map(_form, listed("forms", forms))
    populations = []
    for word, (dim, heads), rank, form in product(listed("kinds", kinds), *shapes):
        for kind in KINDS if _plain(word) == "all" else [_kind(word)]:
            width = outputs or (dim if form in PROJECTED else 1)
            if not (why := (population := Population(kind, dim, heads, width, rank, form)).lack()):
                populations.append(population)
            elif _plain(word) != "all" or kind == "random":
                raise ValueError(
                    f"no layer of the kind {kind!r} has dim={dim}, heads={heads}, "
                    f"rank={rank} and the form {form!r}: {why}"
                )
    return list(dict.fromkeys(populations))


def own_layers(given: Any, seed: int, trials: int) -> list[list[Population]]:
    """For each of the user's layers, the one that each trial meets."""
    if isinstance(given, Mapping):
        pairs = [(str(name), layer) for name, layer in listed("layers", given.items())]
    else:
        items = listed("layers", [given] if isinstance(given, str) else given)
        pairs = [(_layer_name(place, x), x) for place, x in enumerate(items)]
    if len(dict(pairs)) < len(pairs):
        raise ValueError("two layers have the same name; pass a dict from names to layers")

    def given_as(name: str, layer: object) -> Population:
        if not isinstance(layer, Model):
            hint = " For a torch module, pass headwise.read_weights(module)."
            hint = " Pass its .model." if hasattr(layer, "model") else hint
            raise TypeError(f"The layer {name} is a {type(layer).__name__}, not a model.{hint}")
        return Given.of(name, layer)

    def each(name: str, x: Any) -> list[Population]:
        if not callable(x) or isinstance(x, Model) or hasattr(x, "forward"):
            return [given_as(name, load(x) if isinstance(x, str | os.PathLike) else x)] * trials
        return [given_as(name, x(np.random.default_rng([seed, k]))) for k in range(trials)]

    return [each(*pair) for pair in pairs]


def _layer_name(place: int, layer: object) -> str:
    if isinstance(layer, str | os.PathLike):
        return str(os.fspath(layer))
    name = getattr(layer, "__name__", "")
    return name if name.isidentifier() else f"layer {place}"


def _form(word: object) -> str:
    if _plain(word) not in FORMS:
        raise ValueError(f"{word!r} is not a form. Choose from: {', '.join(FORMS)}")
    return _plain(word)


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
