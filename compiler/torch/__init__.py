"""Training on voxc's kernels. Its public name is `accelerate`."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("voxc.torch needs PyTorch; install it with `pip install 'voxc[torch]'`", name="torch")

from ._accelerate import accelerate

__all__ = ["accelerate"]
