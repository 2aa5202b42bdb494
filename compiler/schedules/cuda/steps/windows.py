"""The formulas that the templates for convolutions share."""

import math
from collections.abc import Sequence

from tvm import tirx

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....te_ops.functions import let, widen
from ....te_ops.operands import Array, Operands, Position, destination
from ....te_ops.stages import Expr, index, unravel, within

TAPS = ("tap_d", "tap_h", "tap_w")


def input_voxel(window: Convolution, output: Sequence[Expr], taps: Sequence[Expr]) -> list[Expr]:
    axes = zip(output, taps, window.stride, window.dilation, window.before)
    return [at * stride + tap * gap - before for at, tap, stride, gap, before in axes]


def phase_and_filter(kernel: Kernel, column: Expr) -> tuple[list[Expr], Expr]:
    """A group's columns are its filters, for one phase after another."""
    *phase, filter_ = unravel(
        index(column), [*(axis.count for axis in kernel.phases), kernel.convolution.group_filters]
    )
    return ([0, 0, 0], column) if kernel.phase_count == 1 else (phase, filter_)


def column_count(kernel: Kernel) -> int:
    return kernel.phase_count * kernel.convolution.group_filters


def output_place(
    kernel: Kernel, sample: Expr, group: Expr, column: Expr, voxel: Sequence[Expr]
) -> tuple[Position, Expr]:
    """Where a column lands in the result, and whether it does. Any of the indices may be past its end."""
    assert kernel.result
    convolution, (phase, filter_) = kernel.convolution, phase_and_filter(kernel, column)
    landed = destination(kernel, voxel, phase)
    exists = within([sample, column, *voxel], [convolution.batch, column_count(kernel), *convolution.out_volume])
    position = (sample, group * convolution.group_filters + filter_, *landed)
    return position, tirx.all(exists, within(landed, kernel.result.shape[2:]))


def fetch_or_zero(array: Array, position: Position, exists: Expr, lane: Expr) -> Expr:
    """A lane moves along the channels, and the condition is the same for all, so that they are one vector load."""
    sample, channel, *voxel = position
    stored = array.load((sample, channel + lane, *voxel))
    return tirx.if_then_else(exists, stored, tirx.const(0, str(stored.ty.dtype)))


def with_prologue(operands: Operands, stored: Expr, position: Position, exists: Expr) -> Expr:
    """The value of what `fetch_or_zero` gave. The position's sample and channel must exist."""
    value = widen(stored, operands.kernel.dtype)
    if not operands.kernel.prologue:
        return value
    return let(operands._before(value, position), lambda own: tirx.Select(exists, own, operands.constant(0)))


def voxel_count(convolution: Convolution) -> int:
    return convolution.batch * math.prod(convolution.out_volume)
