"""Checks an operator's settings, and brings them into one form."""

import contextlib
import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from voxc_runtime import ArgumentError

from ...ir.operators import Shape, Window, in_3d
from ...ir.sizes import Size, typical
from .builder import Builder

ArrayLike: TypeAlias = Any  # an array to the caller, and an `Argument` by the time that a definition gets it
Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]

_LARGEST = 2**31 - 1
_MOST_ELEMENTS = 2**48  # more than any processor can address
AnyWindow = TypeVar("AnyWindow", bound=Window)


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def whole(build: Builder, name: str, value: Any, lowest: int, highest: int = _LARGEST) -> int:
    if isinstance(value, Size):  # it stands for a number that has been checked
        return value
    if not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            if lowest <= (number := operator.index(value)) <= highest:
                return number
            bound = f"at least {lowest}" if highest == _LARGEST > number else f"from {lowest} to {highest}"
            raise build.error(f"{name} must be {bound}, not {number}")
    raise build.error(f"{name} takes whole numbers, not {value!r}")


def real(build: Builder, name: str, value: Any, lowest: float = -math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise build.error(f"{name} must be a finite number, not {value!r}")
    if float(value) < lowest:
        raise build.error(f"{name} must be at least {lowest}, not {value!r}")
    return float(value)


def flag(build: Builder, name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise build.error(f"{name} must be true or false, not {value!r}")
    return bool(value)


def shape_of(build: Builder, name: str, value: Any) -> Shape:
    if not is_sequence(value):
        raise build.error(f"{name} must be a shape, such as (1, 4, 8, 8, 8), not {value!r}")
    shape = tuple(whole(build, name, size, 0) for size in value)
    if math.prod(typical(shape)) > _MOST_ELEMENTS:
        raise build.error(f"{name} has the shape {shape}, which no memory can hold; use a smaller one")
    return shape


def each_axis(build: Builder, name: str, value: Any) -> list[Any]:
    values = list(value) if is_sequence(value) else [value]
    if len(values) not in (1, build.rank):
        raise build.error(f"{name} is {value!r}; give one value, or one for each axis of the {build.rank}D volume")
    return values * (build.rank // len(values))


def sizes(build: Builder, name: str, value: Any, lowest: int = 1) -> Shape:
    return tuple(whole(build, name, size, lowest) for size in each_axis(build, name, value))


def _padding(build: Builder, value: Any, reach: Shape, stride: Shape) -> list[Shape]:
    """(before, after) for each axis."""
    if not isinstance(value, str):
        pairs = [tuple(each) if is_sequence(each) else (each, each) for each in each_axis(build, "padding", value)]
        if any(len(pair) != 2 for pair in pairs):
            raise build.error(f"padding is {value!r}; for each axis give a number or a (before, after) pair")
        return [tuple(whole(build, "padding", size, 0) for size in pair) for pair in pairs]
    named: dict[str, list[Shape]] = {
        "valid": [(0, 0) for _ in reach],
        "same": [((size - 1) // 2, size // 2) for size in reach],
        "half": [(size // 2, size // 2) for size in reach],
        "full": [(size - 1, size - 1) for size in reach],
    }
    if value not in named:
        raise build.error(f"padding {value!r} is unknown; give numbers, or one of {', '.join(map(repr, named))}")
    if value == "same" and max(stride) > 1:
        raise build.error(f"padding 'same' needs a stride of 1, not {stride}; use 'half', or give numbers")
    return named[value]


def geometry(build: Builder, kernel: Shape, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    """The fields of a `Window` that say how it slides."""
    stride, dilation = sizes(build, "stride", stride), sizes(build, "dilation", dilation)
    reach = tuple((taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation))
    before, after = zip(*_padding(build, padding, reach, stride))
    steps = {"kernel": in_3d(kernel), "stride": in_3d(stride), "dilation": in_3d(dilation)}
    return {**steps, "before": in_3d(before, 0), "after": in_3d(after, 0)}


def window(build: Builder, kind: type[AnyWindow], shape: Shape, /, **fields: Any) -> AnyWindow:
    """Over an input of `shape`, which has a batch axis."""
    try:
        result = kind(batch=shape[0], channels=shape[1], volume=in_3d(shape[2:]), **fields)
    except ArgumentError as error:
        raise build.error(str(error)) from None
    shape_of(build, "the output", result.output_shape)
    return result


def in_rank(build: Builder, shape: Shape) -> Shape:
    """A 5D shape without the unit axes that a 1D or 2D operator lacks."""
    return (*shape[:2], *shape[-build.rank :])
