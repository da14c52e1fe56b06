"""The true model, read from a layer's weights. For comparison only: no learner imports this."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from headwise.adapters.extras import require
from headwise.adapters.pretrained import attention_module
from headwise.arguments import readout_vector, real_array
from headwise.arrays import Array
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

    With a head's projections Q, K, Val and O, each of width r:

        W = KᵀQ / √r    query_bias = Kᵀb_q / √r    v = ValᵀOᵀ    offset = O b_v + b_o

    The key bias cancels in the softmax.
    """
    require("torch")
    from headwise.adapters.families import family_of

    if isinstance(module_or_name, str | os.PathLike):
        module = attention_module(module_or_name, layer)
    elif layer != 0:
        raise ValueError("`layer` goes with a model's name or folder; a module is one layer")
    else:
        module = module_or_name
    parts = family_of(module).projections(module)
    (Q, b_q), (K, _), (Val, b_v), (O, b_o) = map(  # noqa: E741
        _arrays, (parts.query, parts.key, parts.value, parts.output)
    )
    heads = []
    for rows in np.split(np.arange(len(Q)), parts.heads):
        key = K[rows].T / np.sqrt(len(rows))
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
