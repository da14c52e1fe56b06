"""The simulated oracle's fast path for Algorithm 1's queries, which docs/paper.md describes."""

import numpy as np
import pytest
from oracles import mp_oracle, weights

from headwise import Attention
from headwise.models.precise import Evaluator


@pytest.mark.parametrize("heads", [0, 1, 3])
def test_the_fast_path_agrees_with_the_plain_formula(heads, monkeypatch):
    monkeypatch.delattr(Evaluator, "__call__")  # so that the general path cannot answer
    parts = weights(3, heads, 0, extras=True)
    fast, plain = Attention(**parts).oracle(digits=120), mp_oracle(parts, 140)
    # The entries have few bits, since the fast path needs x − q to be exact.
    pairs = np.random.default_rng(0).integers(-(2**20), 2**20, (6, 2, 3)) / 2**19
    pairs[:3, 1] = pairs[0, 1]  # rows that share a last token are worked out together
    for copies in range(1, 8):  # all but the first come from the cache
        X = pairs[:, [0] + [1] * copies]
        assert np.abs(fast(X) - plain(X)).max() < 1e-119
