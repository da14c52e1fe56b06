"""Kills and resumes, the cost of a checkpoint, and the gain from workers."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import MINILM, Meter, Table, plain_attention, random_weights

import headwise
from headwise.cli.executors import executor_for

KILLS = 10  # for each learner


def problem(name):
    rng, hidden = np.random.default_rng(0), headwise.Attention.random(3, 2, rng=0)
    network = headwise.Transformer(hidden.W, rng.normal(size=(5, 2, 3)), rng.normal(size=5))
    return {
        "Isolation": (headwise.recover, headwise.Attention.random(12, 3, rng=0), 12, None),
        "Interpolation": (
            headwise.recover,
            headwise.Attention.random(8, 3, rng=0).oracle(),
            8,
            None,
        ),
        "Fit": (headwise.recover, hidden, 3, 4),
        "Transformer": (headwise.recover_transformer, network, 3, None),
        "Labels": (headwise.recover_from_labels, lambda X: hidden(X) > 0, 3, None),
    }[name]


def run(name, path, started=None):
    learn, oracle, dim, limit = problem(name)
    meter, progress = Meter(oracle), lambda _: started and started.set()
    result = learn(
        meter, dim, max_norm=limit, batch_size=50, rng=0, checkpoint=path, progress=progress
    )
    return result, meter


def kills(folder):
    table = Table("Learner", "Kills", "Same result", "Most queries replayed", "Fewest")
    rng, context = np.random.default_rng(0), get_context("spawn")
    for name in ("Isolation", "Interpolation", "Fit", "Transformer", "Labels"):
        whole, meter = run(name, folder / name)
        length, same, replayed = meter.elapsed(), 0, []
        while len(replayed) < KILLS:
            path, started = folder / f"{name}-{rng.integers(2**60)}", context.Event()
            child = context.Process(target=run, args=(name, path, started))
            child.start()
            started.wait()
            time.sleep(rng.uniform(0, length))
            child.kill()
            child.join()
            if child.exitcode:  # or it ended before the kill
                result, meter = run(name, path)
                same += (
                    not headwise.distance(result.model, whole.model)
                    and result.queries == whole.queries
                )
                replayed.append(result.queries - meter.queries)
        table.row(name, KILLS, same, max(replayed), min(replayed), met=same == KILLS)


def seconds(oracle, dim, **options):
    start = time.perf_counter()
    headwise.recover(oracle, dim, rng=0, progress=False, **options)
    return time.perf_counter() - start


def overhead(table, folder):
    oracle = headwise.from_pretrained(MINILM)
    times = [
        [seconds(oracle, 384, checkpoint=path) for path in (None, folder / f"minilm-{repeat}")]
        for repeat in range(12)
    ]
    ratio = np.median([kept / plain for plain, kept in times[1:]])
    table.row("MiniLM, time with a checkpoint over time without", f"×{ratio:.2f}", met=ratio <= 1.1)


def processes(table):
    oracle = headwise.Attention.random(64, 8, rng=0).oracle(digits=180)
    with executor_for(1, None) as one, executor_for(2, None) as two:
        times = [[seconds(oracle, 64, executor=pool) for pool in (one, two)] for _ in range(8)]
    ratio = np.median([alone / paired for alone, paired in times[1:]])  # the first starts them
    table.row("(64,8) at 180 digits, 2 processes against 1", f"×{ratio:.2f}", met=ratio >= 1.6)


def threads(table):
    exact, calls = plain_attention(*random_weights(64, 8, np.random.default_rng(0)), float), []

    def waiting(X):
        time.sleep(len(X) / 1000)
        return exact(X)

    times = []
    for workers in (1, 16):
        with ThreadPoolExecutor(workers) as pool:
            times.append(seconds(waiting, 64, executor=pool))
    ratio = times[0] / times[1]
    table.row("(64,8) at 1 ms a query, 16 threads against 1", f"×{ratio:.1f}", met=ratio >= 8)
    seconds(lambda X: calls.append(len(X)) or exact(X), 64, batch_size=10**6)
    table.row("Its sequential rounds, and queries", f"{len(calls):,} and {sum(calls):,}")


if __name__ == "__main__":
    with TemporaryDirectory() as name:
        table = Table("Run", "Figure")
        processes(table)  # before a model is loaded, whose objects slow the garbage collector
        overhead(table, Path(name))
        threads(table)
        kills(Path(name))
    sys.exit(Table.missed)
