"""Trial runs of an ONNX graph, since a file's declared axes and input names can mislead."""

import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from headwise.adapters.onnx_graph import Graph
from headwise.arrays import Array
from headwise.errors import OracleError

Shapes = dict[int, tuple[int, ...]]  # of the output, by length

LENGTHS = (1, 2, 3, 9)
# The sizes that an export may have been traced with, and the most tokens worth one trial run.
SIZES, MAX_TOKENS = (*range(1, 17), 20, 24, 32, 50, 64, 77, 100, 128, 197, 256, 512), 1024
ROLE = re.compile(
    r"(inputs?_)?(q|k|v|qk|kv|query|queries|keys?|values?|key_value)(_in|_input|_states)?[._]?\d*",
    re.IGNORECASE,
)
EXPORT = (
    "Export it again with a free length: torch.onnx.export(module, (x,), path, dynamo=True, "
    'dynamic_shapes=({0: "batch", 1: "n"},)), for an x of shape (2, 5, dim). `dynamic_axes` with '
    "the older exporter is not enough, as it can leave the traced length inside the graph."
)


def try_shapes(graph: Graph) -> tuple[int | None, Shapes]:
    """The batch size that the graph needs, if any, and one sequence's output at each length."""
    if all(isinstance(x.shape[1], int) for x in graph.inputs):
        raise _fixed_axis(graph, max(graph.declared(1)))
    # A batch that is declared free may be frozen inside.
    working: dict[int, Shapes] = {}
    for batch in [graph.batch] if graph.batch else SIZES:
        if batch > 3 and working:
            break
        with suppress(Exception):
            shapes = {n: _run(graph, batch, n).shape for n in LENGTHS}
            if all(shape[:1] == (batch,) for shape in shapes.values()):
                working[batch] = {n: shape[1:] for n, shape in shapes.items()}
    if not working:
        raise _why_it_fails(graph)
    return (None if len(working) == 3 else max(working)), working[max(working)]


def read_outputs(graph: Graph, shapes: Shapes) -> tuple[bool, int]:
    """Whether the output has an axis of positions, all or only the last, and how wide it is."""
    every = all(shape[:1] == (n,) for n, shape in shapes.items())
    positions = every or all(len(shape) == 2 and shape[0] == 1 for shape in shapes.values())
    tails = {shape[positions:] for shape in shapes.values()}
    if len(tails) > 1 or len(tail := tails.pop()) > 1:
        raise _wrong_output(graph, f"For lengths {LENGTHS}, a sequence gives {[*shapes.values()]}.")
    return positions, math.prod(tail)


def require_token_inputs(graph: Graph) -> None:
    """Several inputs must be the query, key and value, by their names or by how they act."""
    if (others := _unnamed(graph)) and not _act_as_attention(graph):
        raise graph.unsuitable(others)


def _unnamed(graph: Graph) -> list[Any]:
    """Those of several inputs that are not named as a query, a key or a value."""
    return [x for x in graph.inputs if len(graph.inputs) > 1 and not ROLE.fullmatch(x.name)]


def _act_as_attention(graph: Graph) -> bool:
    """One input acts through its last token, the rest in any order, and one of two linearly."""
    rng, everything = np.random.default_rng(0), range(len(graph.inputs))
    arrays = rng.standard_normal((len(everything), 4, 3, graph.dim))
    base = graph.outputs(list(arrays))
    rounding = graph.epsilon**0.5

    def change(chosen: list[int], edit: Callable[[Array], Array]) -> Array:
        return graph.outputs([edit(X) if i in chosen else X for i, X in enumerate(arrays)]) - base

    def small(difference: Array) -> bool:
        return bool(np.linalg.norm(difference) <= rounding * np.linalg.norm(base))

    # Not a change of sign alone, which a cosine of positions would hide.
    used = [i for i in everything if change([i], lambda X: -X / 2).any()]
    earlier = np.array([-1 / 2, -1 / 2, 1])[:, None]
    sources = [i for i in used if change([i], lambda X: earlier * X).any()]
    if len(used) <= 1:
        return True
    if len(used) - len(sources) != 1 or len(sources) > 2:
        return False
    linear = (small(change([i], np.negative) - 2 * change([i], np.zeros_like)) for i in sources)
    return small(change(sources, lambda X: X[:, ::-1])) and (len(sources) == 1 or any(linear))


def _run(graph: Graph, batch: int, n: int) -> Array:
    return graph.run([np.zeros((batch, n, graph.dim))] * len(graph.inputs))


def _failure(graph: Graph, batch: int, n: int) -> Exception | None:
    try:
        _run(graph, batch, n)
    except Exception as error:
        return error
    return None


def _why_it_fails(graph: Graph) -> OracleError:
    first = graph.batch or 2
    failures = {n: error for n in LENGTHS if (error := _failure(graph, first, n))}
    if not failures:
        shape = _run(graph, first, 3).shape
        return _wrong_output(graph, f"An input of shape {(first, 3, graph.dim)} gives {shape}.")
    failure = f"The failure on length {min(failures)}: {failures[min(failures)]}"
    if others := _unnamed(graph):
        return graph.unsuitable(others, failure)
    if fixed := [x for x in graph.inputs if isinstance(x.shape[1], int) and x.shape[1] > 1]:
        return OracleError(
            f"{graph.path} has the length of its input `{fixed[0].name}` frozen at "
            f"{fixed[0].shape[1]}. {EXPORT}"
        )
    for batch in [graph.batch] if graph.batch else SIZES:
        lengths = [n for n in SIZES if batch * n <= MAX_TOKENS and not _failure(graph, batch, n)]
        if len(lengths) == 1:
            return _fixed_axis(graph, lengths[0], "declares a free sequence length, but ", batch)
        if lengths:
            return OracleError(
                f"{graph.path} must take every length from 1, but with a batch of {batch} it runs "
                f"on only these of the lengths tried: {lengths}. {failure}"
            )
    return OracleError(
        f"{graph.path} runs on none of the batch sizes and lengths tried, so the cause is unknown. "
        f"Its tokens' dimension may not be {graph.dim}, or an axis may be frozen at an unusual "
        f"size. {failure}"
    )


def _fixed_axis(graph: Graph, size: int, but: str = "", batch: int = 3) -> OracleError:
    """Axis 1 is fixed at `size`. It is the batch if the tokens attend along axis 0 instead."""
    X = np.random.default_rng(0).standard_normal((graph.batch or batch, size, graph.dim))

    def mixes(axis: int) -> bool:
        other = X.copy()
        other.swapaxes(0, axis)[0] *= -1
        before, after = (graph.run([Z] * len(graph.inputs)) for Z in (X, other))
        return X.shape[axis] > 1 and bool((before - after).take(-1, axis).any())

    with suppress(Exception):
        if mixes(0) and not mixes(1):
            return OracleError(
                f"{graph.path} takes (n, batch, dim): its tokens attend along axis 0, and axis 1 "
                f"is a batch fixed at {size}. Export it with the batch first, as with "
                "`batch_first=True`, and with n free."
            )
    return OracleError(f"{graph.path} {but}has its sequence length frozen at {size}. {EXPORT}")


def _wrong_output(graph: Graph, measured: str) -> OracleError:
    return OracleError(
        f"The first output of {graph.path}, `{graph.output}`, must be every position's, "
        f"(batch, n, k), or the last one's, (batch, 1, k) or (batch, k). {measured}"
    )
