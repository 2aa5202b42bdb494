"""Adaptive average pooling and its gradient."""

import math
from collections.abc import Callable

from tvm import tirx

from ...ir.formulas import AdaptiveAverage, AdaptiveAverageGradient
from ...ir.sizes import Size, is_open, smaller
from ..formulas import Input, Logical, Result, divided, for_long_sum, formula, or_zero
from ..stages import Axes, Element, Expr, Index, Stage, compute, index, reduce

Span = Callable[[Index], tuple[Expr, Expr]]


def _span(at: Expr, own: int, other: int) -> tuple[Expr, Expr]:
    """The first position and the length of what cell `at` of `own` cells overlaps, among `other` cells.

    Overlap is symmetric, so this gives both the voxels of a window and the windows of a voxel.
    """
    if other % own == 0:
        return at * (other // own), other // own
    if other == 1:
        return 0, 1
    first = at * other // own
    return first, 1 if own % other == 0 else ((at + 1) * other + own - 1) // own - first


def _spans(own: Logical, other: Logical) -> dict[str, Span]:
    """Along each axis. Dividing by an open size is slow, so then a table holds the answers."""

    def along(axis: str, cells: int, among: int) -> Span:
        if not is_open(cells) or among % cells == 0 or among == 1:
            return lambda at: _span(at[axis], cells, among)
        first = compute(f"first_{axis}", {axis: cells}, lambda at: _span(at[axis], cells, among)[0])
        length = compute(f"length_{axis}", {axis: cells}, lambda at: index(_span(at[axis], cells, among)[1]))
        return lambda at: (first(at), length(at))

    return {axis: along(axis, cells, other.axes[axis]) for axis, cells in own.volume.items()}


def _longest(own: Logical, other: Logical) -> Axes:
    def along(cells: int, among: int) -> int:
        if not is_open((cells, among)):
            return int(max(_span(at, cells, among)[1] for at in range(cells)))
        if among % cells == 0 or cells % among == 0:
            return among // cells if among % cells == 0 else 1
        return smaller((among - 1) // cells + 2, among)

    return {f"tap_{axis}": along(cells, other.axes[axis]) for axis, cells in own.volume.items()}


def _overlapped(x: Element, at: Index, spans: dict[str, Span], other: Logical) -> Expr:
    position, conditions = {}, []
    for axis, size in other.volume.items():
        (first, length), tap = spans[axis](at), at[f"tap_{axis}"]
        position[axis] = first + tap if isinstance(length, int | Size) else tirx.min(first + tap, index(size - 1))
        conditions += [] if isinstance(length, int | Size) else [tap < length]
    return or_zero(conditions, x(at.but(**position)))


def _voxels(at: Index, windows: dict[str, Span]) -> Expr:
    return math.prod((index(span(at)[1]) for span in windows.values()), start=index(1))


@formula.register
def adaptive_average(_: AdaptiveAverage, result: Result, x: Input) -> Stage:
    windows = _spans(result, x)
    totals = reduce("total", result.axes, _longest(result, x), lambda at: for_long_sum(_overlapped(x, at, windows, x)))
    return result(lambda at: divided(totals(at), _voxels(at, windows)))


@formula.register
def adaptive_average_gradient(_: AdaptiveAverageGradient, result: Result, gradient: Input) -> Stage:
    windows, readers = _spans(gradient, result), _spans(result, gradient)
    shares = compute("share", gradient.axes, lambda at: divided(gradient(at), _voxels(at, windows)))
    return result.sum(_longest(result, gradient), lambda at: _overlapped(shares, at, readers, gradient))
