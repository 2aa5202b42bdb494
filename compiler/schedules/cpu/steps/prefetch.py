"""Fetching, during a product, the memory that a transform or a copy will want next.

Those wait on memory and the product does not, so a little is asked for in each of its iterations.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from ....ir.kernel import item_bytes
from ....ir.sizes import typical
from ....ir.view import View
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import Expr, Index, Stage, ravel, unravel
from ...nest import CACHE_LINE, Nest
from ...template import ceil_div
from .tiling import Tiling, box_axes, box_input

Loop = tuple[Stage, Mapping[str, int]]  # some of a stage's loops, and their extents


@dataclass(frozen=True)
class Rows:
    """`count` runs of `voxels` along the width, of `channels` each. `first` gives the start of one by its number."""

    parameter: Stage
    view: View
    count: int
    channels: int
    voxels: int
    first: Callable[[Expr], Position]
    gap: int = 1  # between the voxels


def prefetch_rows(nest: Nest, rows: Rows, outer: Sequence[Loop], inner: Loop, most: int = 4) -> bool:
    """An iteration of `outer` picks a row, or a few, and the iterations of `inner` go along it.

    If the `most` prefetches in each do not do, memory is the bound and the core may as well wait. Returns whether
    they did.
    """
    is_near = typical(rows.view.span) * item_bytes(rows.view.dtype) < 1 << 20
    if is_near or not rows.count or not (rows.view.is_channels_last or rows.channels == rows.view.strides[4] == 1):
        return False
    extents = {axis: size for _, loops in outer for axis, size in loops.items()}
    turn = ravel({a: v for stage, loops in outer for a, v in nest.variables(stage, list(loops)).items()}, extents)
    turns, steps = math.prod(extents.values()), math.prod(inner[1].values())
    together, turns_of_a_row = ceil_div(rows.count, turns), max(turns // rows.count, 1)
    each = ceil_div(rows.channels * rows.voxels, turns_of_a_row * steps)
    start = (turn % turns_of_a_row * steps + ravel(nest.variables(inner[0], list(inner[1])), inner[1])) * each
    lines = []
    for row in range(together):
        first = rows.view.offset(rows.first((turn // turns_of_a_row * together + row) % rows.count))
        for offset in range(0, each, CACHE_LINE // item_bytes(rows.view.dtype)):
            element, stride = start + offset, rows.gap * rows.view.strides[4]
            along = element if stride == rows.channels else element // rows.channels * stride + element % rows.channels
            lines.append((rows.parameter, first + along))
    if len(lines) <= most:
        nest.prefetch(inner[0], list(inner[1])[-1], lines, into_l1=False)
    return len(lines) <= most


def box_after(operands: Operands, boxes: Sequence[Tiling], at: Index) -> Index:
    axes = box_axes(operands.kernel.convolution, boxes)
    return at.but(**dict(zip(axes, unravel(ravel(at, axes) + 1, list(axes.values())))))


def next_box(operands: Operands, boxes: Sequence[Tiling], at: Index, channels: int | None = None) -> Rows:
    """The input of the box after `at`, for its group of channels unless more are given."""
    assert operands.source
    (deep, high, wide), box = boxes, box_after(operands, boxes, at)
    channels = channels or operands.kernel.convolution.group_channels

    def first(row: Expr) -> Position:
        return box.sample, at.group * channels, *box_input(boxes, box, (row // high.span, row % high.span, 0))

    source = operands.source
    return Rows(source.stage, source.view, deep.span * high.span, channels, wide.span, first, wide.gap)


def by_channel(rows: Rows) -> Rows:
    """In a planar tensor, each channel of a row is a run of its own."""
    if rows.view.is_channels_last:
        return rows

    def first(run: Expr) -> Position:
        sample, channel, *voxel = rows.first(run % rows.count)
        return sample, channel + run // rows.count, *voxel

    return replace(rows, count=rows.count * rows.channels, channels=1, first=first)
