"""What the benchmarks share: an independent oracle, a meter round it, and a table of verdicts."""

import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import headwise

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def random_weights(dim, heads, rng):
    return rng.normal(0, dim**-0.5, (heads, dim, dim)), rng.normal(0, dim**-0.5, (heads, dim))


def plain_attention(W, v, dtype):
    """The paper's model, computed in `dtype` throughout."""
    W, v = W.astype(dtype), v.astype(dtype)

    def answer(X):
        X = X.astype(dtype)
        scores = (X[:, -1] @ W.mT).transpose(1, 0, 2) @ X.mT
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        weights /= weights.sum(axis=-1, keepdims=True)
        return (weights * (X @ v.T).mT).sum(axis=(1, 2))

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
