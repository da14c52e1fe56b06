"""Algorithm 1: accuracy at 180 digits and in binary64, speed, and enclosures."""

import sys
import time

import numpy as np
import plain_mpmath
from harness import Meter, Table, alone, peak_gigabytes, random_weights
from mpmath import mp

import headwise
from headwise.learners.interpolation import Interpolator
from headwise.oracle.access import Access
from headwise.paper import experiments


def accuracy():
    table = Table("(d,H), 180 digits", "Successes", "Worst error", "Learning queries")
    for size in experiments.SIZES:
        x = experiments.exact(size, 100, seed=1)
        met = x.successes == x.returned == 100 and not x.broken_promises
        table.row(size, x.successes, x.worst_error, x.learning_queries, met=met)

    table = Table("(d,H), binary64", "Method", "Paper", "Successes", "Returned", "Broken promises")
    for size, paper in experiments.PAPER_BINARY64.items():
        ours = experiments.binary64(size, 100, seed=1)
        for (name, x), theirs in zip(ours.items(), [*paper, ""], strict=True):
            cells = [x.successes, x.returned, x.broken_promises]
            table.row(size, name, theirs, *cells, met=not x.broken_promises)


def timed(owner, name):
    """Keep a total of the time that a method takes in the "learn" stage."""
    method, total = getattr(owner, name), [0.0]

    def wrapper(self, *arguments, **options):
        start = time.perf_counter()
        result = method(self, *arguments, **options)
        total[0] += (getattr(self, "access", self).ledger.stage == "learn") * (
            time.perf_counter() - start
        )
        return result

    setattr(owner, name, wrapper)
    return total


def largest():
    """Decoding is the learner's time less its wait for the gateway, and so for the oracle."""
    hidden = headwise.Attention(*random_weights(128, 8, np.random.default_rng(0)))
    learning, asking = timed(Interpolator, "solve"), timed(Access, "ask_balls")
    start = time.perf_counter()
    result = headwise.recover(hidden.oracle(digits=180), rng=0, progress=False)
    ratio = (time.perf_counter() - start) / (learning[0] - asking[0])
    queries, memory = result.queries_by_stage["learn"], peak_gigabytes()
    return headwise.distance(result.model, hidden), queries, memory, ratio


def against_the_baseline():
    hidden = headwise.Attention(*random_weights(16, 8, np.random.default_rng(0)))
    meter = Meter(hidden.oracle(digits=180))
    model = headwise.recover(meter, 16, rng=0, progress=False).model
    ours = meter.elapsed() - meter.inside

    precise = hidden.oracle(digits=180)
    meter = Meter(lambda X: precise(np.array(X, object)))
    heads = plain_mpmath.recover(lambda x: meter([x])[0], 16, 8, 180, seed=0)
    theirs = meter.elapsed() - meter.inside
    plain = headwise.Attention([W.tolist() for W, _ in heads], [list(v) for _, v in heads])
    errors = headwise.distance(model, hidden), headwise.distance(plain, hidden)
    table = Table("(16,8)", "Our error", "Baseline's error", "Less time outside the oracle")
    met = theirs >= 50 * ours and max(errors) < 1e-100
    table.row("180 digits", *errors, f"×{theirs / ours:.0f}", met=met)


def enclosure(seed):
    """The widest radius over the largest error; 0 if the truth is outside; None if refused."""
    rng = np.random.default_rng(seed)
    dim, heads, error = rng.integers(1, 5), rng.integers(1, 5), 10.0 ** -rng.integers(60, 120)
    W, v = random_weights(dim, heads, rng)
    precise = headwise.Attention(W, v).oracle(digits=180)

    def shaken(X):
        shake = 0.999 * error * rng.choice([-1, 1], len(X))
        return [mp.fadd(y, by, exact=True) for y, by in zip(precise(X), shake, strict=True)]

    try:
        box = headwise.enclose(
            shaken, dim, heads=heads, answer_error=error, direct=seed % 2 == 0, rng=rng
        )
    except headwise.RecoveryError:
        return None
    order = [np.abs(W - found).max(axis=(1, 2)).argmin() for found in box.model.W]
    errors = np.abs(np.append(box.model.W - W[order], box.model.v - v[order]))
    radii = np.append(box.W_radius, box.v_radius)
    return float(radii.max() / errors.max()) * (errors <= radii).all()


if __name__ == "__main__":
    against_the_baseline()
    error, queries, memory, ratio = alone(largest)
    table = Table("(128,8)", "Error", "Learning queries", "Memory", "Whole run over decoding")
    met = error < 1e-100 and queries == 524_273 and memory < 2 and ratio <= 3
    table.row("180 digits", error, queries, f"{memory:.2f} GB", f"×{ratio:.1f}", met=met)
    accuracy()
    widths = [enclosure(seed) for seed in range(1000)]
    table = Table("Enclosures", "Hold the truth", "Refused", "Median radius over error")
    for name, part in (("direct", widths[::2]), ("standard", widths[1::2])):
        held = [width for width in part if width]
        row = [f"{len(held)} of {len(part)}", part.count(None), float(np.median(held))]
        table.row(name, *row, met=len(held) == len(part))
    sys.exit(Table.missed)
