"""The formulas that the templates for convolutions share."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from tvm import tirx

from ....ir.operators import Convolution
from ....te_ops.functions import let, widen
from ....te_ops.operands import Array, Operands, Position
from ....te_ops.stages import ALWAYS, Expr, Index, compute, extended, index, within
from ...columns import phase_and_filter
from ...packing import PackedFormat
from .grid import Grid


def source_voxel(window: Convolution, output: Sequence[Expr], taps: Sequence[Expr]) -> tuple[list[Expr], Expr]:
    """The voxel that a tap reads, and whether it reads one rather than a zero."""
    axes = zip(output, taps, window.stride, window.dilation, window.before)
    voxel = [at * stride + tap * gap - before for at, tap, stride, gap, before in axes]
    if window.padding_mode == "zeros":
        return voxel, within(voxel, window.volume)
    return [extended(index(at), size, window.padding_mode) for at, size in zip(voxel, window.volume)], ALWAYS


class Columns(PackedFormat):
    """What is packed past the weights' last channel or column is 0."""

    def element(self, given: Array, group: Expr, column: Expr, channel: Expr, taps: Sequence[Expr]) -> Expr:
        _, filters, channels, *_ = self.weights.shape
        phase, filter_ = phase_and_filter(self.phases, filters, column)
        exists = tirx.all(channel < channels, column < filters * math.prod(axis.count for axis in self.phases))
        value = self.weight(given, (group, filter_, channel), phase, taps)
        return tirx.if_then_else(exists, value, tirx.const(0, self.dtype))

    def moved(self, element: Callable[[Array, Index], Expr]) -> Any:
        """The function in which a thread moves each element."""
        given = Array("weights", self.weights)
        packed = compute("packed", self.axes, lambda at: element(given, at))
        grid = Grid([given.stage, packed])
        grid.launch(packed)
        return grid.function()


def fetch_or_zero(array: Array, position: Position, exists: Expr, lane: Expr) -> Expr:
    """A lane moves along the channels, and the condition is the same for all, so that they are one vector load."""
    sample, channel, *voxel = position
    stored = array.load((sample, channel + lane, *voxel))
    return tirx.if_then_else(exists, stored, tirx.const(0, str(stored.ty.dtype)))


def read_padded(operands: Operands, position: Position) -> Expr:
    """One element for a thread: behind a guard where the padding is zeros, and else at a folded index."""
    return operands.read_padded(position, lanes_differ=operands.kernel.convolution.padding_mode == "zeros")


def with_prologue(operands: Operands, stored: Expr, position: Position, exists: Expr) -> Expr:
    """The value of what `fetch_or_zero` gave. The position's sample and channel must exist."""
    assert operands.source
    value = widen(stored, operands.source.view.dtype)
    if not operands.kernel.prologue:
        return value
    return let(operands.prepare(value, position), lambda own: tirx.Select(exists, own, operands.constant(0)))


def voxel_count(convolution: Convolution) -> int:
    return convolution.batch * math.prod(convolution.out_volume)
