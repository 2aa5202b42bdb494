"""Translations of PyTorch's convolutions, pooling, normalisation and resampling."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...ir.sizes import is_open, smaller
from ..sizes import translations as open_sizes
from .elementwise import is_exact
from .writer import Untranslatable, Value, Writer, translates


def _each(rank: int, *settings: Sequence[int]) -> list[list[int]]:
    """One number may stand for every axis."""
    return [list(setting) * (rank // len(setting)) for setting in settings]


def _batched(x: Value, rank: int) -> Value:
    return x if x.rank == rank + 2 else x.reshape([1] * (rank + 2 - x.rank) + x.shape)


def _unbatched(g: Writer, y: Value, rank: int) -> Value:
    return y if len(g.shape) == rank + 2 else y.reshape(g.shape)


@translates("convolution")
def convolution(
    g: Writer,
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Value:
    stride, padding, dilation, output_padding = _each(x.rank - 2, stride, padding, dilation, output_padding)
    if is_open(padding) and not transposed:
        x, padding = g.Pad(x, [0, 0, *padding] * 2), [0] * len(padding)
    window = {"strides": stride, "pads": padding * 2, "dilations": dilation, "group": groups}
    inputs = [x, weight] if bias is None else [x, weight, bias]
    if not transposed:
        return g.Conv(*inputs, **window)
    if not is_open(output_padding):
        return g.ConvTranspose(*inputs, **window, output_padding=output_padding)
    # An `output_size` decides it, so the result is cut from the largest that PyTorch allows.
    most = [
        max(step, gap) - 1 if is_open(extra) else extra for extra, step, gap in zip(output_padding, stride, dilation)
    ]
    for extra, limit in zip(output_padding, most):
        g.symbols.require(smaller(extra, limit - extra) + 1, "positive", f"an output padding is {extra}")
    return g.Slice(g.ConvTranspose(*inputs, **window, output_padding=most), [0] * x.rank, g.shape)


def _average_pool(
    rank: int,
    g: Writer,
    x: Value,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: int | None,
) -> Value:
    kernel, stride, padding = _each(rank, kernel_size, stride or kernel_size, padding)
    window = {"kernel_shape": kernel, "strides": stride, "pads": padding * 2, "ceil_mode": ceil_mode}
    dtype = torch.promote_types(x.dtype, torch.float32) if divisor_override else x.dtype
    source = _batched(x.to(dtype if x.dtype.is_floating_point else torch.float64), rank)
    y = g.AveragePool(source, **window, count_include_pad=bool(count_include_pad or divisor_override))
    if divisor_override and not ceil_mode:
        y = y * (math.prod(kernel) / divisor_override)
    elif divisor_override:
        # The average divided by what each window has of the padded input.
        counts = torch.ones((), dtype=torch.float64, device="cpu")
        for size, count, taps, step, margin in zip(x.shape[-rank:], g.shape[-rank:], kernel, stride, padding):
            inside = (size + 2 * margin - step * torch.arange(count, device="cpu")).clamp(max=taps)
            counts = counts[..., None] * (inside[:1] if inside[-1] == inside[0] else inside)
        y = y * g.constant(counts / divisor_override, y.dtype)
    if not x.dtype.is_floating_point:
        y = y * (1 + 2**-48)  # it is truncated next, and a whole quotient may have been rounded down
    return _unbatched(g, y, rank)


def _max_pool(
    rank: int, g: Writer, x: Value, kernel_size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
) -> list[Value]:
    kernel, stride, padding, dilation = _each(rank, kernel_size, stride or kernel_size, padding, dilation)
    window = {"kernel_shape": kernel, "strides": stride, "pads": padding * 2, "dilations": dilation}
    source = x if x.dtype.is_floating_point else x.to(torch.float64)
    y = g.MaxPool(_batched(source, rank), **window, ceil_mode=ceil_mode)
    places = g.Mod(g.next_output(torch.int64), math.prod(x.shape[-rank:]))  # ONNX counts through the channels too
    return [_unbatched(g, each, rank) for each in (y, places)]


def _adaptive_windows(size: int, count: int) -> tuple[Tensor, Tensor]:
    """For each cell, its places in the input, and which of those count. A short window repeats its last place."""
    cells = torch.arange(count, device="cpu")[:, None]
    starts, ends = cells * size // count, ((cells + 1) * size + count - 1) // count
    places = starts + torch.arange(int((ends - starts).max()), device="cpu")
    return places.minimum(ends - 1), places < ends


def _weighted(g: Writer, x: Value, axis: int, places: Tensor, weights: Tensor) -> Value:
    """Along a negative axis. Both tables have a row for each result, and an infinity with no weight does not count."""
    factors = g.constant(weights.reshape(*weights.shape, *[1] * (-axis - 1)), x.dtype)
    return g.ReduceSum(g.Where(g.Equal(factors, 0), 0, g.Gather(x, places, axis=axis) * factors), [axis], keepdims=0)


@translates("_adaptive_avg_pool2d _adaptive_avg_pool3d", "widened")
def adaptive_average(g: Writer, x: Value, output_size: list[int]) -> Value:
    rank = len(output_size)
    axes = list(zip(range(-rank, 0), x.shape[-rank:], output_size))
    whole = [axis for axis, size, count in axes if count == 1 != size]
    uneven = [axis for axis, size, count in axes if size != count != 1 and (is_open((size, count)) or size % count)]
    kernel = [1 if axis in whole + uneven else size // count for axis, size, count in axes]
    y = _batched(x, rank)
    y = g.ReduceMean(y, whole) if whole else y
    y = g.AveragePool(y, kernel_shape=kernel, strides=kernel) if max(kernel) > 1 else y
    for axis, size, count in axes:
        if axis in uneven and is_open((size, count)):
            y = open_sizes.cell_averages(g, y, axis, size, count)
        elif axis in uneven:
            places, counts = _adaptive_windows(size, count)
            y = _weighted(g, y, axis, places, counts.double() / counts.sum(1, keepdim=True))
    return _unbatched(g, y, rank)


@translates("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_maximum(g: Writer, x: Value, output_size: list[int]) -> list[Value]:
    """From the last axis on, so that the first of equal maxima wins."""
    volume = x.shape[-len(output_size) :]
    if is_open(tuple(volume)) and set(output_size) == {1}:
        rows = x.reshape([*x.shape[: -len(volume)], math.prod(volume)])
        return [g.ReduceMax(x, list(range(-len(volume), 0))), g.ArgMax(rows, axis=-1).reshape(g.shape)]
    y, found = x, g.Expand(g.constant(torch.arange(math.prod(volume), device="cpu").reshape(volume)), x.shape)
    for axis in range(-1, -len(volume) - 1, -1):
        places, _ = _adaptive_windows(volume[axis], output_size[axis])
        windows, numbers = (g.Gather(each, places, axis=axis) for each in (y, found))
        found = g.Squeeze(g.GatherElements(numbers, g.ArgMax(windows, axis=axis), axis=axis), [axis])
        y = g.ReduceMax(windows, [axis], keepdims=0)
    return [y, found]


def _parameters(g: Writer, like: Value, shape: list[int], weight: Value | None, bias: Value | None) -> list[Value]:
    given = ((weight, 1.0), (bias, 0.0))
    return [
        each.reshape(shape) if each else g.constant(torch.full(shape, absent, device="cpu"), like.dtype)
        for each, absent in given
    ]


def _statistics(g: Writer, rows: Value, eps: float) -> tuple[Value, Value]:
    """The mean and the inverse deviation along the last axis."""
    rows = rows.to(torch.float32) if rows.dtype == torch.float16 else rows
    mean = g.ReduceMean(rows, [-1])
    centred = rows - mean
    return mean, 1 / g.Sqrt(g.ReduceMean(centred * centred, [-1]) + eps)


def _with_statistics(g: Writer, y: Value, statistics: Sequence[Value]) -> list[Value]:
    return [y, *(value.reshape(g.symbols.shape(example.shape)) for value, example in zip(statistics, g.result[1:]))]


def _in_groups(g: Writer, x: Value, shape: list[int], groups: int, weight: Any, bias: Any, eps: float) -> list[Value]:
    weight, bias = (each.to(x.dtype) for each in _parameters(g, x, shape[1:2], weight, bias))
    rows = x.reshape([shape[0], groups, -1])
    mean, inverse = _statistics(g, rows, eps)
    if is_exact(x, eps):
        return [g.GroupNormalization(x, weight, bias, num_groups=groups, epsilon=float(eps)), mean, inverse]
    y = ((rows - mean) * inverse).reshape([*shape[:2], -1]) * weight.reshape([-1, 1]) + bias.reshape([-1, 1])
    return [y.reshape(shape), mean, inverse]


@translates("native_group_norm")
def group_norm(g: Writer, x: Value, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float) -> Any:
    y, *statistics = _in_groups(g, x, x.shape, group, weight, bias, eps)
    return _with_statistics(g, y, statistics)


@translates("_native_batch_norm_legit")
def batch_norm(g: Writer, x: Value, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    """With no running statistics: an instance norm of the whole batch as one sample."""
    samples, channels, *volume = x.shape
    if samples == 1:
        y, *statistics = _in_groups(g, x, x.shape, channels, weight, bias, eps)
    else:
        swap, shape = [1, 0, *range(2, x.rank)], [1, channels, samples * math.prod(volume)]
        y, *statistics = _in_groups(g, x.permute(swap).reshape(shape), shape, channels, weight, bias, eps)
        y = y.reshape([channels, samples, *volume]).permute(swap)
    return _with_statistics(g, y, statistics)


@translates("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    g: Writer, x: Value, weight: Any, bias: Any, running_mean: Value, running_var: Value, momentum: float, eps: float
) -> list[Value]:
    running_mean, running_var = _parameters(g, x, x.shape[1:2], running_mean, running_var)
    if not is_exact(x, eps):
        running_var, eps = running_var + eps, 0
    parameters = _parameters(g, running_mean, x.shape[1:2], weight, bias)
    y = g.BatchNormalization(x, *parameters, running_mean, running_var, epsilon=float(eps))
    return [y, *[g.constant(torch.empty(0, device="cpu"))] * 2]


@translates("native_layer_norm")
def layer_norm(g: Writer, x: Value, normalized_shape: list[int], weight: Any, bias: Any, eps: float) -> list[Value]:
    rows, parameters = x.reshape([-1, math.prod(normalized_shape)]), _parameters(g, x, normalized_shape, weight, bias)
    mean, inverse = _statistics(g, rows, eps)
    if is_exact(x, eps):
        y = g.LayerNormalization(x, *parameters[: 1 + bool(bias)], axis=-len(normalized_shape), epsilon=float(eps))
    else:
        y = ((rows - mean) * inverse).reshape(x.shape) * parameters[0] + parameters[1]
    return _with_statistics(g, y, [mean, inverse])


@translates("grid_sampler_2d grid_sampler_3d", "widened")
def grid_sample(
    g: Writer, x: Value, grid: Value, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Value:
    mode, outside = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return g.GridSample(x, grid, mode=mode, padding_mode=outside, align_corners=align_corners)


def _resampled(
    name: str, g: Writer, x: Value, output_size: Any, align_corners: bool | None = None, **given: Any
) -> Value:
    """Resize where it means the same. Elsewhere PyTorch's kernel is asked for each axis's places and weights."""
    rank, kernel = x.rank - 2, getattr(torch.ops.aten, name).default
    scales = given.get("scale_factors", list(given.values())) or [None] * rank
    axes = list(zip(range(-rank, 0), x.shape[2:], g.shape[2:], scales))

    def probe(axis: int, lines: Tensor) -> Tensor:
        """Each row, resized as that axis is. As a column, PyTorch would antialias it wrongly."""
        ones, corners = [1] * (rank - 1), [align_corners] * (align_corners is not None)
        lines = lines.reshape(len(lines), 1, *ones, -1)
        found: Tensor = kernel(lines, [*ones, g.shape[axis]], *corners, *[None] * (rank - 1), scales[axis])
        return found.flatten(1)

    has_open_volume = is_open((*x.shape[2:], *g.shape[2:]))
    if "nearest" in name and has_open_volume:
        return open_sizes.nearest(g, x, scales, "exact" in name)
    if "nearest" in name:
        real = torch.float64 if x.dtype == torch.float64 else torch.float32
        tables = {
            axis: probe(axis, torch.arange(size, dtype=real, device="cpu")[None])[0].long() for axis, size, *_ in axes
        }
        if all(_is_plain_nearest(tables[axis], size) for axis, size, *_ in axes):
            return g.Resize(x, None, None, g.shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
        return functools.reduce(lambda y, axis: g.Gather(y, tables[axis], axis=axis), tables, x)

    if not x.dtype.is_floating_point:
        raise Untranslatable("interpolates integers, which PyTorch rounds in its own way; use .float()")
    source = x if x.dtype == torch.float64 else x.to(torch.float32)
    mode = "cubic" if "cubic" in name else "linear"
    if not name.endswith("_aa"):
        if align_corners or open_sizes.are_whole(x.shape[2:], g.shape[2:], scales):
            corners = "align_corners" if align_corners else "half_pixel"
            return g.Resize(x, None, None, g.shape, mode=mode, coordinate_transformation_mode=corners)
        if has_open_volume:
            return open_sizes.interpolated(g, x, scales, mode)
    elif has_open_volume and "lanczos" not in name and not align_corners and not any(scales):
        window = {"antialias": 1, "exclude_outside": 1, "cubic_coeff_a": -0.5}  # PyTorch's is Pillow's filter
        return g.Resize(x, None, None, g.shape, mode=mode, coordinate_transformation_mode="half_pixel", **window)
    for axis, size, count, _ in axes:
        # No window holds two teeth of one comb, so a result has one tooth's weight.
        reach = 8 * math.ceil(size / count) if name.endswith("_aa") else 4 if "cubic" in name else 2
        numbers = torch.arange(size, dtype=torch.float64, device="cpu")
        combs = (numbers % reach == numbers[:reach, None]).double()
        weights = probe(axis, combs)
        places = (probe(axis, combs * numbers) / weights).nan_to_num().round().clamp(0, size - 1)
        source = _weighted(g, source, axis, places.long().T, weights.T)
    return source


def _is_plain_nearest(places: Tensor, size: int) -> bool:
    """Whether they are floor(at / scale), exactly and in float32 alike."""
    at = torch.arange(len(places), device="cpu")
    return places.equal(at * size // len(places)) and places.equal((at.float() / (len(places) / size)).long())


for _rank in (2, 3):
    translates(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    translates(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
for _name in (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{kind}" for kind in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
    *(f"_upsample_{kind}2d_aa" for kind in ("bilinear", "bicubic", "lanczos")),
):
    translates(_name)(functools.partial(_resampled, _name))
