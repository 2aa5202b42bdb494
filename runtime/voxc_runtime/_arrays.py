"""Checks the caller's arrays, and brings them into the form that a library takes."""

import importlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from ._errors import ArgumentError, VoxcError
from ._interface import ALIGNMENT
from ._system.memory import out_of_memory

Array = npt.NDArray[Any]


@dataclass(frozen=True)
class Spec:
    """An input or an output of a module. An open size is its name, or a formula of names."""

    name: str
    shape: tuple[Any, ...]
    dtype: str


class Port:
    def __init__(self, entry: Mapping[str, Any]) -> None:
        self.name: str = entry["name"]
        self.shape = tuple(entry["shape"])
        self.open_shape = tuple(entry.get("open_shape", self.shape))
        self.dtype = _numpy_dtype(entry["dtype"])
        self.strides = tuple(stride * self.dtype.itemsize for stride in entry["strides"])
        self._size = math.prod(self.shape) * self.dtype.itemsize

    def allocate(self) -> Array:
        try:
            memory = np.empty(self._size + ALIGNMENT, np.uint8)
        except (MemoryError, ValueError) as error:
            raise out_of_memory(self._size, f"the array {self.name!r}") from error
        return np.ndarray(self.shape, self.dtype, memory, -memory.ctypes.data % ALIGNMENT, self.strides)

    def is_ready(self, array: Array) -> bool:
        """Whether the library can use an array of the right shape where it is."""
        if array.dtype != self.dtype or not array.flags.aligned:
            return False
        return array.strides == self.strides or all(
            size == 1 or given == wanted
            for size, given, wanted in zip(self.shape, array.strides, self.strides, strict=True)
        )

    def as_input(self, array: Array) -> Array:
        if array.shape != self.shape:
            array = self.with_every_axis(array)
        return array if self.is_ready(array) else self._converted(array)

    def check_out(self, array: object) -> None:
        wanted = f"give a writable NumPy array of {self.dtype} with shape {self.shape}"
        if not isinstance(array, np.ndarray):
            raise ArgumentError(f"out[{self.name!r}] is of type {type(array).__name__}; {wanted}")
        if array.shape != self.shape or array.dtype != self.dtype:
            raise ArgumentError(f"out[{self.name!r}] is {array.dtype} with shape {array.shape}; {wanted}")
        if not array.flags.writeable:
            raise ArgumentError(f"out[{self.name!r}] is read-only; {wanted}")

    def as_array(self, value: object) -> Array:
        return value if type(value) is np.ndarray else as_array(value, f"input {self.name!r}")

    def with_every_axis(self, array: Array) -> Array:
        """A batch or channel axis of size 1 may be left out, since it can go back in only one way."""
        wanted = self.open_shape
        choices: list[tuple[int, ...]] = [()]
        if len(wanted) > 2:  # an open batch would take the wrong number of channels for its own size
            choices += [(0,), (0, 1)] if isinstance(wanted[0], str) else [(0,), (1,), (0, 1)]
        for missing in choices:
            if array.ndim + len(missing) == len(wanted) and fits(
                (whole := np.expand_dims(array, missing)).shape, wanted
            ):
                return whole
        raise wrong_shape(self.name, array.shape, wanted)

    def _converted(self, array: Array) -> Array:
        """Rounding to the module's precision is the only change of value allowed."""
        if array.dtype.kind not in "biuf" and array.dtype.name != "bfloat16":
            raise ArgumentError(
                f"input {self.name!r} is {array.dtype}, and the module takes {self.dtype}; give real numbers"
            )
        result = self.allocate()
        with np.errstate(all="ignore"):
            np.copyto(result, array, casting="unsafe")
        if array.dtype.name == self.dtype.name:
            return result
        if self.dtype.kind in "biu":
            changed = not np.array_equal(result, array)
        else:
            infinite = np.isinf(result)
            changed = bool(infinite.any() and np.isfinite(array[infinite]).any())
        if changed:
            raise ArgumentError(
                f"input {self.name!r} is {array.dtype}, with values that the module's {self.dtype} cannot hold; "
                f"scale or round them, and convert the array to {self.dtype}"
            )
        return result


def as_array(value: Any, label: str) -> Array:
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        raise ArgumentError(f"{label} has masked elements; give them a value with .filled()")
    if isinstance(value, Mapping):
        raise ArgumentError(f"{label} is a mapping, not an array; only run() takes inputs by name")
    if hasattr(value, "detach") and hasattr(value, "dtype"):  # PyTorch withholds gradients and bfloat16 from NumPy
        value = value.detach().float() if str(value.dtype) == "torch.bfloat16" else value.detach()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ArgumentError(f"{label} cannot be read as a NumPy array: {error}") from error
    if array.dtype.kind in "OSU":
        raise ArgumentError(f"{label} is of type {type(value).__name__}; give an array of numbers")
    return array


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        try:
            importlib.import_module("ml_dtypes")  # teaches NumPy the name
        except ImportError as error:
            raise VoxcError("this module has bfloat16 arrays, which NumPy lacks; install ml_dtypes") from error
    return np.dtype(name)


def fits(shape: Sequence[int], wanted: Sequence[int | str]) -> bool:
    return len(shape) == len(wanted) and all(isinstance(own, str) or size == own for size, own in zip(shape, wanted))


def wrong_shape(name: str, shape: Sequence[int], wanted: Sequence[int | str]) -> ArgumentError:
    text = f"({', '.join(map(str, wanted))}{',' * (len(wanted) == 1)})"
    return ArgumentError(
        f"input {name!r} has shape {tuple(shape)}, and the module was compiled for {text}; "
        "give an array of that shape, or compile the model again with --input-shape"
    )


def format_shape(shape: Sequence[int | str]) -> str:
    if any(isinstance(size, str) for size in shape):  # a name may have an x in it
        return ",".join(map(str, shape))
    return "x".join(map(str, shape)) or "scalar"
