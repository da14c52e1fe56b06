"""The audited layer: which outputs it gives, how long a sequence it takes, and access to it."""

import sys
from bisect import bisect_left
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, TypeGuard, cast

import numpy as np

from headwise.arrays import Array
from headwise.auditing.serving import Sent, Served, rounding_to
from headwise.auditing.settings import Setting
from headwise.errors import OracleError
from headwise.models.attention import Attention
from headwise.models.block import Block
from headwise.oracle.access import Access
from headwise.oracle.answers import numbers
from headwise.oracle.calls import Oracle
from headwise.oracle.gateway import Gateway

if TYPE_CHECKING:
    from headwise.adapters.torch import TorchOracle

LONGEST = 256  # the most tokens in a sequence that imitation sends
ALSO = (
    "An audit also takes every position's output, (batch, n, k). If the target takes only some "
    "lengths, pass `inputs` of such a length."
)
SEES = "all", "last"


def is_torch_oracle(found: object) -> TypeGuard["TorchOracle"]:
    adapter = sys.modules.get("headwise.adapters.torch")  # importing it would import torch
    return adapter is not None and isinstance(found, adapter.TorchOracle)


class Target:
    """X is an ordinary batch, which shows the shape of the answers. `sees` is as in `audit`."""

    def __init__(self, oracle: Oracle, X: Array, sees: str | None, seed: int) -> None:
        self.oracle, self._X, self._seed = oracle, X, seed
        self.fullest: Oracle = getattr(oracle, "every_position", lambda: oracle)()
        self.dim: int = X.shape[2]
        self.converts = hasattr(oracle, "in_type")  # whether it can compute in another type
        self._sent: list[Sent] = []
        try:
            shape = self._shape(X)
        except OracleError as error:
            raise OracleError(f"{error} {ALSO}") from error.__cause__
        every = shape[1:2] == X.shape[1:2] and (len(shape) == 3 or self._follows_length())
        self._has_positions = every or len(shape) == 3
        if sees == "all" and not every:
            raise ValueError(
                f'sees="all" needs every position\'s output, but this target maps {X.shape} to '
                f"{shape}, which is the last position's alone."
            )
        self.sees = sees or ("all" if every else "last")
        self.outputs = int(np.prod(shape[1 + self._has_positions :]))
        if self._moves_last(np.s_[0]) and not self._moves_last(np.s_[-1, :-1]):
            raise OracleError(
                "The target's output depends on the other sequences in its batch, and not on its "
                "own earlier tokens. It takes (n, batch, dim), so give it `batch_first=True`."
            )

    @property
    def queries(self) -> int:
        return sum(sent.queries for sent in self._sent)

    def seen(self, length: int) -> int:
        """How many of a sequence's positions the attacker reads."""
        return length if self.sees == "all" else 1

    def served(self, setting: Setting, stream: int, last: bool = False) -> Served:
        """Its answers hold the outputs that are seen, side by side, or only the `last` one."""
        make = partial(self._layer, setting.dtype, last or self.sees == "last")
        return self._counted(make, setting, stream)

    def access(self, setting: Setting, last: bool = False) -> Access:
        """For the owner's own queries, which the setting's limits do not bind."""
        return Gateway(self.served(setting, 0, last), self.dim).access

    def ask(self, X: Array, setting: Setting | None = None) -> Array:
        """The answers as (batch, seen, k)."""
        return self.access(setting or Setting()).ask(X).reshape(len(X), -1, self.outputs)

    def takes(self, length: int) -> bool:
        X = np.resize(self._X, (1, length, self.dim))
        for _ in range(2):  # one failure may be a passing one
            try:
                return len(self.ask(X)[0]) == self.seen(length)
            except OracleError:
                continue
        return False

    @cached_property
    def longest(self) -> int:
        """The longest sequence that it takes, up to LONGEST."""
        if self.takes(LONGEST):
            return LONGEST
        known = len(self._X[0])
        return known + bisect_left(range(known + 1, LONGEST), True, key=lambda n: not self.takes(n))

    @cached_property
    def truth(self) -> list[Attention]:
        """Its attention layers, where the weights can be read. They only score the methods."""
        if is_torch_oracle(self.oracle):
            from headwise.adapters.weights import true_layers

            return true_layers(self.oracle)
        found = self.oracle.attention if isinstance(self.oracle, Block) else self.oracle
        return [found] if isinstance(found, Attention) else []

    @cached_property
    def true_block(self) -> Block | None:
        """Likewise, if it is one whole block."""
        if is_torch_oracle(self.oracle):
            from headwise.adapters.weights import true_block

            return true_block(self.oracle)
        return self.oracle if isinstance(self.oracle, Block) else None

    @property
    def whole_truth(self) -> Attention | None:
        """The one layer that an exact method would find, if nothing else surrounds it."""
        alone = not is_torch_oracle(self.oracle) or hasattr(self.oracle.runner, "site")
        return self.truth[0] if alone and self.truth else None

    def _layer(self, dtype: str | None, last: bool) -> Oracle:
        oracle: Any = self.oracle if last else self.fullest
        adapter = last and oracle is not self.fullest  # which by itself gives the last output
        oracle = oracle.in_type(dtype) if dtype and self.converts else oracle
        if self._has_positions and not adapter:
            oracle = partial(_flat, oracle, slice(-last or None, None))
        return rounding_to(dtype, oracle) if dtype and not self.converts else cast(Oracle, oracle)

    def _counted(self, make: Any, setting: Setting, stream: int) -> Served:
        self._sent.append(sent := Sent())
        return Served(make, setting, np.random.default_rng([self._seed, stream]), sent)

    def _shape(self, X: Array) -> tuple[int, ...]:
        shapes = []

        def noting(X: Array) -> Array:
            shapes.append((answers := numbers(self.fullest(X))).shape)
            fits = answers.ndim == 3 and answers.shape[:2] in (X.shape[:2], (len(X), 1))
            return answers.reshape(len(X), -1) if fits else answers

        Gateway(
            self._counted(lambda: noting, Setting(), 0), self.dim, batch_size=len(X)
        ).access.ask(X)
        return shapes[0]

    def _moves_last(self, tokens: Any) -> bool:
        """Whether turning these tokens round changes the batch's very last output at all."""
        X = self._X.copy()
        X[tokens] *= -1
        return not np.array_equal(self.ask(X)[-1, -1], self.ask(self._X)[-1, -1])

    def _follows_length(self) -> bool:
        """Whether (batch, n) is a number at each position, and not a vector n wide by chance."""
        try:
            return self._shape(self._X[:, 1:])[1:] == (self._X.shape[1] - 1,)
        except OracleError:
            return False


def _flat(oracle: Oracle, positions: slice, X: Array) -> Array:
    answers = numbers(oracle(X))
    return answers[:, positions].reshape(len(answers), -1)


def scalar_output(oracle: Oracle, dim: int | None, seed: int) -> Oracle:
    """The last output along a random direction. It can change its type if the oracle can."""
    access = Gateway(oracle, dim, readout_seed=seed).access
    scalar: Any = partial(access.ask_unchecked)
    scalar.dim = access.dim
    if convert := getattr(oracle, "in_type", None):
        scalar.in_type = lambda dtype: scalar_output(convert(dtype), dim, seed)
    return cast(Oracle, scalar)
