"""What a Hugging Face model gives a block beside its tokens: masks, positions and rotary tables.

They are taken from the forward pass of a hollow copy of the model. Its weights are NaN and take no
memory, so an argument that depends on the tokens or on a weight gives itself away.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext, suppress
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from transformers import PretrainedConfig

from headwise.adapters.modules import unwrapped
from headwise.adapters.settings import InType, first, plain_settings
from headwise.adapters.stacks import INPUTS, Stack, layer_number, rebuilt
from headwise.errors import OracleError

TRIAL = 3  # tokens
FORMS = 0, 1, 2, 3  # a block returns its tokens alone, or first in a tuple of so many
SMALL = 4_000_000  # entries of a table that may give a block an argument, such as a position bias
KEPT = 64  # lengths whose arguments are remembered
CPU = torch.device("cpu")


class Carried:
    """Stands for what a block hands on to the next one, beside the tokens."""


class Absent(nn.Module):
    """In the place of a block that is not wanted. It has no weights, and passes its tokens on."""

    def __init__(self, block: nn.Module, form: int = 0) -> None:
        super().__init__()
        plain = {k: x for k, x in vars(block).items() if isinstance(x, str | int | float)}
        vars(self).update(plain)
        self.form: int = form

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        x = Arguments(args, kwargs).tokens
        return (x, *[Carried()] * (self.form - 1)) if self.form else x


class Arguments(NamedTuple):
    """A module's arguments. The tokens are the first."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tokens(self) -> Any:
        return next(iter(self.args or self.kwargs.values()))

    @property
    def tensors(self) -> list[Tensor]:
        """Beside the tokens."""
        return [x for x in tree_leaves(self.on(None)) if isinstance(x, Tensor)]

    def on(self, x: Tensor | None) -> "Arguments":
        if self.args:
            return Arguments((x, *self.args[1:]), self.kwargs)
        return Arguments((), self.kwargs | {next(iter(self.kwargs)): x})


class _Reached(Exception):
    """Ends a forward pass where it has shown what was wanted."""


def reaching(part: nn.Module, tower: nn.Module, inputs: dict[str, Tensor]) -> Arguments:
    """The arguments with which a tower calls one of its parts. Nothing runs past that."""
    seen = []

    def stop(_: nn.Module, args: Any, kwargs: Any) -> None:
        seen.append(Arguments(args, kwargs))
        raise _Reached

    with part.register_forward_pre_hook(stop, with_kwargs=True), suppress(_Reached):
        tower(**inputs)
    if not seen:
        raise ValueError("the model's forward pass never reaches it.")
    return seen[0]


class Host:
    """The model round one block. A `path` names a part of the block, and "" is all of it."""

    def __init__(self, stack: Stack, layer: int, at_zero: bool) -> None:
        self.takes, self.at_zero = stack.takes, at_zero
        self.name = type(unwrapped(stack.blocks[layer])).__name__
        self._stack, self.layer = stack.path, layer
        self._calls: dict[object, Arguments] = {}
        # A fresh block has none of the hooks and adapters that the user's may have.
        fresh = rebuilt(stack.tower).get_submodule(stack.path)
        built_for = layer_number(stack.blocks[layer])
        block = fresh[min(layer if built_for is None else built_for, len(fresh) - 1)]
        failures = []
        for self.learned, form in product((False, True), FORMS):
            blocks = [block if i == layer else Absent(x, form) for i, x in enumerate(stack.blocks)]
            self._tower = _hollow(stack, blocks, self.learned)
            try:
                self.trial = self._captured("", 2, TRIAL, torch.float32)
            except Exception as error:  # the model's own code, which may expect another form
                failures.append(error)
                continue
            if not _has_nan(self.trial):
                break
        else:
            if len(failures) < 2 * len(FORMS):
                raise ValueError(
                    f"Its model gives a {self.name} more of each token than its hidden state, "
                    "such as the token's own embedding, so the block cannot run alone."
                )
            raise ValueError(
                f"A {self.name} cannot be run as its model runs it: {failures[0]}"
            ) from failures[0]
        self.dim: int = self.trial.tokens.shape[-1]
        self._require_alone()
        alone = self._captured("", 1, TRIAL, torch.float32).tensors
        pairs = zip(alone, self.trial.tensors, strict=True)
        self._broadcasts = all(a.shape == b.shape or len(a) == 1 for a, b in pairs)

    @property
    def config(self) -> Any:
        return self._tower.config

    @property
    def block(self) -> nn.Module:
        """A fresh one, with hollow weights."""
        found: nn.Module = self._tower.get_submodule(self._stack)[self.layer]
        return found

    def call(self, path: str, x: Tensor) -> Arguments:
        """The arguments with which the model would run that part on these tokens."""
        batch, n = 1 if self._broadcasts else len(x), x.shape[1]
        if (
            key := (path, batch, n if self.takes == "input_ids" else 0, x.dtype)
        ) not in self._calls:
            if len(self._calls) > KEPT:
                self._calls = {}
            self._calls[key] = self._at_length(path, batch, n, x.dtype).on(None)
        call: Arguments = tree_map_only(Tensor, lambda a: a.to(x.device), self._calls[key])
        return call.on(x)

    def with_config(self, path: str, n: int, **changes: object) -> Arguments:
        """The arguments for n tokens, if the model's config had these changes."""
        twin = copy.copy(self)
        twin._tower = _copy(self._tower, lambda x: x, {})
        twin._tower.config = copy.copy(self.config)
        twin.config.update(changes)
        return twin._captured(path, 1, n, torch.float32)

    def own_call(self, path: str, x: Tensor) -> Arguments:
        """Like `call`, but from a new forward pass on this very batch."""
        call = self._at_length(path, len(x), x.shape[1], x.dtype)
        moved: Arguments = tree_map_only(Tensor, lambda a: a.to(x.device), call.on(x))
        return moved

    def traced(self) -> list[tuple[str, Any, Any]]:
        """Each part's path, first input and first output, in the order in which they finish."""
        block, steps = _copy(self.block, _converted(torch.float32), {}), []
        for path, part in block.named_modules():

            def note(_: nn.Module, args: Any, kwargs: Any, y: Any, path: str = path) -> None:
                steps.append((path, Arguments(args or (None,), kwargs).tokens, first(y)))

            part.register_forward_hook(note, with_kwargs=True)
        with plain_settings(CPU), CPU, torch.no_grad():
            try:
                block(*self.trial.args, **self.trial.kwargs)
            except Exception as error:  # the block's own code
                raise ValueError(f"A {self.name} of this config cannot run: {error!r}") from error
        return steps

    def _at_length(self, path: str, batch: int, n: int, dtype: torch.dtype) -> Arguments:
        try:
            return self._captured(path, batch, n, dtype)
        except Exception as error:  # as past the end of a table of positions
            tables = [x for x in self.trial.tensors if x.is_floating_point() and not _is_mask(x)]
            if tables or getattr(self.config, "sliding_window", None):
                raise OracleError(f"The layer's model cannot run {n} tokens: {error}") from error

        def longer(x: Tensor) -> Tensor | None:
            """Such a block has no use for positions, and its mask hides only later tokens."""
            later = torch.ones(n, n, dtype=torch.bool, device=CPU).triu(1)
            return x[..., :1, 1:2].where(later, x[..., 1:2, :1]) if _is_mask(x) else None

        with torch.inference_mode(False):
            call: Arguments = tree_map_only(
                Tensor, longer, self._captured(path, batch, TRIAL, dtype)
            )
        return call

    def _captured(self, path: str, batch: int, n: int, dtype: torch.dtype) -> Arguments:
        wide = InType(dtype, dtype) if dtype == torch.float64 else nullcontext()
        with torch.inference_mode(False), torch.no_grad(), plain_settings(CPU), CPU:
            # Some rotary tables remember the longest sequence so far, so each pass has a new copy.
            tower = _copy(self._tower, _converted(dtype), {})
            part = tower.get_submodule(f"{self._stack}.{self.layer}.{path}".rstrip("."))
            with wide:
                call = reaching(part, tower, self._inputs(batch, n, dtype))
        shape: tuple[int, ...] = getattr(call.tokens, "shape", ())
        if len(shape) != 3 or shape[0] != batch or (self.takes == "input_ids" and shape[1] != n):
            raise ValueError(f"it gets the shape {tuple(shape)}, and not (batch, n, dim).")
        return call

    def _inputs(self, batch: int, n: int, dtype: torch.dtype) -> dict[str, Tensor]:
        config = self.config
        if self.takes == "input_ids":
            ids = torch.full((batch, n), int(getattr(config, "pad_token_id", None) == 0))
            # Without a mask, equal positions would be taken for separate sequences.
            zero = {"position_ids": 0 * ids, "attention_mask": 0 * ids + 1}
            return {"input_ids": ids, **(zero if self.at_zero else {})}
        if self.takes == "pixel_values":
            size = config.image_size
            shape = config.num_channels, *((size, size) if isinstance(size, int) else size)
        elif self.takes == "input_features":
            shape = config.num_mel_bins, 2 * config.max_source_positions
        else:
            shape = (4000,)  # a quarter of a second
        return {self.takes: torch.full((batch, *shape), torch.nan, dtype=dtype)}

    def _require_alone(self) -> None:
        plain = Tensor | str | int | float | None
        if others := [x for x in tree_leaves(self.trial) if not isinstance(x, plain)]:
            carried = any(isinstance(x, Carried) for x in others)
            what = "what an earlier layer computed" if carried else f"a {type(others[0]).__name__}"
            raise ValueError(
                f"Its model gives this {self.name} {what} too, so it cannot run alone."
            )
        if self.takes != "input_ids" and self.trial.tensors:
            raise ValueError(
                f"Its model gives a {self.name} masks or tables that fit only the "
                f"{INPUTS[self.takes]} tower's own inputs, and not sequences of any length."
            )


def _is_mask(x: Tensor) -> bool:
    return x.ndim == 4 and x.shape[1:] == (1, TRIAL, TRIAL)


def _has_nan(call: Arguments) -> bool:
    return any(x.isnan().any() for x in call.tensors)


def _nan(like: Tensor, dtype: torch.dtype) -> Tensor:
    fill = torch.nan if like.is_floating_point() else 0
    kind = dtype if like.is_floating_point() else like.dtype
    return torch.full((), fill, dtype=kind, device=CPU).expand(like.shape)


def _hollow(stack: Stack, blocks: list[nn.Module], learned: bool) -> Any:
    """The tower with these blocks. If `learned`, it keeps its small tables but for the tokens'."""
    tokens = next(stack.tower.parameters())

    def emptied(x: Tensor) -> Tensor:
        small = learned and x.numel() <= SMALL and x is not tokens
        if x.is_meta or (isinstance(x, nn.Parameter) and not small):
            return nn.Parameter(_nan(x, torch.float32), requires_grad=False)
        twin = x.detach().to(CPU, copy=True)
        return nn.Parameter(twin, requires_grad=False) if isinstance(x, nn.Parameter) else twin

    with torch.inference_mode(False):
        tower = _copy(stack.tower, emptied, {id(stack.blocks): nn.ModuleList(blocks)})
    configs: dict[int, Any] = {}
    for part in tower.modules():
        if isinstance(config := vars(part).get("config"), PretrainedConfig):
            part.config = copy.deepcopy(config, configs)
            part.config.use_cache = False
        if getattr(part, "rope_type", None) == "dynamic":  # it forgets any longer sequence
            part.inv_freq = part.original_inv_freq
            part.max_seq_len_cached = part.original_max_seq_len
    return tower


def _converted(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Buffers, such as rotary angles, stay in float32 as they do in a half-precision model."""

    def convert(x: Tensor) -> Tensor:
        if not x.is_floating_point():
            return x
        if not any(x.stride()):
            return _nan(x, dtype) if x.ndim else x.to(dtype)
        least = dtype if isinstance(x, nn.Parameter) else torch.promote_types(dtype, torch.float32)
        return x.to(least, copy=True)

    return convert


def _copy(module: Any, convert: Callable[[Tensor], Tensor], instead: dict[int, Any]) -> Any:
    """With new tensors, in eval mode. Only a part with no weights keeps its hooks."""
    module = unwrapped(instead.get(id(module), module))
    twin, weighted = object.__new__(type(module)), next(module.parameters(), None) is not None
    for name, x in vars(module).items():
        if isinstance(x, OrderedDict) and "hooks" in name:
            x = OrderedDict(() if weighted else x)
        if not (weighted and name == "forward"):
            vars(twin)[name] = x
    tensors = {name: vars(module)[name] for name in ("_parameters", "_buffers")}
    parts = {name: x and _copy(x, convert, instead) for name, x in module._modules.items()}
    vars(twin).update(tree_map(lambda x: x if x is None else convert(x), tensors))
    vars(twin).update(_modules=parts, training=False)
    return twin
