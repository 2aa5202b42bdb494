"""Operators that need no template, as plain tensor expressions on logical (N, C, ...) shapes.

A formula takes the `Result` that it must make, then its inputs, then its settings. It returns the finished tensor.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tvm import te, tirx

from ..ir.operators import Shape
from .functions import arithmetic_dtype, dtype_of, is_float, narrow, storage_dtype, widen

Expr = Any

_MOST_UNROLLED = 8  # terms of a sum, which is then too short to need float64


def index(value: int) -> Expr:
    return tirx.const(value, "int64")


def compute(name: str, shape: Sequence[int], element: Callable[..., Expr]) -> Any:
    names = [f"axis{number}" for number in range(len(shape))]
    return te.compute([index(size) for size in shape], lambda *at: element(*at), name, varargs_names=names)


def reduction_axes(extents: Sequence[int]) -> list[Any]:
    return [te.reduce_axis((index(0), index(extent)), f"term{number}") for number, extent in enumerate(extents)]


def for_long_sum(value: Expr) -> Expr:
    return value.astype("float64" if is_float(value) else "int64")


def or_zero(conditions: Sequence[Expr], value: Expr) -> Expr:
    """By a mask. Inside a `Select`, TVM would drop the clamps that the conditions imply, and yet load regardless."""
    if not conditions:
        return value
    dtype = dtype_of(value)
    bits = dtype.replace("float", "int")
    mask = tirx.Select(tirx.all(*conditions), tirx.const(-1, bits), tirx.const(0, bits))
    return tirx.reinterpret(dtype, tirx.reinterpret(bits, value) & mask)


def divided(total: Expr, count: Expr) -> Expr:
    """Integers are truncated, as C does."""
    return total / count.astype(dtype_of(total)) if is_float(total) else tirx.truncdiv(total.astype("int64"), count)


class Input:
    """Its elements come ready for arithmetic."""

    def __init__(self, name: str, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype
        self.stored = te.placeholder([index(size) for size in shape], storage_dtype(dtype), name)

    def __call__(self, *at: Expr) -> Expr:
        return widen(self.stored(*at), self.dtype)


@dataclass(frozen=True)
class Result:
    shape: Shape
    dtype: str

    @property
    def arithmetic(self) -> str:
        return arithmetic_dtype(self.dtype)

    def __call__(self, element: Callable[..., Expr]) -> Any:
        return compute("result", self.shape, lambda *at: narrow(element(*at), self.dtype))

    def sum(self, extents: Sequence[int], term: Callable[[Sequence[Expr], Sequence[Expr]], Expr]) -> Any:
        """Each element is the sum of `term(its position, a point of extents)`."""
        if math.prod(extents) <= _MOST_UNROLLED:
            points = list(itertools.product(*([*map(index, range(extent))] for extent in extents)))
            return self(lambda *at: functools.reduce(operator.add, (term(at, point) for point in points)))
        axes = reduction_axes(extents)
        if self.dtype == self.arithmetic:
            return compute("result", self.shape, lambda *at: te.sum(term(at, axes).astype(self.dtype), axes))
        return self(compute("total", self.shape, lambda *at: te.sum(term(at, axes), axes)))


def as_function(
    formula: Callable[..., Any], inputs: Sequence[tuple[Shape, str]], shape: Shape, dtype: str, settings: Sequence[Any]
) -> Any:
    operands = [Input(f"input{number}", *each) for number, each in enumerate(inputs)]
    result = formula(Result(shape, dtype), *operands, *settings)
    return te.create_prim_func([*(operand.stored for operand in operands), result], index_dtype_override="int64")


def convert(result: Result, x: Input) -> Any:
    return result(x)


def zeros(result: Result) -> Any:
    return result(lambda *at: tirx.const(0, result.arithmetic))


def scaled_sum(result: Result, gradient: Input, scale: Input, previous: Input | None = None) -> Any:
    def element(*at: Expr) -> Expr:
        scaled = gradient(*at).astype("float64") * scale(index(0))
        total = previous(*at).astype("float64") + scaled if previous else scaled
        return total.astype("int64") if result.dtype == "int32" else total  # so that an overflow wraps

    return result(element)


def channel_sums(result: Result, x: Input) -> Any:
    if 0 in x.shape:
        return zeros(result)
    samples, _, *volume = x.shape
    sample, *voxel = axes = reduction_axes([samples, *volume])
    return result(compute("total", result.shape, lambda c: te.sum(for_long_sum(x(sample, c, *voxel)), axes)))


def linear(result: Result, x: Input, weight: Input, bias: Input | None = None) -> Any:
    """On rows of features."""
    if not x.shape[1]:
        return result(lambda row, feature: bias(feature)) if bias else zeros(result)
    (term,) = axes = reduction_axes(x.shape[1:])

    def product(row: Expr, feature: Expr) -> Expr:
        return te.sum(x(row, term).astype(result.arithmetic) * weight(feature, term).astype(result.arithmetic), axes)

    total = compute("total", result.shape, product)
    return result(lambda row, feature: total[row, feature] + bias(feature) if bias else total[row, feature])
