"""Layers that a check could take for something else, for `promises.py`.

Each has a flaw whose strength runs from negligible to gross, so some must be refused and some not.
"""

import numpy as np
from scipy.special import softmax

import headwise

SIZES = [(16, 2), (16, 4), (24, 3), (32, 4)]
BARE = ["window behind a passing failure", "heads under a skip", "heads under an offset"]
BLOCKS = [
    "scaled residual",
    "residual scaled by channel",
    "two blocks that share keys and values",
    "a second block",
    "norm on queries and keys",
    "norm on the attention's output",
    "table of positions",
]


def normed(x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)


def trap(dtype, rng):
    """The kind, the dimension, the entry point, the oracle, and what a right model computes."""
    kind, (d, H) = rng.choice(BARE + BLOCKS), SIZES[rng.integers(len(SIZES))]
    strength, window = 10 ** rng.uniform(-8, 0), rng.integers(9, 100)
    first, second = rng.normal(0, d**-0.5, (2, 6, d, d)).astype(dtype)
    table = rng.standard_normal((256, d)).astype(dtype)
    failures = [ConnectionError("reset")]

    def flawed(name, plain, other):
        return plain + float(strength) * (other - plain) if kind == name else plain

    def attention(last, X, weights=first, output=first[3]):
        """For m last tokens (batch, m, d), each of which sees the tokens up to its own."""
        q, k, v = (
            (x @ M).reshape(*x.shape[:2], H, -1).swapaxes(1, 2)
            for x, M in zip((last, X, X), weights, strict=False)
        )
        q, k = (flawed("norm on queries and keys", x, normed(x)) for x in (q, k))
        seen = np.tri(last.shape[1], X.shape[1], X.shape[1] - last.shape[1], dtype=bool)
        shares = softmax(np.where(seen, q @ k.mT / (d / H) ** 0.5, -np.inf), axis=-1)
        y = (shares @ v).swapaxes(1, 2).reshape(last.shape) @ output
        return flawed("norm on the attention's output", y, normed(y))

    def network(h, weights=first):
        return np.tanh(normed(h) @ weights[4]) @ weights[5]

    def block(X):
        """The last token's output, and the same without what the networks add."""
        X = flawed("table of positions", X, X + table[: X.shape[1]])
        last = X if kind == "a second block" else X[:, -1:]
        skip = flawed("scaled residual", last, last / 2)
        skip = flawed("residual scaled by channel", skip, last * table[0])
        half = skip + attention(normed(last), normed(X))
        h = half + network(half)
        if kind == "a second block":
            more = attention(normed(h[:, -1:]), normed(h), second, second[3]) * float(strength)
        elif kind == "two blocks that share keys and values":
            more = attention(normed(h), normed(X), first, second[3]) * float(strength)
        else:
            return h[:, -1], half[:, -1]
        return (h + more + network(h + more, second))[:, -1], (half + more)[:, -1]

    def bare(X):
        if kind == BARE[0]:
            return attention(X[:, -1:], X[:, -window:])[:, 0]
        rest = X[:, -1] if kind == "heads under a skip" else table[0]
        return rest + float(strength) * attention(X[:, -1:], X)[:, 0]

    def oracle(X):
        if kind == BARE[0] and X.shape[1] > 20 and failures:
            raise failures.pop()
        return bare(X.astype(dtype)) if kind in BARE else block(X.astype(dtype))[0]

    if kind in BARE:
        return kind, d, headwise.recover, oracle, bare
    return kind, d, headwise.recover_from_block, oracle, lambda X: block(X)[1]


def is_misled(result, right, rng):
    """Whether a result's outputs on ordinary tokens are further off than it says."""
    X = rng.standard_normal((128, result.checked_length, result.model.dim))
    whole, missed = right(X), result.model(X) - right(X)
    if result.model.caveats:  # a block's offset is not claimed
        missed -= missed.mean(axis=0)
    added = np.linalg.norm(whole - right(X[:, -1:]))
    doubt = result.error * np.linalg.norm(whole) + result.uncertainty.max(initial=0) * added
    hidden = max(added / 10, 30 * result.noise * np.linalg.norm(whole))
    return bool(np.linalg.norm(missed) > min(10 * doubt, hidden))
