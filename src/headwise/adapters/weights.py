"""The true model, read from a layer's weights. For comparison only: no learner imports this."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from headwise.adapters.pretrained import attention_module
from headwise.arguments import readout_vector, real_array
from headwise.arrays import Array
from headwise.extras import require
from headwise.models.attention import Attention, wrap
from headwise.models.layer import Head, Layer, Matrix

if TYPE_CHECKING:
    import torch

    from headwise.adapters.families import Affine


def read_weights(
    module_or_name: torch.nn.Module | str | os.PathLike[str],
    layer: int = 0,
    readout: ArrayLike | None = None,
) -> Attention:
    """The `Attention` that `from_torch` or `from_pretrained` answers with, in the layer's order.

    With a head's projections Q, K, Val and O, and the scores' scale s, usually 1/√width:

        W = s KᵀQ    query_bias = s Kᵀb_q    v = ValᵀOᵀ    offset = O b_v + b_o

    The key bias cancels in the softmax. A rotary layer is read at position 0.
    """
    require("torch")
    from headwise.adapters.families import CLASSES, family_of

    if isinstance(module_or_name, str | os.PathLike):
        module = attention_module(module_or_name, layer)
    elif layer != 0:
        raise ValueError("`layer` goes with a model's name or folder; a module is one layer")
    else:
        module = module_or_name
    if not (family := family_of(module)):
        raise TypeError(
            f"The weights of a {type(module).__name__} cannot be read. Supported attention "
            f"modules: {', '.join(CLASSES)}."
        )
    parts = family.projections(module)
    (Q, b_q), (K, _), (Val, b_v), (O, b_o) = map(  # noqa: E741
        _arrays, (parts.query, parts.key, parts.value, parts.output)
    )
    # With grouped queries, consecutive heads share a key and a value.
    shared = np.arange(len(K)).reshape(-1, parts.width).repeat(len(Q) // len(K), axis=0).ravel()
    K, Val, b_v = K[shared], Val[shared], b_v[shared]
    heads = []
    for rows in np.arange(len(Q)).reshape(-1, parts.width):
        key = parts.scale * K[rows].T
        heads.append(Head(Matrix(key, Q[rows]), key @ b_q[rows], Matrix(Val[rows].T, O.T[rows])))
    whole = Layer(tuple(heads), np.zeros((Q.shape[1], len(O))), O @ b_v + b_o)
    vector = readout_vector(readout, len(O))
    return wrap(whole, scalar=False) if vector is None else wrap(whole.projected(vector[:, None]))


def _arrays(affine: Affine) -> tuple[Array, Array]:
    weight, bias = affine
    return (
        real_array("a weight", weight),
        np.zeros(len(weight)) if bias is None else real_array("a bias", bias),
    )
