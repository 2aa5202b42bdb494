"""Pooling over open sizes, in operators that keep them open. PyTorch's own would test them, or turn them into ints."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..pytorch import private


def adaptive_average(rank: int, input: Tensor, output_size: Any) -> Any:
    """PyTorch would test whether the result is one cell, and if so the layout, for the strides of its unit axes."""
    sizes = _cells(rank, input, output_size)
    if all(isinstance(each, int) and each == 1 for each in sizes):
        return input.mean(tuple(range(-rank, 0)), keepdim=True)
    return getattr(torch.ops.aten, f"_adaptive_avg_pool{rank}d")(input, sizes)


def adaptive_maximum(rank: int, input: Tensor, output_size: Any, return_indices: bool = False) -> Tensor | None:
    """An axis at a time, as maxima under a mask. None leaves it to PyTorch."""
    if return_indices or not input.is_floating_point():
        return None
    for axis, count in zip(range(-rank, 0), _cells(rank, input, output_size)):
        if _are_equal(count, 1):
            input = input.amax(axis, keepdim=True)
        elif not _are_equal(count, size := input.shape[axis]):
            inner = [1] * (-axis - 1)
            cells, places = torch.arange(count).view(count, 1, *inner), torch.arange(size).view(size, *inner)
            is_inside = ((places + 1) * count > cells * size) & (places * count < (cells + 1) * size)
            input = torch.where(is_inside, input.unsqueeze(axis - 1), -math.inf).amax(axis)
    return input.clone()


def maximum(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor | None:
    if return_indices or any(gap != 1 for gap in _each_axis(rank, dilation)):
        return None
    return _reduced(torch.amax, rank, input, kernel_size, stride, padding, ceil_mode)


def average(
    rank: int,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor | None:
    if not input.is_floating_point():
        return None
    y = _reduced(torch.sum if divisor_override else torch.mean, rank, input, kernel_size, stride, padding, ceil_mode)
    return y / divisor_override if y is not None and divisor_override else y


def _reduced(
    reduce: Any, rank: int, x: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool
) -> Tensor | None:
    """Pooling whose kernel is open, as one reduction.

    None leaves to PyTorch a fixed kernel, and windows that overlap, leave gaps or reach past the input.
    """
    kernel = _each_axis(rank, kernel_size)
    if not any(isinstance(taps, torch.SymInt) for taps in kernel) or any(_each_axis(rank, padding)):
        return None
    steps = kernel if stride is None else _each_axis(rank, stride) or kernel
    shape = list(x.shape[:-rank])
    for axis, taps, step in zip(range(-rank, 0), kernel, steps, strict=True):
        if not _are_equal(taps, size := x.shape[axis]):
            if not _are_equal(taps, step) or (ceil_mode and not _are_equal(taps, 1)):
                return None
            x = x.narrow(axis, 0, size // taps * taps)
        shape += [size // taps, taps]
    windows = x.clone(memory_format=torch.contiguous_format).view(shape)
    return reduce(windows, tuple(range(1 - 2 * rank, 0, 2)))  # type: ignore[no-any-return]


def _each_axis(rank: int, setting: Any) -> list[Any]:
    given = list(setting) if isinstance(setting, Sequence) else [setting]
    return given * rank if len(given) == 1 else given


def _cells(rank: int, x: Tensor, output_size: Any) -> list[Any]:
    axes = zip(_each_axis(rank, output_size), x.shape[-rank:], strict=True)
    return [size if wanted is None else wanted for wanted, size in axes]


def _are_equal(a: Any, b: Any) -> bool:
    """At every size. Asking adds no guard."""
    return bool(private.statically_known_true(a == b))
