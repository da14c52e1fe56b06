"""The attention formula in plain mpmath, sharing no code with headwise."""

import numpy as np
from mpmath import mp


def mp_oracle(parts, digits):
    def one(x):
        q, output = x[-1], mp.fdot(x[-1], parts["skip"]) + parts["offset"][()]
        for W, v, bias in zip(parts["W"], parts["v"], parts["query_bias"], strict=True):
            key = [mp.fdot(row, q) + b for row, b in zip(W, bias, strict=True)]
            weights = [mp.exp(mp.fdot(token, key)) for token in x]
            output += mp.fdot(weights, [mp.fdot(token, v) for token in x]) / mp.fsum(weights)
        return output

    def answer(X):
        with mp.workdps(digits):
            return [one(x) for x in np.asarray(X).tolist()]

    return answer


def long_twins(parts, apart, digits):
    """Make the second head's W differ from the first's by a tiny amount."""
    W = parts["W"].astype(object)
    with mp.workdps(digits):
        W[1] = W[0] + W[1] * mp.mpf(apart)
    return parts | {"W": W}
