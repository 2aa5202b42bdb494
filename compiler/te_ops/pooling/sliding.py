"""vol2col, the indices of max pooling, and the gradients of windows. A gradient gathers, so it needs no atomics."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tvm import te, tirx

from ...ir.operators import Pooling, Window
from ..formulas import Expr, Input, Result, compute, divided, for_long_sum, index, or_zero, reduction_axes
from ..functions import is_float


@dataclass(frozen=True)
class _Axis:
    """Positions are clamped, and come with the conditions under which they count, so that no lane branches."""

    size: int
    outputs: int
    taps: int
    stride: int
    gap: int
    before: int
    after: int

    def tap(self, output: Expr, tap: Expr) -> tuple[Expr, list[Expr]]:
        last = (self.outputs - 1) * self.stride + (self.taps - 1) * self.gap - self.before
        return _within(output * self.stride + tap * self.gap - self.before, -self.before, last, self.size)

    @property
    def readers(self) -> int:
        """The most windows that hold one voxel."""
        return math.ceil(self.taps / self.stride) if self.gap == 1 else self.taps

    def reader(self, voxel: Expr, number: Expr) -> tuple[Expr, Expr, list[Expr]]:
        """One of the windows that may hold a voxel, and the tap that falls on it."""
        padded, highest = voxel + self.before, (self.size - 1 + self.before) // self.stride
        if self.gap == 1:
            lowest = self.before // self.stride - (self.readers - 1)
            output, counts = _within(padded // self.stride - number, lowest, highest, self.outputs)
            tap, is_tap = _within(
                padded % self.stride + number * self.stride, 0, self.readers * self.stride - 1, self.taps
            )
            return output, tap, counts + is_tap
        start, lowest = padded - number * self.gap, (self.before - (self.taps - 1) * self.gap) // self.stride
        output, counts = _within(start // self.stride, lowest, highest, self.outputs)
        return output, number, counts + ([tirx.EQ(start % self.stride, index(0))] if self.stride > 1 else [])

    def counted(self, output: Expr, count_padding: bool) -> Expr:
        low, high = (-self.before, self.size + self.after) if count_padding else (0, self.size)
        if low == -self.before and (self.outputs - 1) * self.stride - self.before + self.taps <= high:
            return index(self.taps)
        start = output * self.stride - self.before
        return tirx.min(start + self.taps, index(high)) - tirx.max(start, index(low))


def _within(at: Expr, lowest: int, highest: int, size: int) -> tuple[Expr, list[Expr]]:
    clamped, conditions = at, []
    if lowest < 0:
        clamped, conditions = tirx.max(clamped, index(0)), [at >= 0]
    if highest >= size:
        clamped, conditions = tirx.min(clamped, index(size - 1)), [*conditions, at < size]
    return clamped, conditions


def _axes(window: Window, rank: int) -> list[_Axis]:
    sizes = (window.volume, window.out_volume, window.kernel)
    return [_Axis(*axis) for axis in zip(*sizes, window.stride, window.dilation, window.before, window.after)][-rank:]


def _tap(axes: Sequence[_Axis], output: Sequence[Expr], taps: Sequence[Expr]) -> tuple[Sequence[Expr], list[Expr]]:
    voxel, conditions = zip(*(axis.tap(at, tap) for axis, at, tap in zip(axes, output, taps)))
    return voxel, sum(conditions, [])


def _flat(axes: Sequence[_Axis], voxel: Sequence[Expr]) -> Expr:
    return functools.reduce(lambda total, pair: total * pair[0].size + pair[1], zip(axes, voxel), index(0))


def _gather(
    result: Result, window: Window, term: Callable[[Sequence[Expr], Sequence[Expr], Sequence[Expr]], Expr]
) -> Any:
    """Each voxel sums `term(its position, a window that holds it, the tap that falls on it)`."""
    axes = _axes(window, len(result.shape) - 2)

    def guarded(at: Sequence[Expr], numbers: Sequence[Expr]) -> Expr:
        output, taps, conditions = zip(*(axis.reader(*pair) for axis, *pair in zip(axes, at[2:], numbers)))
        return or_zero(sum(conditions, []), term(at, output, taps))

    return result.sum([axis.readers for axis in axes], guarded)


def vol2col(result: Result, x: Input, window: Window) -> Any:
    def element(sample: Expr, channel: Expr, *at: Expr) -> Expr:
        voxel, conditions = _tap(_axes(window, 3), at[3:], at[:3])
        return or_zero(conditions, x(sample, channel, *voxel))

    return result(element)


def col2vol(result: Result, columns: Input, window: Window) -> Any:
    return _gather(result, window, lambda at, output, taps: columns(*at[:2], *taps, *output))


def max_indices(result: Result, x: Input, maxima: Input, window: Pooling) -> Any:
    """As in PyTorch, a window's last NaN or else its first maximum. A window of padding alone gives -1."""
    axes, voxels = _axes(window, len(x.shape) - 2), math.prod(window.volume)
    dtype = "int32" if voxels < 2**30 else "int64"
    taps, nothing = reduction_axes([axis.taps for axis in axes]), tirx.const(int(np.iinfo(dtype).max), dtype)

    def rank(*at: Expr) -> Expr:
        """The least wins. A NaN's is negative."""
        voxel, conditions = _tap(axes, at[2:], taps)
        # From positions that are not clamped, the index is a ramp across the lanes.
        unclamped = [own * axis.stride + tap * axis.gap - axis.before for axis, own, tap in zip(axes, at[2:], taps)]
        value, place = x(*at[:2], *voxel), _flat(axes, unclamped).astype(dtype)
        key = tirx.Select(tirx.EQ(value, maxima(*at)), place, nothing)
        if is_float(value):
            key = tirx.Select(tirx.isnan(value), -1 - place, key)
        if conditions:  # the load stays outside the `Select`, as in `or_zero`
            key = tirx.max(key, tirx.Select(tirx.all(*conditions), -nothing, nothing))
        return te.min(key, taps)

    least = compute("least", result.shape, rank)

    def decoded(*at: Expr) -> Expr:
        key = least(*at)
        return tirx.Select(key < 0, -1 - key, tirx.Select(key < nothing, key, tirx.const(-1, dtype)))

    return result(decoded)


def max_gradient(result: Result, gradient: Input, indices: Input, window: Pooling) -> Any:
    axes = _axes(window, len(result.shape) - 2)

    def term(at: Sequence[Expr], output: Sequence[Expr], taps: Sequence[Expr]) -> Expr:
        is_chosen = tirx.EQ(indices(*at[:2], *output).astype("int64"), _flat(axes, at[2:]))
        return or_zero([is_chosen], gradient(*at[:2], *output))

    return _gather(result, window, term)


def divided_sums(result: Result, x: Input, window: Pooling, divisor: int) -> Any:
    axes = _axes(window, len(x.shape) - 2)
    taps = reduction_axes([axis.taps for axis in axes])

    def total(*at: Expr) -> Expr:
        voxel, conditions = _tap(axes, at[2:], taps)
        return te.sum(for_long_sum(or_zero(conditions, x(*at[:2], *voxel))), taps)

    totals = compute("total", result.shape, total)
    return result(lambda *at: divided(totals(*at), index(divisor)))


def average_gradient(result: Result, gradient: Input, window: Pooling, divisor: int | None) -> Any:
    axes = _axes(window, len(result.shape) - 2)

    def share(*at: Expr) -> Expr:
        counts = (axis.counted(output, window.count_padding) for axis, output in zip(axes, at[2:]))
        return divided(gradient(*at), index(divisor) if divisor else math.prod(counts, start=index(1)))

    shares = compute("share", gradient.shape, share)
    return _gather(result, window, lambda at, output, taps: shares(*at[:2], *output))
