"""vol2col, the indices of max pooling, and the gradients of windows. A gradient gathers, so it needs no atomics."""

import math
from dataclasses import dataclass

import numpy as np
from tvm import te, tirx

from ...ir.formulas import AverageGradient, Col2Vol, DividedSums, MaxGradient, MaxIndices, Vol2Col
from ...ir.operators import Window
from ...ir.sizes import may_exceed
from ..formulas import Input, Logical, Result, divided, for_long_sum, formula, or_zero
from ..functions import is_float
from ..stages import VOXEL, Axes, Element, Expr, Index, Stage, compute, index, ravel, reduce
from .window import ends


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
    end: int  # no window reaches it

    def tap(self, output: Expr, tap: Expr) -> tuple[Expr, list[Expr]]:
        return _within(output * self.stride + tap * self.gap - self.before, -self.before, self.end - 1, self.size)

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
        if low == -self.before and not may_exceed(self.end, high):
            return index(self.taps)
        start = output * self.stride - self.before
        return tirx.min(start + self.taps, index(high)) - tirx.max(start, index(low))


def _within(at: Expr, lowest: int, highest: int, size: int) -> tuple[Expr, list[Expr]]:
    clamped, conditions = at, []
    if may_exceed(0, lowest):
        clamped, conditions = tirx.max(clamped, index(0)), [at >= 0]
    if may_exceed(highest + 1, size):
        clamped, conditions = tirx.min(clamped, index(size - 1)), [*conditions, at < index(size)]
    return clamped, conditions


def _axes(window: Window, volume: Logical) -> dict[str, _Axis]:
    """Those that the volume has."""
    sizes = (window.volume, window.out_volume, window.kernel)
    axes = zip(VOXEL, *sizes, window.stride, window.dilation, window.before, window.after, ends(window))
    return {name: _Axis(*facts) for name, *facts in axes if name in volume.axes}


def _taps(axes: dict[str, _Axis]) -> Axes:
    return {f"tap_{name}": axis.taps for name, axis in axes.items()}


def _tapped(axes: dict[str, _Axis], at: Index) -> tuple[Index, list[Expr]]:
    """From a window and one of its taps to the voxel there."""
    voxel, conditions = zip(*(axis.tap(at[name], at[f"tap_{name}"]) for name, axis in axes.items()))
    return at.but(**dict(zip(axes, voxel))), sum(conditions, [])


def _gather(result: Result, window: Window, term: Element) -> Stage:
    """Each voxel sums `term` at each window that holds it, with the tap that falls on it. "voxel" is its own place."""
    axes = _axes(window, result)

    def guarded(at: Index) -> Expr:
        output, taps, conditions = zip(*(axis.reader(at[name], at[f"reader_{name}"]) for name, axis in axes.items()))
        at = at.but(voxel=ravel(at, result.volume), **dict(zip(axes, output)), **dict(zip(_taps(axes), taps)))
        return or_zero(sum(conditions, []), term(at))

    return result.sum({f"reader_{name}": axis.readers for name, axis in axes.items()}, guarded)


def _tap_or_zero(x: Input, axes: dict[str, _Axis], at: Index) -> Expr:
    voxel, conditions = _tapped(axes, at)
    return or_zero(conditions, x(voxel))


@formula.register
def vol2col(operator: Vol2Col, result: Result, x: Input) -> Stage:
    axes = _axes(operator.window, x)
    return result.named("sample", "channel", *_taps(axes), *axes)(lambda at: _tap_or_zero(x, axes, at))


@formula.register
def col2vol(operator: Col2Vol, result: Result, columns: Input) -> Stage:
    axes = _axes(operator.window, result)
    return _gather(result, operator.window, columns.named("sample", "channel", *_taps(axes), *axes))


@formula.register
def max_indices(operator: MaxIndices, result: Result, x: Input, maxima: Input) -> Stage:
    """As in PyTorch, a window's last NaN or else its first maximum. A window of padding alone gives -1."""
    axes = _axes(operator.window, x)
    dtype = "int64" if may_exceed(math.prod(operator.window.volume) + 1, 2**30) else "int32"
    nothing = tirx.const(int(np.iinfo(dtype).max), dtype)

    def rank(at: Index) -> Expr:
        """The least wins. A NaN's is negative."""
        voxel, conditions = _tapped(axes, at)
        # From positions that are not clamped, the index is a ramp across the lanes.
        unclamped = {name: at[name] * a.stride + at[f"tap_{name}"] * a.gap - a.before for name, a in axes.items()}
        value, place = x(voxel), ravel(unclamped, x.volume).astype(dtype)
        key = tirx.Select(tirx.EQ(value, maxima(at)), place, nothing)
        if is_float(value):
            key = tirx.Select(tirx.isnan(value), -1 - place, key)
        if conditions:  # the load stays outside the `Select`, as in `or_zero`
            key = tirx.max(key, tirx.Select(tirx.all(*conditions), -nothing, nothing))
        return key

    least = reduce("least", result.axes, _taps(axes), rank, te.min)

    def decoded(at: Index) -> Expr:
        key = least(at)
        return tirx.Select(key < 0, -1 - key, tirx.Select(key < nothing, key, tirx.const(-1, dtype)))

    return result(decoded)


@formula.register
def max_gradient(operator: MaxGradient, result: Result, gradient: Input, indices: Input) -> Stage:
    def term(at: Index) -> Expr:
        return or_zero([tirx.EQ(indices(at).astype("int64"), at.voxel)], gradient(at))

    return _gather(result, operator.window, term)


@formula.register
def divided_sums(operator: DividedSums, result: Result, x: Input) -> Stage:
    axes = _axes(operator.window, x)
    totals = reduce("total", result.axes, _taps(axes), lambda at: for_long_sum(_tap_or_zero(x, axes, at)))
    return result(lambda at: divided(totals(at), index(operator.divisor)))


@formula.register
def average_gradient(operator: AverageGradient, result: Result, gradient: Input) -> Stage:
    window, divisor = operator.window, operator.divisor

    def share(at: Index) -> Expr:
        counts = (axis.counted(at[name], window.count_padding) for name, axis in _axes(window, result).items())
        return divided(gradient(at), index(divisor) if divisor else math.prod(counts, start=index(1)))

    return _gather(result, window, compute("share", gradient.axes, share))
