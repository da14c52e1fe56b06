"""A block's feed-forward network, with the norm before it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit, ndtr

from headwise.arguments import real_array
from headwise.arrays import Array, lengths, read_only
from headwise.models.layer import Layer
from headwise.models.norms import KINDS, Norm

AT_ONCE = 512  # tokens, so that memory does not grow with the batch times the units
QUICK = 1.702  # quick GELU is SiLU with its input scaled by this
# Each activation is t times its step here, which is symmetric, so act(t) − act(−t) = t.
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": ndtr,
    "gelu_tanh": lambda t: expit(np.sqrt(8 / np.pi) * t * (1 + 0.044715 * t * t)),
    "quick_gelu": lambda t: expit(QUICK * t),
    "silu": expit,
    "relu": lambda t: t > 0,
}


@dataclass(frozen=True, eq=False, init=False, repr=False)
class FeedForward:
    """With z the normalised token, the network gives::

        Σ_j act(inputs[j] · z + bias[j]) outputs[j] + offset,   or, if it has gates,
        Σ_j act(gates[j] · z + gate_bias[j]) (inputs[j] · z + bias[j]) outputs[j] + offset.

    `inputs`, `outputs` and `gates` are (units, d). None means zeros for the biases and the offset.
    `activation` is "gelu", "gelu_tanh", "quick_gelu", "silu" or "relu". The norm's gain and bias
    are folded into the weights, which are centred under a LayerNorm.

    >>> network = FeedForward([[1, 0]], [[0, 2]], activation="relu", norm=Norm("rms", eps=0))
    >>> network([3.0, 3.0])
    array([0., 2.])
    """

    inputs: Array
    outputs: Array
    activation: str
    norm: Norm
    bias: Array
    offset: Array
    gates: Array | None
    gate_bias: Array | None

    def __init__(
        self,
        inputs: ArrayLike,
        outputs: ArrayLike,
        *,
        activation: str,
        norm: Norm,
        bias: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        gates: ArrayLike | None = None,
        gate_bias: ArrayLike | None = None,
    ) -> None:
        if (inputs := real_array("inputs", inputs)).ndim != 2 or not inputs.size:
            raise ValueError(f"inputs must have shape (units, dim), not {inputs.shape}")
        if not isinstance(norm, Norm) or norm.where != "before":
            raise TypeError(f'norm must be a headwise.Norm with where="before", not {norm!r}')
        if gates is None and gate_bias is not None:
            raise ValueError("gate_bias goes with gates")
        m, d = inputs.shape
        gain, shift = (
            np.full(d, _shaped("the norm's gain or bias", x, *[d][: x.ndim]))
            for x in (norm.gain, norm.bias)
        )

        def folded(weight: Array, own: Array) -> tuple[Array, Array]:
            return read_only(norm.centred(weight * gain)), read_only(own + weight @ shift)

        inputs, bias = folded(inputs, _shaped("bias", bias, m))
        if gates is not None:
            gates, gate_bias = folded(
                _shaped("gates", gates, m, d), _shaped("gate_bias", gate_bias, m)
            )
        vars(self).update(inputs=inputs, bias=bias, gates=gates, gate_bias=gate_bias)
        vars(self).update(
            outputs=_shaped("outputs", outputs, m, d), offset=_shaped("offset", offset, d)
        )
        plain = Norm.plain(norm.kind, "before", norm.eps, d)
        vars(self).update(activation=activation_name(activation), norm=plain)

    @property
    def units(self) -> int:
        return len(self.inputs)

    def __call__(self, x: ArrayLike) -> Array:
        """(..., d) to (..., d), with the norm and without a residual."""
        if (x := real_array("x", x, copy=None)).shape[-1:] != self.offset.shape:
            raise ValueError(f"x must have shape (..., {len(self.offset)}), not {x.shape}")
        return after_norm(self, self.norm.normalised(x))

    def __repr__(self) -> str:
        gated = "" if self.gates is None else "gated "
        norm = f"{KINDS[self.norm.kind]} (eps {self.norm.eps:.3g})"
        return f"FeedForward(units={self.units}, {gated}{self.activation}, {norm})"

    def _arrays(self) -> dict[str, Array]:
        return {name: x for name, x in vars(self).items() if isinstance(x, np.ndarray)}

    def _weights(self) -> Array:
        """(1 or 2, units, d + 1): what the activation reads, and then what a gate multiplies."""
        pairs = (self.gates, self.gate_bias), (self.inputs, self.bias)
        return np.array(
            [np.column_stack([w, b]) for w, b in pairs if w is not None and b is not None]
        )

    @classmethod
    def _of(
        cls, weights: Array, outputs: Array, offset: Array, activation: str, norm: Norm
    ) -> Self:
        gates, gate_bias = (
            (weights[0, :, :-1], weights[0, :, -1]) if weights[1:].size else (None, None)
        )
        inputs, bias = weights[-1, :, :-1], weights[-1, :, -1]
        return cls(
            inputs,
            outputs,
            activation=activation,
            norm=norm,
            bias=bias,
            offset=offset,
            gates=gates,
            gate_bias=gate_bias,
        )


def require_block(layer: Layer, network: FeedForward, parallel: bool) -> None:
    if not isinstance(network, FeedForward):
        raise TypeError(f"expected a headwise.FeedForward, not {type(network).__name__}")
    if not isinstance(parallel, bool):
        raise TypeError(f"parallel must be True or False, not {parallel!r}")
    before = layer.norm and layer.norm.where == "before"
    if not (before and np.array_equal(layer.skip, np.eye(layer.dim))):
        raise ValueError("A block's attention needs a norm before it, and a plain residual.")
    if layer.of_block:
        raise ValueError("A block's attention needs its offset, which this one lacks.")
    if (width := len(network.offset)) != layer.dim:
        raise ValueError(f"The attention has dim={layer.dim}, and the network {width}.")


def activation_name(name: object) -> str:
    if name not in tuple(ACTIVATIONS):
        raise ValueError(f"activation must be one of {', '.join(ACTIVATIONS)}, not {name!r}")
    return str(name)


def activity(network: FeedForward, t: Array) -> Array:
    """What multiplies each unit's output vector. t is (1 or 2, ..., units), as `_weights` gives."""
    return np.asarray(ACTIVATIONS[network.activation](t[0]) * t.prod(axis=0))


def after_norm(network: FeedForward, Z: Array) -> Array:
    """The network's outputs for normalised tokens."""
    pairs = (network.gates, network.gate_bias), (network.inputs, network.bias)
    parts = []
    for rows in np.array_split(flat := Z.reshape(-1, Z.shape[-1]), len(flat) // AT_ONCE + 1):
        t = np.array([rows @ weight.T + bias for weight, bias in pairs if weight is not None])
        parts.append(activity(network, t) @ network.outputs + network.offset)
    return np.vstack(parts).reshape(Z.shape)


def with_activation(network: FeedForward, name: str) -> FeedForward:
    """The same function under SiLU or quick GELU, if it has one and `name` is the other."""
    if {name, network.activation} != {"silu", "quick_gelu"}:
        return network
    weights, scale = network._weights(), QUICK if name == "silu" else 1 / QUICK
    weights[0] *= scale
    return network._of(weights, network.outputs / scale, network.offset, name, network.norm)


def canonical_network(network: FeedForward) -> FeedForward:
    """Where a unit's inputs can trade size with its output, they get length one."""
    weights, outputs = network._weights(), network.outputs
    for linear in weights[network.activation != "relu" :]:
        sizes = np.where(linear.any(axis=1), lengths(linear), 1)[:, None]
        linear /= sizes
        outputs = outputs * sizes
    return network._of(weights, outputs, network.offset, network.activation, network.norm)


def _shaped(name: str, value: ArrayLike | None, *shape: int) -> Array:
    array = np.zeros(shape) if value is None else real_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    return read_only(array)
