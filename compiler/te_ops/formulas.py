"""Operators that need no template, as tensor expressions on logical shapes.

A formula takes its operator, the `Result` that it must make, and then its inputs. It returns the finished stage.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from tvm import te, tirx

from ..ir.formulas import AnyOutside, ChannelSums, Extend, InRange, Linear, Pad, Roll, ScaledSum, Slice, Zeros
from ..ir.kernel import arithmetic_dtype
from ..ir.operators import Permute, Reshape, Shape
from ..ir.scalar import Elementwise
from ..ir.sizes import is_open
from .functions import dtype_of, is_float, narrow, storage_dtype, widen
from .scalars import evaluate
from .stages import (
    VOXEL,
    Axes,
    Element,
    Expr,
    Index,
    Stage,
    choose,
    compute,
    extended,
    index,
    placeholder,
    ravel,
    reduce,
    unravel,
    within,
)

_MOST_UNROLLED = 8  # terms of a sum, which is then too short to need float64


def axes_of(shape: Shape) -> Axes:
    """Named as a volume's: the sample and the channel first, and the voxel last."""
    voxel = [*(f"axis{number}" for number in range(2, len(shape) - 3)), *VOXEL[max(5 - len(shape), 0) :]]
    return dict(zip(["sample", "channel", *voxel], shape))


@dataclass(frozen=True)
class Logical:
    axes: Axes
    dtype: str

    @property
    def shape(self) -> Shape:
        return tuple(self.axes.values())

    @property
    def volume(self) -> Axes:
        return dict(list(self.axes.items())[2:])

    def named(self, *names: str) -> Self:
        return replace(self, axes=dict(zip(names, self.shape, strict=True)))


@dataclass(frozen=True)
class Input(Logical):
    """Its elements come ready for arithmetic."""

    stored: Stage

    def __call__(self, at: Index, **changes: Expr) -> Expr:
        return widen(replace(self.stored, axes=self.axes)(at, **changes), self.dtype)

    def broadcast(self, at: Index) -> Expr:
        return self(at, **{axis: 0 for axis, size in self.axes.items() if size == 1})


@dataclass(frozen=True)
class Result(Logical):
    @property
    def arithmetic(self) -> str:
        return arithmetic_dtype(self.dtype)

    def __call__(self, element: Element) -> Stage:
        return compute("result", self.axes, lambda at: narrow(element(at), self.dtype))

    def sum(self, over: Axes, term: Element) -> Stage:
        if not is_open(terms := math.prod(over.values())) and terms <= _MOST_UNROLLED:
            points = [dict(zip(over, map(index, point))) for point in itertools.product(*map(range, over.values()))]
            return self(lambda at: functools.reduce(operator.add, (term(at.but(**point)) for point in points)))
        if self.dtype == self.arithmetic:
            return reduce("result", self.axes, over, lambda at: term(at).astype(self.dtype))
        return self(reduce("total", self.axes, over, term))


@functools.singledispatch
def formula(operator: object, result: Result, *inputs: Input) -> Stage:
    raise NotImplementedError(f"{operator} has no formula")


def as_function(own: Callable[..., Stage], result: tuple[Shape, str], inputs: Sequence[tuple[Shape, str]]) -> Any:
    """Each tensor is given by its shape and its dtype."""
    operands = [
        Input(axes_of(shape), dtype, placeholder(f"input{number}", axes_of(shape), storage_dtype(dtype)))
        for number, (shape, dtype) in enumerate(inputs)
    ]
    stages = [*(operand.stored for operand in operands), own(Result(axes_of(result[0]), result[1]), *operands)]
    return te.create_prim_func([stage.tensor for stage in stages], index_dtype_override="int64")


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


@formula.register
def elementwise(expression: Elementwise, result: Result, *inputs: Input) -> Stage:
    return result(lambda at: evaluate(expression, [x.broadcast(at) for x in inputs]))


@formula.register
def permute(order: Permute, result: Result, x: Input) -> Stage:
    names = list(result.axes)
    return result(x.named(*(names[axis] for axis in order.inverse.axes)))


@formula.register
def reshape(_: Reshape, result: Result, x: Input) -> Stage:
    return result(lambda at: x(Index(zip(x.axes, unravel(index(ravel(at, result.axes)), x.shape)))))


@formula.register
def slice_(part: Slice, result: Result, x: Input) -> Stage:
    runs = list(zip(x.axes, part.starts, part.steps))
    return result(lambda at: x(Index({axis: at[axis] * step + index(start) for axis, start, step in runs})))


@formula.register
def roll(turn: Roll, result: Result, x: Input) -> Stage:
    axis, size = list(x.axes.items())[turn.axis]
    return result(lambda at: x(at, **{axis: (at[axis] + index(turn.shift)) % index(size)}))


def _from_start(limits: InRange, indices: Input, at: Index) -> tuple[Expr, Expr]:
    """An index, and the size that it must be below."""
    place, size = indices(at).astype("int64"), index(limits.sizes[0])
    if len(limits.sizes) > 1:
        size = choose(at[list(indices.axes)[-1]], list(map(index, limits.sizes)))
    return place + tirx.Select(place < 0, size, index(0)) if limits.from_end else place, size


@formula.register
def in_range(limits: InRange, result: Result, indices: Input) -> Stage:
    def clamped(at: Index) -> Expr:
        place, size = _from_start(limits, indices, at)
        return tirx.max(tirx.min(place, size - 1), index(0))

    return result(clamped)


@formula.register
def any_outside(check: AnyOutside, result: Result, indices: Input) -> Stage:
    def is_outside(at: Index) -> Expr:
        place, size = _from_start(check.limits, indices, at)
        return tirx.any(place < 0, place >= size).astype("int32")

    return reduce("result", result.named("answer").axes, indices.axes, is_outside, te.max)


@formula.register
def zeros(_: Zeros, result: Result) -> Stage:
    return result(lambda at: tirx.const(0, result.arithmetic))


@formula.register
def pad(padding: Pad, result: Result, x: Input, fill: Input) -> Stage:
    padded = {axis: size for axis, size in x.axes.items() if size != result.axes[axis]}

    def element(at: Index) -> Expr:
        at = Index({axis: at[axis] - before for axis, before in zip(x.axes, padding.before)})
        return tirx.if_then_else(within(at.on(list(padded)), list(padded.values())), x(at), fill(at))

    return result(element)


@formula.register
def extend(padding: Extend, result: Result, x: Input) -> Stage:
    def inside(at: Index, axis: str, before: int) -> Expr:
        own, size = at[axis] - index(before), x.axes[axis]
        if size == result.axes[axis]:
            return own
        return own % index(size) if padding.mode == "wrap" else extended(own, size, padding.mode)

    return result(lambda at: x(Index({axis: inside(at, axis, before) for axis, before in zip(x.axes, padding.before)})))


@formula.register
def scaled_sum(_: ScaledSum, result: Result, gradient: Input, scale: Input, previous: Input | None = None) -> Stage:
    def element(at: Index) -> Expr:
        scaled = gradient(at).astype("float64") * scale.broadcast(at)
        total = previous(at).astype("float64") + scaled if previous else scaled
        return total.astype("int64") if result.dtype == "int32" else total  # so that an overflow wraps

    return result(element)


@formula.register
def channel_sums(_: ChannelSums, result: Result, x: Input) -> Stage:
    if 0 in x.shape:
        return zeros(Zeros(), result)
    result, over = result.named("channel"), {"sample": x.shape[0], **x.volume}
    return result(reduce("total", result.axes, over, lambda at: for_long_sum(x(at))))


@formula.register
def linear(_: Linear, result: Result, x: Input, weights: Input, bias: Input | None = None) -> Stage:
    result, x, weights = result.named("row", "feature"), x.named("row", "term"), weights.named("feature", "term")
    addend, dtype = bias and bias.named("feature"), result.arithmetic
    if not x.shape[1]:
        return result(addend) if addend else zeros(Zeros(), result)
    total = reduce(
        "total", result.axes, {"term": x.shape[1]}, lambda at: x(at).astype(dtype) * weights(at).astype(dtype)
    )
    return result(lambda at: total(at) + addend(at) if addend else total(at))
