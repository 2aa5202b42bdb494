"""The caller's arrays on a GPU, through DLPack or `__cuda_array_interface__`. They are used where they are."""

import contextlib
import ctypes
import math
import numbers
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._arrays import Port
from .._errors import ArgumentError
from .._interface import DTYPES, DLTensor
from .device import CUDA

_MANAGED = 13  # DLPack's device type
_LEGACY_STREAM = 1  # the default stream, as both protocols name it
_ALIGNMENT = 16
_DTYPE_NAMES = {code: name for name, code in DTYPES.items()}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class DeviceArray:
    label: str
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # in bytes; None is planar
    dtype: str
    size: int  # bytes
    owner: object  # keeps the memory
    producer: int | None = None  # a stream that may still be writing it
    writable: bool = True

    def overlaps(self, other: "DeviceArray") -> bool:
        return max(self.address, other.address) < min(self.address + self.size, other.address + other.size)

    def as_port(self, port: Port) -> "DeviceArray":
        """Itself, if the library can use it there."""
        if self.shape != port.shape or self.dtype != port.dtype.name:
            raise ArgumentError(
                f"{self.label} is {self.dtype} with shape {self.shape}, and an array on the GPU is never converted; "
                f"give one of {port.dtype} with shape {port.shape}"
            )
        planar = [math.prod(port.shape[axis + 1 :]) * port.dtype.itemsize for axis in range(len(port.shape))]
        axes = zip(port.shape, self.strides or planar, port.strides)
        if self.size and any(size > 1 and given != wanted for size, given, wanted in axes):
            strides = tuple(stride // port.dtype.itemsize for stride in port.strides)
            raise ArgumentError(
                f"{self.label} is not laid out as the module needs, and an array on the GPU is never copied; "
                f"give one with the strides {strides}, in elements"
            )
        if self.size and self.address % _ALIGNMENT:
            raise ArgumentError(
                f"{self.label} does not start at a multiple of {_ALIGNMENT} bytes; give a copy, not a slice"
            )
        return self


def is_on_device(value: Any) -> bool:
    if hasattr(value, "__dlpack_device__"):
        return value.__dlpack_device__()[0] in (CUDA, _MANAGED)
    return hasattr(value, "__cuda_array_interface__")


def stream_handle(stream: Any) -> int:
    """Of a number, or of PyTorch's, CuPy's or cuda.core's stream."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, bool) or not isinstance(handle, numbers.Integral) or not 0 <= int(handle) < 1 << 64:
        raise ArgumentError(
            f"stream must be a CUDA stream of PyTorch or CuPy, or its handle as a number, not {stream!r}"
        )
    return int(handle)


def borrow(value: Any, label: str, stream: int) -> DeviceArray:
    return _from_dlpack(value, label, stream) if hasattr(value, "__dlpack__") else _from_interface(value, label)


def _from_dlpack(value: Any, label: str, stream: int) -> DeviceArray:
    """The producer makes `stream` wait for it. The capsule is never consumed, so it frees its own tensor."""
    value = value.detach() if getattr(value, "requires_grad", False) else value
    # PyTorch exports only from its current GPU, which it may remember apart from CUDA's.
    torch: Any = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    if is_tensor and value.is_neg():
        raise ArgumentError(f"{label} is negated by a flag, which DLPack drops; give its resolve_neg()")
    try:
        with torch.cuda.device(value.__dlpack_device__()[1]) if is_tensor else contextlib.nullcontext():
            capsule = value.__dlpack__(stream=stream or _LEGACY_STREAM)
        tensor = DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except (BufferError, TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{label} cannot be read through DLPack: {error}") from error
    itemsize, shape = tensor.bits // 8, tuple(tensor.shape[: tensor.ndim])
    strides = tuple(step * itemsize for step in tensor.strides[: tensor.ndim]) if tensor.strides else None
    dtype = _DTYPE_NAMES.get((tensor.code, tensor.bits)) if tensor.lanes == 1 else None
    address, size = (tensor.data or 0) + tensor.byte_offset, math.prod(shape) * itemsize
    return DeviceArray(label, address, shape, strides, dtype or "of an unknown type", size, capsule)


def _from_interface(value: Any, label: str) -> DeviceArray:
    facts = value.__cuda_array_interface__
    if facts.get("mask") is not None:
        raise ArgumentError(f"{label} has a mask; give a plain array")
    dtype, shape, (address, read_only) = np.dtype(facts["typestr"]), tuple(facts["shape"]), facts["data"]
    name, size = dtype.name if dtype.isnative else dtype.str, math.prod(shape) * dtype.itemsize
    return DeviceArray(
        label, address or 0, shape, facts.get("strides"), name, size, value, facts.get("stream"), not read_only
    )
