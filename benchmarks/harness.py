"""What the benchmarks share: an independent oracle, a meter round it, and a table of verdicts."""

import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from multiprocessing import get_context

import numpy as np

import headwise

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"


def random_weights(dim, heads, rng):
    return rng.normal(0, dim**-0.5, (heads, dim, dim)), rng.normal(0, dim**-0.5, (heads, dim))


def plain_attention(W, v, dtype, query_bias=None, offset=0, stable=True):
    """The model, computed in `dtype` throughout. Unless it is `stable`, its exp can overflow."""
    W, v = W.astype(dtype), v.astype(dtype)

    def answer(X):
        X = X.astype(dtype)
        keys = (X[:, -1] @ W.mT).transpose(1, 0, 2)
        scores = (keys if query_bias is None else keys + query_bias) @ X.mT
        weights = np.exp(scores - stable * scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        if v.ndim == 3:
            return (weights @ X).reshape(len(X), -1) @ v.reshape(-1, v.shape[2]) + offset
        return (weights * (X @ v.T).mT).sum(axis=(1, 2)) + offset

    return answer


class Meter:
    """Counts an oracle's queries and time. The learner gets this, and so never the target."""

    def __init__(self, oracle):
        self._oracle, self._start = oracle, time.perf_counter()
        self.queries = self.tokens = self.inside = 0

    def __call__(self, X):
        start = time.perf_counter()
        answers = self._oracle(X)
        self.inside += time.perf_counter() - start
        self.queries += len(X)
        self.tokens += len(X) * len(X[0])
        return answers

    def elapsed(self):
        return time.perf_counter() - self._start


def attempt(recover, oracle, dim, **options):
    """The result, or None if the run raised."""
    try:
        return recover(Meter(oracle), dim, progress=False, **options)
    except headwise.HeadwiseError:
        return None


def broken_promises(result, found):
    """Whether a result breaks any, given its comparison with the truth."""
    return bool(
        result.error > min(result.noise ** (1 / 3), 0.1)
        or any(match.error > 10 * result.uncertainty[match.a] for match in found.matched)
        or any(head.effect > 10 * result.error for head in found.unmatched)
    )


def worst_errors(model, truth):
    """The worst head's relative error in W, v and the query bias (absolute if there is none)."""
    found = headwise.compare(model, truth)
    errors = [max(getattr(m, name) for m in found.matched) for name in ("W", "v", "query_bias")]
    return [np.inf] * 3 if found.unmatched else errors


def peak_gigabytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9


def alone(function, *arguments):
    """Run in a new process, so that the peak memory is this run's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


@cache
def _workers():
    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(mp_context=get_context("spawn"))


def in_parallel(function, cases):
    """For runs that are counted and not timed."""
    return list(_workers().map(function, *zip(*cases, strict=True)))


class Table:
    """Prints Markdown rows as they come. The exit status is 1 if a target was missed."""

    missed = False

    def __init__(self, *header):
        print()
        self._print([*header, "Target"])
        self._print(["---"] * (len(header) + 1))

    def row(self, *cells, met=None):
        Table.missed |= met is not None and not met
        self._print([*cells, "" if met is None else "met" if met else "MISSED"])

    @staticmethod
    def _print(cells):
        shown = [
            f"{x:.1e}" if isinstance(x, float) else f"{x:,}" if isinstance(x, int) else str(x)
            for x in cells
        ]
        print("| " + " | ".join(shown) + " |", flush=True)
