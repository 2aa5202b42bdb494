"""Pooling: `value(reducer(tap))` over the window."""

import math
from collections.abc import Sequence
from typing import Any

from tvm import te, tirx

from ...ir.operators import Pooling, Window
from ...ir.sizes import is_open, may_exceed
from ..functions import is_float, lowest, maximum
from ..operands import Operands, Position
from ..stages import Expr, index

_LONGEST_FLOAT32_SUM = 128  # terms; its worst error is then under 1e-5


def tap(operands: Operands, output: Position, taps: Sequence[Expr], *, lanes_differ: bool) -> Expr:
    window = operands.kernel.pooling
    axes = zip(output[2:], taps, window.stride, window.dilation, window.before)
    position = (*output[:2], *(at * stride + tap * gap - before for at, tap, stride, gap, before in axes))
    if not any(_leaves(window, axis, 0, window.volume[axis]) for axis in range(3)):
        read = operands.read(position)
    else:
        fill = lowest(operands.dtype) if window.kind == "max" else 0
        read = operands.read_padded(position, fill, lanes_differ=lanes_differ)
    if window.kind == "average" and not is_float(read):
        return read.astype("int64")
    is_wide = _is_ragged(window) or math.prod(window.kernel) > _LONGEST_FLOAT32_SUM
    return read.astype("float64") if window.kind == "average" and is_wide else read


def reducer(window: Pooling) -> Any:
    if window.kind == "average":
        return te.sum
    return te.comm_reducer(lambda best, new: maximum(new, best), lambda dtype: tirx.const(lowest(str(dtype)), dtype))


def value(operands: Operands, total: Expr, output: Position) -> Expr:
    window = operands.kernel.pooling
    if window.kind == "max":
        return total
    count = math.prod((_taps_counted(window, axis, output[2 + axis]) for axis in range(3)), start=index(1))
    if not is_float(total):
        return tirx.truncdiv(total, tirx.max(count, index(1))).astype(operands.dtype)
    dtype = "float64" if _is_ragged(window) else operands.dtype
    return (total.astype(dtype) / count.astype(dtype)).astype(operands.dtype)


def ends(window: Window) -> list[int]:
    """Along each axis, a position that no window reaches. It is the first such, if the axis is fixed."""

    def end(axis: int) -> int:
        exact = (window.out_volume[axis] - 1) * window.stride[axis] - window.before[axis] + window.reach[axis]
        if not is_open(exact) or (isinstance(window, Pooling) and window.ceil_mode):
            return exact
        padded = window.volume[axis] + window.after[axis]
        return padded if may_exceed(exact, padded) else exact

    return [end(axis) for axis in range(3)]


def _is_ragged(window: Pooling) -> bool:
    """Whether its divisors differ. In float32 each would then round a constant in its own way."""
    return not all(isinstance(_taps_counted(window, axis, index(0)), int) for axis in range(3))


def _leaves(window: Pooling, axis: int, low: int, high: int) -> bool:
    """Whether some window may reach outside [low, high)."""
    return may_exceed(low, -window.before[axis]) or may_exceed(ends(window)[axis], high)


def _taps_counted(window: Pooling, axis: int, at: Expr) -> Expr:
    low, high = 0, window.volume[axis]
    if window.count_padding:
        low, high = -window.before[axis], high + window.after[axis]
    if not _leaves(window, axis, low, high):
        return window.kernel[axis]
    start, gap = at * window.stride[axis] - window.before[axis], window.dilation[axis]
    first = tirx.max((index(low) - start + gap - 1) // gap, index(0))
    last = tirx.min((index(high - 1) - start) // gap, index(window.kernel[axis] - 1))
    return tirx.max(last - first + 1, index(0))
