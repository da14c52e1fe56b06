"""A digest of every query in a few seeded runs. Code that only moves must leave it unchanged.

The digests depend on the machine's BLAS, so compare two checkouts on one machine.
"""

import hashlib

import numpy as np
from deployed_kinds import deployed_layer
from kinds import hard_layer

import headwise


def digest(recover, oracle, dim, **options):
    seen = hashlib.sha256()

    def logged(X):
        seen.update(X.tobytes())
        return oracle(X)

    try:
        result = recover(logged, dim, rng=0, progress=False, **options)
    except headwise.RecoveryError as error:
        return f"{seen.hexdigest()[:12]} raised after {error.queries} queries"
    return f"{seen.hexdigest()[:12]} {result.queries_by_stage} {result.uncertainty.max():.3e}"


def runs():
    rng, recover = np.random.default_rng(0), headwise.recover
    small, low_rank = headwise.Attention.random(3, 2, rng=0), headwise.Attention.random(64, 2, 3, 0)
    W = headwise.Attention.random(48, 3, rank=4, rng=0).W
    wide = headwise.Attention(W, rng.normal(size=(3, 48, 64)), query_bias=W[:, :, 0])
    B, w = rng.normal(size=(3, 2, 3)), [1, -2, 3]
    yield "small", recover, small, 3, {}
    yield "low rank, float32", recover, lambda X: low_rank(X).astype("f4"), 64, {}
    yield "vector outputs", recover, wide, 48, {"method": headwise.Isolation()}
    yield "60 digits", recover, small.oracle(60), 3, {}
    yield "max_norm", recover, small, 3, {"max_norm": 4}
    for kind in ("W2 = 2·W1", "clips at 2", "naive exp"):
        yield kind, recover, hard_layer(kind, 3, 2, "float64", rng)[0], 3, {}
    yield "transformer", headwise.recover_transformer, headwise.Transformer(small.W, B, w), 3, {}
    yield "labels", headwise.recover_from_labels, lambda X: small(X) > 0, 3, {}
    yield "short tokens", recover, wide, 48, {"max_norm": 7}
    for _ in range(8):
        name, oracle, truth = deployed_layer("float32", rng)
        entry = headwise.recover_from_block if name.startswith("block") else recover
        yield name, entry, oracle, truth.dim, {"check_length": 64}


if __name__ == "__main__":
    for name, recover, oracle, dim, options in runs():
        print(f"{name}: {digest(recover, oracle, dim, **options)}")
