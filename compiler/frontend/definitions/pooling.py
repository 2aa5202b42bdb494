"""Pooling and its gradients, vol2col and col2vol."""

import math
from collections.abc import Sequence
from typing import Any

from ...ir.formulas import (
    AdaptiveAverage,
    AdaptiveAverageGradient,
    AverageGradient,
    Col2Vol,
    DividedSums,
    MaxGradient,
    MaxIndices,
    Unpool,
    Vol2Col,
)
from ...ir.operators import Pooling, Shape, Window, in_3d
from ...ir.sizes import is_open
from .builder import Builder
from .convolution import expect_gradient
from .settings import (
    ArrayLike,
    Padding,
    Sizes,
    each_axis,
    flag,
    geometry,
    in_rank,
    is_sequence,
    shape_of,
    sizes,
    whole,
    window,
)

# Beyond this there are few windows, and the generic schedule shares each one's sum among the threads.
_LARGEST_TEMPLATE_WINDOW = 128


def max_pool(
    build: Builder,
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> None:
    """Max pooling, as in `torch.nn.functional`. With `return_indices` it gives (maxima, int64 indices)."""
    build.promoted(input)
    pool = _pool(build, input.shape, kernel_size, stride, padding, dilation, ceil_mode, kind="max")
    x, shape = build.read_volume(input), in_rank(build, pool.output_shape)
    maxima = build.node(pool, [x], shape)
    build.write_volume(maxima, input)
    if flag(build, "return_indices", return_indices):
        build.write_volume(build.node(MaxIndices(pool), [x, maxima], shape, "int64"), input, "argmax")


def max_pool_backward(
    build: Builder, grad_output: ArrayLike, indices: ArrayLike, input_size: Sequence[int], *, _window: Any = None
) -> None:
    """Max pooling's gradient with respect to its input, from the indices that it gave."""
    dtype, shape = build.promoted(grad_output), _input_size(build, input_size, grad_output.shape)
    build.expect(indices, grad_output.shape, "as grad_output has")
    if indices.dtype not in ("int32", "int64"):
        raise build.error(f"indices is {indices.dtype}; give the int64 array that return_indices=True gave")
    build.index_limit = math.prod(shape[2:])
    # `_window` is (kernel_size, stride, padding, dilation, ceil_mode). A gather is the faster where it reads whole
    # vectors, and one window for each voxel.
    pool = _pool(build, shape, *_window, kind="max") if _window else None
    if pool and grad_output.channels_last and all(reach <= step for reach, step in zip(pool.reach, pool.stride)):
        expect_gradient(build, grad_output, pool.output_shape, shape[-len(grad_output.shape) :])
        operands = [build.read_volume(grad_output), build.read_volume(indices)]
        build.write_volume(build.node(MaxGradient(pool), operands, shape, dtype), grad_output)
        return
    operands = [build.read(array, shape=(math.prod(array.shape),)) for array in (grad_output, indices)]
    channels_last = grad_output.channels_last or build.wants_channels_last
    layouts = (channels_last, grad_output.channels_last, indices.channels_last)
    summed = "float32" if dtype.endswith("16") else dtype
    sums = build.node(Unpool(shape[:2], layouts, is_checked=not _window), operands, (math.prod(shape),), summed)
    build.write(build.converted(sums, dtype), shape[-len(grad_output.shape) :], channels_last)


def avg_pool(
    build: Builder,
    input: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> None:
    """Average pooling, as in `torch.nn.functional`."""
    dtype, divisor = build.promoted(input), _divisor(build, divisor_override)
    pool = _average(build, input.shape, kernel_size, stride, padding, ceil_mode, count_include_pad)
    x, shape = build.read_volume(input), in_rank(build, pool.output_shape)
    if divisor:
        build.write_volume(build.node(DividedSums(pool, divisor), [x], shape, dtype), input)
    else:
        build.write_volume(build.node(pool, [x], shape), input)


def avg_pool_backward(
    build: Builder,
    grad_output: ArrayLike,
    input_size: Sequence[int],
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> None:
    """Average pooling's gradient with respect to its input."""
    dtype, divisor = build.promoted(grad_output), _divisor(build, divisor_override)
    shape = _input_size(build, input_size, grad_output.shape)
    pool = _average(build, shape, kernel_size, stride, padding, ceil_mode, count_include_pad)
    expect_gradient(build, grad_output, pool.output_shape, shape[-len(grad_output.shape) :])
    result = build.node(AverageGradient(pool, divisor), [build.read_volume(grad_output)], shape, dtype)
    build.write_volume(result, grad_output)


def adaptive_avg_pool(build: Builder, input: ArrayLike, output_size: int | Sequence[int | None]) -> None:
    """Adaptive average pooling, as in `torch.nn.functional`. None keeps the size of an axis."""
    dtype, x = build.promoted(input), build.read_volume(input)
    if 0 in x.shape[1:]:
        raise build.error("only the input's batch may be empty")
    wanted = zip(each_axis(build, "output_size", output_size), x.shape[2:])
    volume = sizes(build, "output_size", [kept if size is None else size for size, kept in wanted])
    shape = shape_of(build, "the output", x.shape[:2] + volume)
    kernel, rests = zip(*map(divmod, x.shape[2:], volume))
    if is_open(x.shape[2:] + volume) or any(rests) or math.prod(kernel) > _LARGEST_TEMPLATE_WINDOW:
        build.write_volume(build.node(AdaptiveAverage(), [x], shape, dtype), input)
    else:
        build.write_volume(build.node(_average(build, x.shape, kernel, kernel, 0, False, True), [x], shape), input)


def adaptive_avg_pool_backward(build: Builder, grad_output: ArrayLike, input_size: Sequence[int]) -> None:
    """Adaptive average pooling's gradient with respect to its input."""
    dtype, shape = build.promoted(grad_output), _input_size(build, input_size, grad_output.shape)
    result = build.node(AdaptiveAverageGradient(), [build.read_volume(grad_output)], shape, dtype)
    build.write_volume(result, grad_output)


def vol2col(
    build: Builder, input: ArrayLike, kernel_size: Sizes, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> None:
    """Every window of (N, C, D, H, W), as (N, C, kD, kH, kW, oD, oH, oW)."""
    dtype = build.promoted(input)
    if len(input.shape) != 5:
        raise build.error("the input must be (N, C, D, H, W)")
    sliding = geometry(build, sizes(build, "kernel_size", kernel_size), stride, padding, dilation)
    windows = window(build, Window, input.shape, **sliding)
    shape = shape_of(build, "the output", input.shape[:2] + windows.kernel + windows.out_volume)
    build.write(build.node(Vol2Col(windows), [build.read(input)], shape, dtype), shape, input.channels_last)


def col2vol(
    build: Builder, columns: ArrayLike, volume_size: Sizes, stride: Sizes = 1, padding: Padding = 0, dilation: Sizes = 1
) -> None:
    """The adjoint of `vol2col`: each voxel of a volume of (D, H, W) sums what the windows hold for it."""
    dtype = build.promoted(columns)
    if len(columns.shape) != 8:
        raise build.error("columns must be (N, C, kD, kH, kW, oD, oH, oW)")
    shape = shape_of(build, "the output", columns.shape[:2] + sizes(build, "volume_size", volume_size))
    windows = window(build, Window, shape, **geometry(build, columns.shape[2:5], stride, padding, dilation))
    build.expect(columns, columns.shape[:5] + windows.out_volume, f"which vol2col makes of a volume of {shape[2:]}")
    result = build.node(Col2Vol(windows), [build.read(columns)], shape, dtype)
    build.write(result, shape, columns.channels_last)


def _pool(
    build: Builder, shape: Shape, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: Any, **fields: Any
) -> Pooling:
    shape, kernel = build.batched("the input", shape), sizes(build, "kernel_size", kernel)
    if stride is None or (is_sequence(stride) and not len(stride)):
        stride = kernel
    sliding = geometry(build, kernel, stride, padding, dilation)
    if any(2 * max(sides) > taps for taps, *sides in zip(in_3d(kernel), sliding["before"], sliding["after"])):
        raise build.error(f"padding={padding!r} is more than half of kernel_size={kernel}; use less")
    return window(build, Pooling, shape, ceil_mode=flag(build, "ceil_mode", ceil_mode), **sliding, **fields)


def _average(build: Builder, shape: Shape, kernel: Any, stride: Any, padding: Any, ceil: Any, count: Any) -> Pooling:
    count_padding = flag(build, "count_include_pad", count)
    return _pool(build, shape, kernel, stride, padding, 1, ceil, kind="average", count_padding=count_padding)


def _divisor(build: Builder, value: Any) -> int | None:
    return None if value is None else whole(build, "divisor_override", value, 1)


def _input_size(build: Builder, input_size: Any, gradient: Shape) -> Shape:
    """With a batch axis."""
    shape = shape_of(build, "input_size", input_size)
    planes = gradient[: -build.rank]
    if 0 in build.batched("grad_output", gradient)[1:] or 0 in shape[-build.rank :]:
        raise build.error(f"only the batch may be empty, in grad_output and in input_size={shape}")
    if not build.agrees(planes, shape[: -build.rank]):
        raise build.error(
            f"input_size is {shape}; it must be the input's whole shape, which starts with {planes} as grad_output does"
        )
    return build.batched("input_size", shape)
