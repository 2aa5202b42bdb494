"""PyTorch on voxc's kernels: `accelerate` for training, and the backend "voxc" of `torch.compile`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("voxc.torch needs PyTorch; install it with `pip install torch`", name="torch")

from ._accelerate import accelerate

__all__ = ["accelerate"]
