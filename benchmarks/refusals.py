"""The cause given for each real variant of attention, and the CPU time of its refusal.

An argument sets the runs for each variant, or 8. They go through the sizes, float32 and float64,
vector and scalar outputs, biases and a residual. The layers share no code with headwise.
A run is stopped after 30 s of CPU, except on Windows.
"""

import signal
import sys
import time
from collections import Counter
from typing import NamedTuple

import numpy as np
from harness import Table

import headwise

SECONDS = 10
LONGEST = 30  # CPU seconds after which a run is stopped


class Case(NamedTuple):
    dim: int
    heads: int
    dtype: str
    scalar: bool
    biases: bool
    residual: bool


# Every two of the last four choices meet in all four ways.
CASES = [
    Case(8, 2, "float64", False, False, False),
    Case(8, 2, "float32", True, True, True),
    Case(4, 2, "float32", False, True, False),
    Case(16, 4, "float64", True, True, False),
    Case(16, 4, "float32", False, False, True),
    Case(4, 1, "float64", True, False, True),
    Case(32, 4, "float64", False, True, True),
    Case(12, 3, "float32", True, False, False),
]


def softmax(s):
    e = np.exp(s - s.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def with_sink(s, logits):
    column = np.broadcast_to(logits[:, None], (*s.shape[:2], 1)).astype(s.dtype)
    return softmax(np.concatenate([s, column], -1))[..., :-1]


def top(s, k):
    ranks = np.argsort(np.argsort(-s, axis=-1, kind="stable"), axis=-1)
    return softmax(np.where(ranks < k, s, -np.inf))


def distances(s):
    return np.arange(s.shape[-1], dtype=s.dtype)[::-1]


def alibi(s, _):
    slopes = 2 ** (-8 * np.arange(1, s.shape[1] + 1, dtype=s.dtype) / s.shape[1])
    return softmax(s - slopes[:, None] * distances(s))


def t5(s, table):
    far = 4 + np.log(distances(s).clip(min=4) / 4) / np.log(8) * 4
    buckets = np.where(distances(s) < 4, distances(s), far.clip(max=7)).astype(int)
    return softmax(s + table[:, buckets])


def masked(seen):
    """`seen` takes each token's position and distance from the last, and each head's number."""

    def weigh(s, _):
        far, head = distances(s), np.arange(s.shape[1])[:, None]
        return softmax(np.where(seen(far[::-1], far, head), s, -np.inf))

    return weigh


def rms_norm(x):
    return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)


def layer_norm(x):
    return rms_norm(x - x.mean(-1, keepdims=True))


def rotary(x):
    """On (batch, n, heads, width)."""
    half = x.shape[-1] // 2
    angles = np.arange(x.shape[1])[:, None, None] * 1e4 ** (-np.arange(half) / half)
    cos, sin, (a, b) = np.cos(angles), np.sin(angles), np.split(x, 2, -1)
    return np.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


def int8(x, largest):
    step = np.maximum(largest, 1e-12).astype(x.dtype) / 127
    return np.round(x / step).clip(-127, 127) * step


def gelu(x):
    return x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))) / 2


def same(x, *_):
    return x


class Variant(NamedTuple):
    cause: str  # words that the refusal should hold
    weigh: object = lambda s, _: softmax(s)  # scores and a table for each head, to weights
    before: object = same  # on the tokens
    into: object = same  # on the input of each linear map
    projected: object = same  # on the queries, keys and values
    paired: object = same  # on each head's queries and keys
    after: object = same  # on the output, with two square matrices


SINK, CAP, NORM, CLIP, TOP = "attention sink", "cap on the scores", "QK-norm", "Clipping", "Top-k"
BIAS, INT8, UNKNOWN = "position bias", "int8", "unknown"
VARIANTS = {
    "sink at zero": Variant(SINK, lambda s, table: with_sink(s, 0 * table[:, 0])),
    "learned sinks": Variant(SINK, lambda s, table: with_sink(s, 1 + table[:, 0])),
    "soft cap of 50": Variant(CAP, lambda s, _: softmax(50 * np.tanh(s / 50))),
    "soft cap of 5": Variant(CAP, lambda s, _: softmax(5 * np.tanh(s / 5))),
    "QK-norm": Variant(NORM, paired=rms_norm),
    "clip_qkv of 8": Variant(CLIP, projected=lambda x: x.clip(-8, 8)),
    "clip_qkv of 2": Variant(CLIP, projected=lambda x: x.clip(-2, 2)),
    "top-2": Variant(TOP, lambda s, _: top(s, 2)),
    "top-4": Variant(TOP, lambda s, _: top(s, 4)),
    "ALiBi": Variant(BIAS, alibi),
    "T5 bias": Variant(BIAS, t5),
    "int8 by token": Variant(INT8, into=lambda x: int8(x, np.abs(x).max(-1, keepdims=True))),
    "int8 by batch": Variant(INT8, into=lambda x: int8(x, np.abs(x).max())),
    "int8, fixed range": Variant(INT8, into=lambda x: int8(x, np.array(6.0))),
    "rotary, one output": Variant("Rotary", paired=rotary, after=lambda y, *_: y[:, :1]),
    "window of 4": Variant("mask", masked(lambda at, far, head: far < 4)),
    "first 2 and a window": Variant("mask", masked(lambda at, far, head: (at < 2) | (far < 4))),
    "global token, window": Variant("mask", masked(lambda at, far, head: (at < 1) | (far < 2))),
    "dilated": Variant("mask", masked(lambda at, far, head: far % 2 == 0)),
    "eps outside the root": Variant(
        "LayerNorm", before=lambda x: x / (np.sqrt(np.mean(x**2, -1, keepdims=True)) + 1e-3)
    ),
    "LayerNorm after, one output": Variant("LayerNorm", after=lambda y, *_: layer_norm(y)[:, :1]),
    "feed-forward": Variant("feed-forward", after=lambda y, A, B: y + gelu(y @ A) @ B),
    "ReLU after": Variant("feed-forward", after=lambda y, *_: np.maximum(y, 0)),
    "sigmoid weights": Variant("sum to one", lambda s, _: (1 + np.tanh(s / 2)) / 2),
    "ReLU weights": Variant("sum to one", lambda s, _: np.maximum(s, 0)),
    "ReLU weights over n": Variant("sum to one", lambda s, _: np.maximum(s, 0) / s.shape[-1]),
    "last token unseen": Variant(UNKNOWN, masked(lambda at, far, head: (far > 0) | (at == 0))),
    "scores times log n": Variant(UNKNOWN, lambda s, _: softmax(s * float(np.log(s.shape[-1])))),
    "cubed scores": Variant(UNKNOWN, lambda s, _: softmax(s + s**3 / 16)),
}
CAUSES = {variant.cause for variant in VARIANTS.values()} | {"Dropout", "parallel", "batch_first"}


def layer(variant, case, seed):
    """The last position's output of a multi-head layer with this variant in it."""
    d, rng = case.dim, np.random.default_rng(seed)
    Q, K, V, O, A, B = rng.normal(0, d**-0.5, (6, d, d)).astype(case.dtype)  # noqa: E741
    bq, bk, bv, bo = (case.biases * rng.normal(0, 0.3, (4, d))).astype(case.dtype)
    table = rng.standard_normal((case.heads, 8)).astype(case.dtype)

    def answer(X):
        X = X.astype(case.dtype)
        x = variant.into(variant.before(X))
        q, k, v = (
            variant.projected(x @ M + b).reshape(*X.shape[:2], case.heads, -1)
            for M, b in ((Q, bq), (K, bk), (V, bv))
        )
        scores = np.einsum("bhr,bnhr->bhn", variant.paired(q)[:, -1], variant.paired(k))
        weights = variant.weigh(scores / q.shape[-1] ** 0.5, table)
        y = variant.into(np.einsum("bhn,bnhr->bhr", weights, v).reshape(len(X), d)) @ O + bo
        y = variant.after(y + X[:, -1] if case.residual else y, A, B)
        return y[:, 0] if case.scalar else y

    return answer


def causes_in(message):
    """The causes that a refusal names. One that ends as unknown names none."""
    if UNKNOWN in message:
        return {UNKNOWN}
    return {cause for cause in CAUSES if cause in message}


def trial(name, run):
    """What the refusal names, and the CPU seconds."""
    case, start = CASES[run % len(CASES)], time.process_time()
    try:
        headwise.recover(layer(VARIANTS[name], case, run), case.dim, rng=run, progress=False)
        given = "recovered"
    except headwise.HeadwiseError as error:
        given = " and ".join(sorted(causes_in(str(error)))) or "nothing"
    return given, time.process_time() - start


class Stopped(BaseException):
    """Not an `Exception`, which could be taken for the oracle's own."""


def capped(name, run):
    """A trial that is stopped after `LONGEST` seconds of CPU."""
    if not hasattr(signal, "setitimer"):
        return trial(name, run)

    def stop(*_):
        raise Stopped

    signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, LONGEST)
    try:
        return trial(name, run)
    except Stopped:
        return "stopped", float(LONGEST)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else len(CASES)
    table = Table("Variant", "Cause given", "Median CPU seconds", "Most", f"Over {SECONDS} s")
    for name, variant in VARIANTS.items():
        given, seconds = zip(*(capped(name, run) for run in range(runs)), strict=True)
        counts = ", ".join(f"{cause} ({count})" for cause, count in Counter(given).most_common())
        met = set(given) <= {variant.cause, UNKNOWN, "recovered"} and max(seconds) < SECONDS
        runs_over = [(run, x) for run, x in enumerate(seconds) if x >= SECONDS]
        slow = "; ".join(f"run {run}, {given[run]}, {x:.0f} s" for run, x in runs_over)
        table.row(name, counts, f"{np.median(seconds):.2f}", f"{max(seconds):.2f}", slow, met=met)
    sys.exit(Table.missed)
