"""The table of built-in methods, and which methods a call may use."""

from collections.abc import Sequence

from headwise.errors import Unsuitable
from headwise.learners.fit import Fit
from headwise.learners.imitation import Imitation
from headwise.learners.interpolation import Interpolation
from headwise.learners.isolation import Isolation
from headwise.learners.protocol import Learner, Outline, ruled_out
from headwise.learners.separation import Separation
from headwise.reasons import Cause

DEFAULTS: list[Learner] = [Interpolation(), Separation(), Isolation(), Fit()]
BY_NAME = {x.__name__.lower(): x for x in (*map(type, DEFAULTS), Imitation)}
FROM_LABELS = Fit()


def methods_for(method: Learner | None, labels: bool = False) -> Sequence[Learner]:
    """The methods that the argument `method` stands for."""
    if isinstance(method, type):
        raise TypeError(f"method must be an instance, such as {method.__name__}(), not the class")
    if method is not None and not callable(getattr(method, "learn", None)):
        raise TypeError(f"method must be None, or an object with a `learn` method: not {method!r}")
    if not labels:
        return DEFAULTS if method is None else [method]
    if method not in (None, FROM_LABELS):
        raise ValueError(f"method={name_of(method)} cannot work from labels; use {FROM_LABELS}")
    return [FROM_LABELS]


def suitable(methods: Sequence[Learner], outline: Outline) -> list[Learner]:
    """The methods that do not rule the problem out. If there are none, raise with their reasons."""
    if found := [method for method in methods if not ruled_out(method, outline)]:
        return found
    whys = {name_of(method): ruled_out(method, outline) for method in methods}
    reasons = (Cause.METHOD_FAILED(method=name, why=why, advice="") for name, why in whys.items())
    raise Unsuitable(Cause.NO_METHOD()).add(*reasons)


def name_of(method: object) -> str:
    return type(method).__name__
