import os
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

# Before NumPy loads: tests run side by side, and idle BLAS threads would spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
import torch
from distributed import Client, LocalCluster

torch.set_num_threads(1)  # the layers are tiny, and idle threads would fight NumPy's


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        yield request.getfixturevalue("client").get_executor()
    else:
        threads = request.param == "threads"
        with (
            ThreadPoolExecutor(5) if threads else ProcessPoolExecutor(2, get_context("spawn")) as x
        ):
            yield x
