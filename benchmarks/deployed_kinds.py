"""Random layers with norms, rotary positions and blocks round them, for `promises.py`."""

import numpy as np

import headwise

PLACES = ["before", "before, no residual", "after", "block", "rotary alone"]
SIZES = [(16, 2), (24, 2), (24, 3), (32, 4)]
SCALES = {"even": [1], "sharp": [4], "faint": [0.1], "mixed": [0.2, 4], "one uniform": [0, 1, 1, 1]}


def deployed_layer(dtype, rng):
    """A description, an oracle that computes in `dtype`, and the model that it stands for."""
    place, scales = rng.choice(PLACES), rng.choice(list(SCALES))
    (d, H), kind = SIZES[rng.integers(len(SIZES))], rng.choice(["layer", "rms"])
    r, eps = d // H, 10 ** rng.uniform(-9, -3)
    rotates = place == "rotary alone" or (place != "after" and rng.random() < 0.4)
    planes = r // 2 // rng.integers(1, 3) * rotates
    angles = rng.choice([1e2, 1e4, 1e6]) ** (-np.arange(planes) / max(planes, 1))
    Q, K, V, O, A, B = rng.normal(0, d**-0.5, (6, d, d)).astype(dtype)  # noqa: E741
    Q *= np.resize(SCALES[scales], H).repeat(r)[:, None].astype(dtype)
    bq, bk, bv, shift = (rng.integers(2) * rng.normal(0, 0.3, (4, d))).astype(dtype)
    bq *= Q.any(axis=1)
    gain = np.exp(rng.normal(0, 0.3, d)).astype(dtype)

    def norm(x):
        x = x - x.mean(-1, keepdims=True) if kind == "layer" else x
        return gain * x / np.sqrt(np.mean(x**2, -1, keepdims=True) + float(eps)) + shift

    def turned(x):
        x = x.reshape(*x.shape[:2], H, r)
        turns = np.arange(x.shape[1])[:, None, None] * angles
        (a, b), cos, sin = (
            (x[..., i : 2 * planes : 2] for i in (0, 1)),
            np.cos(turns),
            np.sin(turns),
        )
        parts = [a * cos - b * sin, a * sin + b * cos, x[..., 2 * planes :]]
        return np.concatenate(parts, -1).astype(dtype)

    def answer(X):
        X = X.astype(dtype)
        x = X if place in ("after", "rotary alone") else norm(X)
        scores = np.einsum("bhr,bnhr->bhn", turned(x @ Q.T + bq)[:, -1], turned(x @ K.T + bk))
        weights = np.exp((scores - scores.max(-1, keepdims=True)) / r**0.5)
        weights /= weights.sum(-1, keepdims=True)
        values = (x @ V.T + bv).reshape(*x.shape[:2], H, r)
        y = np.einsum("bhn,bnhr->bhr", weights, values).reshape(-1, d) @ O.T + residual * X[:, -1]
        if place == "block":
            return y + np.tanh(norm(y) @ A) @ B
        return norm(y) if place == "after" else y

    residual, where = place != "before, no residual", "after" if place == "after" else "before"
    parts = {"q_bias": bq, "k_bias": bk, "v_bias": bv, "residual": residual}
    if place != "rotary alone":
        parts["norm"] = headwise.Norm(str(kind), where, eps, gain, shift)
    if planes:
        parts |= {"angles": angles, "pairing": "adjacent"}
    name = f"{place}, {kind}, {scales}, {planes} planes, {d, H}"
    return name, answer, headwise.Attention.from_qkv(Q, K, V, O, H, **parts)
