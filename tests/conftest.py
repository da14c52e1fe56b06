import torch

torch.set_num_threads(1)  # the layers are tiny, and idle threads would fight NumPy's
