"""Adaptive average pooling and its gradient."""

import math

from tvm import tirx

from ...ir.formulas import AdaptiveAverage, AdaptiveAverageGradient
from ..formulas import Input, Logical, Result, divided, for_long_sum, formula, or_zero
from ..stages import Axes, Element, Expr, Index, Stage, compute, index, reduce


def _span(at: Expr, own: int, other: int) -> tuple[Expr, Expr]:
    """The first position and the length of what cell `at` of `own` cells overlaps, among `other` cells.

    Overlap is symmetric, so this gives both the voxels of a window and the windows of a voxel.
    """
    if other % own == 0:
        return at * (other // own), other // own
    first = at * other // own
    return first, 1 if own % other == 0 else ((at + 1) * other + own - 1) // own - first


def _longest(own: Logical, other: Logical) -> Axes:
    sizes = own.volume.items()
    return {f"tap_{axis}": max(_span(at, size, other.axes[axis])[1] for at in range(size)) for axis, size in sizes}


def _overlapped(x: Element, at: Index, own: Logical, other: Logical) -> Expr:
    position, conditions = {}, []
    for axis, size in other.volume.items():
        (first, length), tap = _span(at[axis], own.axes[axis], size), at[f"tap_{axis}"]
        position[axis] = first + tap if isinstance(length, int) else tirx.min(first + tap, index(size - 1))
        conditions += [] if isinstance(length, int) else [tap < length]
    return or_zero(conditions, x(at.but(**position)))


def _voxels(at: Index, pooled: Logical, whole: Logical) -> Expr:
    return math.prod(
        (_span(at[axis], pooled.axes[axis], size)[1] for axis, size in whole.volume.items()), start=index(1)
    )


@formula.register
def adaptive_average(_: AdaptiveAverage, result: Result, x: Input) -> Stage:
    totals = reduce("total", result.axes, _longest(result, x), lambda at: for_long_sum(_overlapped(x, at, result, x)))
    return result(lambda at: divided(totals(at), _voxels(at, result, x)))


@formula.register
def adaptive_average_gradient(_: AdaptiveAverageGradient, result: Result, gradient: Input) -> Stage:
    shares = compute("share", gradient.axes, lambda at: divided(gradient(at), _voxels(at, gradient, result)))
    return result.sum(_longest(result, gradient), lambda at: _overlapped(shares, at, result, gradient))
