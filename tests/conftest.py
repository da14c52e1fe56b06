import os

# Before NumPy loads: tests run side by side, and idle BLAS threads would spin against each other.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import torch

torch.set_num_threads(1)  # the layers are tiny, and idle threads would fight NumPy's
