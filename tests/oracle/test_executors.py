import os
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
from commands import run, run_json
from oracles import PROBLEMS

from headwise import Attention, BudgetExceeded, OracleError, distance, load, recover

HIDDEN = Attention.random(6, 3, rng=0)
pytestmark = pytest.mark.filterwarnings("ignore::ResourceWarning")  # Dask's, as workers die


def logged(folder, die_at=None):
    """An oracle that notes each copy made of it. It is defined here so that it travels by value."""
    hidden = HIDDEN

    class Logged:
        dim, calls = 6, 0

        def __setstate__(self, state):
            with (folder / "copies").open("a") as file:
                print(os.getpid(), file=file)

        def __getstate__(self):
            return {"sent": True}

        def __call__(self, X):
            self.calls += 1
            if self.calls == die_at and not (folder / "died").exists():
                (folder / "died").touch()
                os._exit(1)
            return hidden(X)

    return Logged()


@pytest.mark.parametrize("name", ["isolation", "interpolation", "transformer"])
def test_results_agree_whatever_the_workers(name, executor):
    learn, target, options = PROBLEMS[name]
    alone, spread = (learn(target, 3, rng=0, executor=x, **options) for x in (None, executor))
    assert distance(spread.model, alone.model) < (1e-40 if name == "interpolation" else 1e-12)
    if name == "interpolation":
        counts = [(x.queries_by_stage, x.tokens, x.largest_norm) for x in (spread, alone)]
        assert counts[0] == counts[1]


def test_with_a_checkpoint_and_a_change_of_executor(executor, tmp_path):
    target, options = HIDDEN.oracle(80), {"checkpoint": tmp_path / "run", "rng": 0}
    with pytest.raises(BudgetExceeded):
        recover(target, max_queries=450, **options)
    spread, alone = recover(target, executor=executor, **options), recover(target, rng=0)
    assert (distance(spread.model, alone.model), spread.queries) == (0, alone.queries)


def test_the_oracle_goes_to_each_worker_once(executor, tmp_path):
    (tmp_path / "copies").touch()
    recover(logged(tmp_path), executor=executor, rng=0)
    copies = (tmp_path / "copies").read_text().split()
    assert len(copies) == len(set(copies)) == (0 if isinstance(executor, ThreadPoolExecutor) else 2)


class Replaced(ThreadPoolExecutor):
    """Stands for another process, whose place a new one takes at the 40th task."""

    tasks = copies = 0

    def submit(self, run, token, number, payload, *call):
        self.tasks, self.copies = self.tasks + 1, self.copies + (payload is not None)
        return super().submit(run, f"{token} {self.tasks < 40}", number, payload, *call)


def test_a_failed_run_cancels_no_task():
    """A process pool that breaks while it holds a cancelled task hangs at shutdown."""
    futures = []

    class Noting(ThreadPoolExecutor):
        def submit(self, *call):
            futures.append(super().submit(*call))
            futures[-1].cancel = lambda: pytest.fail("a task was cancelled")
            return futures[-1]

    with Noting(1) as pool, pytest.raises(OracleError, match="ZeroDivisionError"):
        recover(lambda X: 1 / 0, 3, executor=pool, batch_size=1)
    assert len(futures) > 1


def test_a_new_worker_costs_one_more_copy():
    with Replaced(1) as pool:
        assert distance(recover(HIDDEN, executor=pool, rng=0).model, HIDDEN) < 1e-12
    assert pool.copies == 2


def test_faults_are_still_found(executor):
    with pytest.raises(OracleError, match="Dropout"):
        recover(lambda X: np.random.default_rng().random(len(X)), 3, executor=executor)
    with pytest.raises(OracleError, match="Rows of a batch"):
        recover(lambda X: X[:, -1, 0] + X[:, 0, 0].mean(), 3, executor=executor, rng=0)
    with pytest.raises(OracleError, match="ZeroDivisionError"):
        recover(lambda X: 1 / 0, 3, executor=executor)


def test_a_dask_worker_dies_in_the_middle(client, tmp_path):
    result = recover(logged(tmp_path, die_at=30), executor=client, rng=0)
    assert (tmp_path / "died").exists()
    assert distance(result.model, HIDDEN) < 1e-12
    client.wait_for_workers(2)


def test_a_pool_that_breaks_says_so(tmp_path):
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
        pytest.raises(OracleError, match="worker died"),
    ):
        recover(logged(tmp_path, die_at=5), executor=pool)
    with pytest.raises(OracleError, match="shut down"):
        recover(HIDDEN, executor=pool)


def test_an_oracle_that_cannot_travel(client):
    lock = threading.Lock()
    with pytest.raises(OracleError, match="cannot be sent"):
        recover(lambda X: lock and HIDDEN(X), 6, executor=client)
    with pytest.raises(TypeError, match="executor"):
        recover(HIDDEN, executor=2)


def test_the_adapters_oracles_can_travel():
    from oracles import multihead

    from headwise import from_torch

    target, X = from_torch(multihead(4, 2)), np.ones((2, 3, 4))
    assert np.array_equal(cloudpickle.loads(cloudpickle.dumps(target))(X), target(X))


def test_the_command_line(client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Attention(HIDDEN.W, np.stack([HIDDEN.v, HIDDEN.v**2], axis=2)).save("hidden.safetensors")
    command, before = (
        "recover hidden.safetensors --scalar --seed 0 --checkpoint run",
        dict(os.environ),
    )
    run(f"{command} --workers 2 --max-queries 500", 1)
    assert dict(os.environ) == before
    assert run_json(f"{command} --scheduler {client.scheduler.address} -o a.safetensors")[
        "verified"
    ]
    run("compare a.safetensors hidden.safetensors")
    assert load(Path("a.safetensors")).heads == 3
    run(f"{command} --workers 2 --scheduler {client.scheduler.address}", 2)
