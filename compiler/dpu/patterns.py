"""The pattern table: what each routine computes, in Relax's operators, and the limits within which it is right."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.dpl import is_op, is_tuple, is_tuple_get_item, wildcard

from ..ir.operators import Shape
from .limits import LONGEST_FLOAT32_AVERAGE, MAX_POOL_START, MOST_ELEMENTS, TYPES, U8, U16, concat_columns
from .offers import FLOOR, MAY_ROUND

# Gives each limit that a match oversteps. It takes the match's named parts, and its function's attributes.
Limits = Callable[[Mapping[str, Any], Mapping[str, Any]], Iterator[str]]


def pattern_table(functions: list[Any], refusals: dict[Any, str]) -> list[Any]:
    """For a module of `functions`. `refusals` gets the first reason against each, by its first parameter."""
    owners = {function.params[0]: function for function in functions}

    def entry(routine: str, limits: Limits, pattern: Any, parts: dict[str, Any]) -> Any:
        def check(context: Any) -> bool:
            matched = context.annotated_expr
            if (owner := owners.get(matched["input"])) is None:  # the inside of a larger pattern that was refused
                return False
            dtype = dtype_of(matched["input"])
            reason = next(limits(matched, owner.attrs), None) if dtype in TYPES else f"no routine takes {dtype}"
            if reason:
                refusals.setdefault(matched["input"], reason)
            return not reason

        return relax.transform.FusionPattern(f"dpu.{routine}", pattern, parts, check)

    return [entry(*row) for row in _rows()]


def _rows() -> Iterator[tuple[str, Limits, Any, dict[str, Any]]]:
    """A longer pattern comes before any that it contains."""
    x, other, bias = wildcard(), wildcard(), wildcard()
    products: list[tuple[str, Limits, Any]] = [
        ("Convolution2d", _convolution, is_op("relax.nn.conv2d")(x, other)),
        ("Deconvolution2d", _deconvolution, is_op("relax.nn.conv2d_transpose")(x, other)),
        ("LinearNd", _linear, is_op("relax.matmul")(x, is_op("relax.permute_dims")(other))),
    ]
    for routine, limits, call in products:
        parts = {"input": x, "weights": other, "call": call}
        yield routine, limits, is_op("relax.add")(call, bias), parts | {"bias": bias}
        yield routine, limits, call, parts
    for routine, limits, name in (("Pooling2dMax", _max_pool, "max_pool2d"), ("Pooling2dAvg", _average, "avg_pool2d")):
        call = is_op(f"relax.nn.{name}")(x)
        yield routine, limits, call, {"input": x, "call": call}
    call = is_op("relax.nn.batch_norm")(x, *(wildcard() for _ in range(4)))
    yield (
        "Norm1dBatch",
        _batch_norm,
        is_op("relax.reshape")(is_tuple_get_item(call, 0), wildcard()),
        {"input": x, "call": call},
    )
    call = is_op("relax.concat")(is_tuple([x, other]))
    yield "Concat2d", _concat, call, {"input": x, "other": other, "call": call}
    yield "ActivationReLu", _no_limits, is_op("relax.nn.relu")(x), {"input": x}
    cast = is_op("relax.astype")
    for routine, limits, name in (
        ("ActivationLeakyReLu", _leaky_relu, "nn.leakyrelu"),
        ("ActivationSigmoid", _no_limits, "sigmoid"),
        ("ActivationTanh", _no_limits, "tanh"),
    ):
        yield routine, limits, cast(is_op(f"relax.{name}")(cast(x))), {"input": x}  # on integers
        yield routine, limits, is_op(f"relax.{name}")(x), {"input": x}


def shape_of(value: Any) -> Shape:
    return tuple(int(size) for size in value.ty.shape.values)


def dtype_of(value: Any) -> str:
    return str(value.ty.dtype.dtype)


def _square_window(call: Any, kernel: Shape, channels: int, filters: int) -> Iterator[str]:
    """What every routine with a window needs. `channels` and `filters` are those of one call."""
    image, result = shape_of(call.args[0])[2:], shape_of(call)[2:]
    stride, padding = tuple(map(int, call.attrs.strides)), tuple(map(int, call.attrs.padding))
    if int(getattr(call.attrs, "groups", 1)) > 1:
        yield "the routine has no groups"
    if any(int(gap) > 1 and taps > 1 for gap, taps in zip(call.attrs.dilation, kernel)):
        yield "the routine has no dilation"
    for name, (high, wide) in {"kernel": kernel, "stride": stride, "image": image}.items():
        if high != wide:
            yield f"the routine needs a square {name}, not {high}x{wide}"
    if len(set(padding)) > 1 or 2 * padding[0] > kernel[0]:
        yield "the routine needs equal padding of at most half the kernel"
    for name, size in {"kernel": kernel[0], "stride": stride[0]}.items():
        if size > U8:
            yield f"the routine's {name} is at most {U8}, not {size}"
    if max(channels, filters) > U16:
        yield f"the routine takes at most {U16} channels"
    if max(image[0] + 2 * padding[0] + stride[0], result[0]) > U16:
        yield "the image is too wide for the routine"
    if max(channels * image[0] ** 2, filters * result[0] ** 2, channels * filters * kernel[0] ** 2) > MOST_ELEMENTS:
        yield "the routine takes tensors of under 2^31 elements"


def _convolution(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    filters, channels, *kernel = shape_of(matched["weights"])
    yield from _square_window(matched["call"], tuple(kernel), channels, filters)
    if kernel[0] % 2 == 0:
        yield f"Convolution2d needs an odd kernel, not {kernel[0]}"


def _deconvolution(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    (channels, filters, *kernel), call = shape_of(matched["weights"]), matched["call"]
    yield from _square_window(call, tuple(kernel), channels, filters)
    if any(int(size) for size in (*call.attrs.padding, *call.attrs.output_padding)):
        yield "Deconvolution2d is right only without padding"
    if "bias" in matched and filters > U8:
        yield f"Deconvolution2d takes a bias for at most {U8} channels"


def _linear(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    shape = shape_of(matched["weights"])
    if max(shape) > U16 or math.prod(shape) > MOST_ELEMENTS:
        yield f"LinearNd takes at most {U16} features, and under 2^31 weights"


def _pool(call: Any) -> Iterator[str]:
    kernel = tuple(map(int, call.attrs.pool_size))
    yield from _square_window(call, kernel, 1, 1)
    if kernel[0] % 2:
        yield f"the pooling routines need an even kernel, not {kernel[0]}"
    if call.attrs.ceil_mode:
        yield "the pooling routines ignore ceil_mode"


def _max_pool(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    yield from _pool(matched["call"])
    if not float(attributes[FLOOR]) >= MAX_POOL_START:
        yield f"Pooling2dMax starts from {MAX_POOL_START}, and the input may be lower"


def _average(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    call = matched["call"]
    yield from _pool(call)
    if not call.attrs.count_include_pad and any(map(int, call.attrs.padding)):
        yield "Pooling2dAvg counts the padding"
    if dtype_of(call) == "int32":
        yield "Pooling2dAvg sums in int32, which can overflow where the average would not"
    is_long = math.prod(map(int, call.attrs.pool_size)) > LONGEST_FLOAT32_AVERAGE
    if dtype_of(call) == "float32" and is_long and not attributes[MAY_ROUND]:
        yield f"a float32 sum of more than {LONGEST_FLOAT32_AVERAGE} terms is too coarse"


def _batch_norm(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    x, epsilon = matched["input"], float(matched["call"].attrs.epsilon)
    if math.prod(shape_of(x)[2:]) > MOST_ELEMENTS:
        yield "the routine takes channels of under 2^31 elements"
    if dtype_of(x) == "float64" and float(np.float32(epsilon)) != epsilon:
        yield "Norm1dBatch's float32 epsilon is too coarse for float64"


def _concat(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    axis = int(matched["call"].attrs.axis)
    if not concat_columns(*(math.prod(shape_of(matched[name])[axis:]) for name in ("input", "other"))):
        yield f"the parts make no matrices of at most {U16} rows and columns"


def _leaky_relu(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    if (dtype := dtype_of(matched["input"])) != "float32":
        yield f"ActivationLeakyReLu computes in float32, which is too coarse for {dtype}"


def _no_limits(matched: Mapping[str, Any], attributes: Mapping[str, Any]) -> Iterator[str]:
    yield from ()
