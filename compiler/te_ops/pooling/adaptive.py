"""Adaptive average pooling and its gradient."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from ...ir.operators import Shape
from ..formulas import Expr, Input, Result, compute, divided, for_long_sum, index, or_zero, reduction_axes


def _span(at: Expr, own: int, other: int) -> tuple[Expr, Expr]:
    """The first position and the length of what cell `at` of `own` cells overlaps, among `other` cells.

    Overlap is symmetric, so this gives both the voxels of a window and the windows of a voxel.
    """
    if other % own == 0:
        return at * (other // own), other // own
    first = at * other // own
    return first, 1 if own % other == 0 else ((at + 1) * other + own - 1) // own - first


def _longest(own: Shape, other: Shape) -> list[int]:
    return [max(_span(at, *sizes)[1] for at in range(sizes[0])) for sizes in zip(own[2:], other[2:])]


def _overlapped(x: Any, at: Sequence[Expr], numbers: Sequence[Expr], own: Shape, other: Shape) -> Expr:
    position, conditions = [], []
    for cell, number, cells, size in zip(at[2:], numbers, own[2:], other[2:]):
        first, length = _span(cell, cells, size)
        position.append(first + number if isinstance(length, int) else tirx.min(first + number, index(size - 1)))
        conditions += [] if isinstance(length, int) else [number < length]
    return or_zero(conditions, x(*at[:2], *position))


def _voxels(at: Sequence[Expr], pooled: Shape, whole: Shape) -> Expr:
    return math.prod((_span(*axis)[1] for axis in zip(at[2:], pooled[2:], whole[2:])), start=index(1))


def adaptive_average(result: Result, x: Input) -> Any:
    taps = reduction_axes(_longest(result.shape, x.shape))
    totals = compute(
        "total", result.shape, lambda *at: te.sum(for_long_sum(_overlapped(x, at, taps, result.shape, x.shape)), taps)
    )
    return result(lambda *at: divided(totals(*at), _voxels(at, result.shape, x.shape)))


def adaptive_average_gradient(result: Result, gradient: Input) -> Any:
    whole, pooled = result.shape, gradient.shape
    shares = compute("share", pooled, lambda *at: divided(gradient(*at), _voxels(at, pooled, whole)))
    return result.sum(_longest(whole, pooled), lambda at, numbers: _overlapped(shares, at, numbers, whole, pooled))
