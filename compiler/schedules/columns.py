"""A convolution's outputs as the columns of a product: one for each filter of a group, in each phase."""

from collections.abc import Sequence

from tvm import tirx

from ..ir.kernel import Kernel, Phases
from ..te_ops.operands import Position, destination
from ..te_ops.stages import Expr, index, unravel, within


def phase_and_filter(phases: Sequence[Phases], filters: int, column: Expr) -> tuple[list[Expr], Expr]:
    """A group's columns are its filters, for one phase after another."""
    *phase, filter_ = unravel(index(column), [*(axis.count for axis in phases), filters])
    return ([0, 0, 0], column) if all(axis.count == 1 for axis in phases) else (phase, filter_)


def column_count(kernel: Kernel) -> int:
    return kernel.phase_count * kernel.convolution.group_filters


def output_place(
    kernel: Kernel, sample: Expr, group: Expr, column: Expr, voxel: Sequence[Expr]
) -> tuple[Position, Expr]:
    """Where a column lands in the result, and whether it does. Any of the indices may be past its end."""
    convolution = kernel.convolution
    phase, filter_ = phase_and_filter(kernel.phases, convolution.group_filters, column)
    landed = destination(kernel, voxel, phase)
    exists = within([sample, column, *voxel], [convolution.batch, column_count(kernel), *convolution.out_volume])
    position = (sample, group * convolution.group_filters + filter_, *landed)
    return position, tirx.all(exists, within(landed, kernel.finished_volume))
