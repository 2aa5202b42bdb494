"""Translations that open sizes need: where a fixed size gives a table, these compute it in the model."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch

from ...ir.sizes import Size, Undecided
from ..pytorch.writer import FOLDED, Value, Writer, overloads, translates


def positions(g: Writer, count: int) -> Value:
    return g.Range(g.constant(0), count, 1)


@translates("arange")
def arange(g: Writer, first: Any, end: Any = None, step: Any = 1, dtype: Any = None) -> Value:
    start, wide = 0 if end is None else first, torch.float64 if g.result.is_floating_point() else torch.int64
    return positions(g, g.shape[0]).to(wide) * g.of_type(step, wide) + g.of_type(start, wide)


@translates("prims.iota")
def iota(g: Writer, length: Any, start: Any, step: Any, dtype: Any, requires_grad: bool) -> Value:
    return arange(g, start, length, step)


FOLDED.update(overloads("arange") + overloads("prims.iota"))


def cell_averages(g: Writer, x: Value, axis: int, size: int, count: int) -> Value:
    """Adaptive average pooling along a negative axis, as sums under a mask."""
    inner = [1] * (-axis - 1)
    cells, places = positions(g, count).reshape([count, 1, *inner]), positions(g, size).reshape([size, *inner])
    starts, ends = cells * size / count, (cells * size + (size + count - 1)) / count
    masked = g.Where(~(places < starts) & (places < ends), g.Unsqueeze(x, [axis - 1]), 0)
    return g.ReduceSum(masked, [axis], keepdims=0) / (ends - starts).reshape([count, *inner]).to(x.dtype)


def nearest(g: Writer, x: Value, scales: Sequence[float | None], is_exact: bool) -> Value:
    """PyTorch finds each place in float32, and its rounding shows at some sizes."""
    axes = list(zip(range(2, x.rank), x.shape[2:], g.shape[2:], scales))
    if all(any(count == size * 2**k for k in range(4)) and _is_whole(size, count, own) for _, size, count, own in axes):
        return g.Resize(x, None, None, g.shape, coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    if x.dtype == torch.float64:
        raise Undecided("PyTorch's kernels for float64 do not agree on the places")

    def along(y: Value, axis: Any) -> Value:
        number, size, count, scale = axis
        _check_not_skipped(g, size, count, scale)
        step = (g.constant(1 / scale) if scale else g.constant(size, torch.float64) / count).to(torch.float32)
        step = g.Abs(step)  # a kernel's result: the importer would compute on with the fraction, unrounded
        at = positions(g, count).to(torch.float32)
        found = g.Floor((at + 0.5 if is_exact else at) * step).to(torch.int64)
        return g.Gather(y, g.Min(found, size - 1), axis=number)

    return functools.reduce(along, axes, x)


def interpolated(g: Writer, x: Value, scales: Sequence[float | None], mode: str) -> Value:
    """By factors that leave a fraction at some sizes, which PyTorch and ONNX both drop from the size alone."""
    if not all(scales):
        raise Undecided("only some of its axes have a factor")
    for size, count, scale in zip(x.shape[2:], g.shape[2:], scales):
        _check_not_skipped(g, size, count, scale)
        if not scale or Fraction(scale).denominator > 64:
            raise Undecided(f"the factor {scale} is not exact in float32")
    factors = g.constant(torch.tensor([1, 1, *scales], dtype=torch.float32, device="cpu"))
    return g.Resize(x, None, factors, mode=mode, coordinate_transformation_mode="half_pixel")


def are_whole(sizes: Sequence[int], counts: Sequence[int], scales: Sequence[float | None]) -> bool:
    """Whether each factor is the ratio of its two sizes."""
    return all(map(_is_whole, sizes, counts, scales))


def _is_whole(size: int, count: int, scale: float | None) -> bool:
    if scale is None or not isinstance(size, Size):
        return scale is None or size * scale == count
    numerator, denominator = float(scale).as_integer_ratio()
    return size * numerator == count * denominator


def _check_not_skipped(g: Writer, size: int, count: int, scale: float | None) -> None:
    """Some of PyTorch's kernels ignore the factor of an axis that keeps its size or exactly doubles it."""
    if scale and scale > 1 and (whole := math.floor(scale)) != scale and whole <= 2:
        g.symbols.require(count - whole * size, "positive", f"PyTorch may ignore a factor of {scale} on so few voxels")
