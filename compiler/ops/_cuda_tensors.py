"""Runs modules on PyTorch's CUDA tensors. All that voxc asks of PyTorch about a GPU is in the first two functions.

Results and the arena come from PyTorch's allocator, on the current stream, so a call can be part of its CUDA graphs.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from voxc_runtime import ArgumentError, Module
from voxc_runtime._toolchain import Stream

from ..ir.view import View
from ._any_size import RULER

_ALIGNMENT = 16  # VOXC_DEVICE_ALIGNMENT


def gpu_of(device: torch.device) -> int | None:
    """PyTorch numbers its GPUs as CUDA does."""
    return device.index if device.type == "cuda" else None


def stream_of(device: torch.device) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def autocast_dtype(device: torch.device) -> str | None:
    if not torch.is_autocast_enabled(device.type):
        return None
    return str(torch.get_autocast_dtype(device.type)).removeprefix("torch.")


class CudaCall:
    """A module for the GPU of `device`, which takes and gives tensors there. It only queues its work."""

    def __init__(self, module: Module, device: torch.device) -> None:
        self._executable, self._device = module._load(), device

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        """The module has open sizes, or else was compiled for these."""
        is_open = "sizes" in self._executable._manifest
        return not is_open or self._executable.takes(tuple(tensor.shape for tensor in tensors))

    def at(self, tensors: Sequence[Tensor]) -> "CudaCall":
        """A module with open sizes is called through this."""
        sized = copy.copy(self)
        sized._executable = self._executable.at(tuple(tensor.shape for tensor in tensors))
        return sized

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        executable = self._executable
        ports = executable._manifest["inputs"]
        given = [port for port in ports if not port["name"].startswith(RULER)]
        inputs = [self._as_port(tensor, port) for tensor, port in zip(tensors, given, strict=True)]
        inputs += map(self._allocate, ports[len(given) :])
        outputs = [self._allocate(port) for port in executable._manifest["outputs"]]
        stream = Stream(stream_of(self._device))
        # The allocator gives this memory to no other stream before the call has finished.
        arena = torch.empty(executable.arena_bytes(stream), dtype=torch.uint8, device=self._device)
        with executable.device.selected():
            executable.enqueue([tensor.data_ptr() for tensor in inputs + outputs], arena.data_ptr(), stream)
        return outputs

    def _allocate(self, port: Any) -> Tensor:
        dtype = getattr(torch, port["dtype"])
        return torch.empty_strided(port["shape"], port["strides"], dtype=dtype, device=self._device)

    def _as_port(self, tensor: Tensor, port: Any) -> Tensor:
        """The last check before native code. Another layout, or a slice that starts between vectors, is copied."""
        shape, strides = tuple(port["shape"]), tuple(port["strides"])
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, getattr(torch, port["dtype"]), self._device):
            raise ArgumentError(
                f"a {tensor.dtype} tensor of shape {tuple(tensor.shape)} on {tensor.device} was given where the other "
                f"arguments call for {port['dtype']} of shape {shape} on {self._device}"
            )
        is_in_order = tensor.stride() == strides or View(shape, strides, "").same_order(
            View(shape, tensor.stride(), "")
        )
        address = tensor.data_ptr()  # 0 for zeros that PyTorch has not allocated
        if is_in_order and address and not address % _ALIGNMENT and not tensor.is_neg():
            return tensor
        return self._allocate(port).copy_(tensor.detach())
