"""The caller's arrays, and what a kernel needs to know of them."""

import functools
import math
import sys
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from voxc_runtime import ArgumentError

from ...ir.operators import Shape

Array = npt.NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
DTYPES = (*FLOATS, "int32")


class ArraySpec(NamedTuple):
    shape: Shape
    dtype: str
    channels_last: bool = False


def dtype_name(dtype: Any) -> str:
    """Of a name, or of a dtype of NumPy or PyTorch."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ArgumentError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return name


def as_array(value: Any, label: str) -> Array:
    """A view of a NumPy array or of a DLPack tensor."""
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ArgumentError(f"{label} has masked elements; give them a value with .filled()")
    if isinstance(value, np.ndarray | np.generic):
        return np.asarray(value)
    if not hasattr(value, "__dlpack__"):
        raise ArgumentError(f"{label} is of type {type(value).__name__}; give a NumPy array or a tensor")
    torch = sys.modules.get("torch")
    try:
        if not (torch and isinstance(value, torch.Tensor)):
            return np.from_dlpack(value)
        # NumPy's DLPack takes neither a parameter nor bfloat16.
        tensor = value.detach().resolve_neg()
        if tensor.dtype != torch.bfloat16:
            return np.asarray(tensor.numpy())
        import ml_dtypes  # slow to import

        array: Array = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise ArgumentError(f"{label} cannot be read ({error}); give a dense tensor on the CPU") from error
    return array


@functools.lru_cache(maxsize=4096)
def describe(shape: Shape, strides: Shape, dtype: np.dtype[Any], rank: int) -> ArraySpec:
    """An array that is neither planar nor channels-last is described as the nearer one, and copied on each call."""
    axis = 0 if rank and len(shape) == rank + 1 else 1
    if len(shape) < axis + 2 or math.prod(shape[axis + 1 :]) <= 1:
        return ArraySpec(shape, dtype.name)
    if shape[axis] == 1:  # either layout fits, so the stride can only say which one the caller means
        return ArraySpec(shape, dtype.name, strides[axis] == dtype.itemsize)
    nearest = min(abs(stride) for size, stride in zip(shape[axis + 1 :], strides[axis + 1 :]) if size > 1)
    return ArraySpec(shape, dtype.name, 0 < abs(strides[axis]) < nearest)


def describe_tensor(tensor: Any, rank: int) -> ArraySpec:
    """Of PyTorch's, wherever it is."""
    as_bytes = describe(tuple(tensor.shape), tensor.stride(), np.dtype(np.uint8), rank)  # its strides count elements
    return as_bytes._replace(dtype=str(tensor.dtype).removeprefix("torch."))
