"""Depthwise and grouped convolution: each lane is an output channel with a few input channels of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....prices import NOMINAL, Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, Axes, Element, Expr, Index, within
from ...template import ceil_div, even_part
from ..estimate import FMA_LATENCY, Estimate, cache_lines
from ..families import Sliding
from ..steps.prefetch import next_box, prefetch_rows
from ..steps.result import Result
from ..steps.slabs import ChannelSlab, GroupSlab, Place, as_named
from ..steps.sliding import SlidingSum, most_rows
from ..steps.tiling import (
    BOXES,
    Tiling,
    box_axes,
    box_limits,
    box_sizes,
    box_voxel,
    direct_boxes,
    slab_voxels,
    sum_axes,
)

_MOST_SHUFFLED = 16  # channels of a group, whose loop is unrolled


@dataclass(frozen=True)
class Depthwise(Sliding):
    """A box has D, H and W, whose width is rounded up to whole strips."""

    name = "depthwise"

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.convolution, (1, 2, 4, 8, 16), (1, 2, 4, 8, 16), (8, 16, 32, 64))
        return {"box": boxes, "rows": range(1, 15), "panels": (1, 2, 4, 8, 16), "ahead": (True, False)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        convolution = kernel.convolution
        columns = cls.columns(kernel, target).count
        boxes, rows = cls.space(kernel, target)["box"], most_rows(convolution.kernel[2], target)
        candidates = [cls(box, even_part(box[2], rows), even_part(columns, 16)) for box in boxes]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, columns = kernel.convolution, self.columns(kernel, target, self.panels)
        boxes = direct_boxes(kernel, self._whole_box)
        tasks = math.prod(box_axes(convolution, boxes).values()) * columns.parts
        slab = slab_voxels(boxes) * convolution.group_channels
        multiply_adds = math.prod(self._whole_box) * math.prod(convolution.weight_shape[1:])
        sums = multiply_adds * max(0.5, (FMA_LATENCY + 0.5) / self.rows)
        work = Work(sums, copies=5 * cache_lines(slab, target), starts=50)
        work += Work(past_l1=0.2 * work.at(NOMINAL) * (slab * target.vector_bytes > 0.75 * target.l1_bytes))
        held = slab * target.vector_bytes * self.panels
        if not target.prefetch_hides_l3:  # the second cache must also hold the next box, and the results of both
            work += Work(past_l2=work.at(NOMINAL) * max(0, held / convolution.group_filters / target.l2_bytes - 0.35))
        return Estimate(
            work=tasks * self.panels * work,
            tasks=tasks,
            multiply_adds=tasks * self.panels * multiply_adds,
            accumulators=self.rows,
            inner_bytes=slab * target.vector_bytes,
            task_bytes=held,
        )

    @property
    def _whole_box(self) -> tuple[int, ...]:
        return (*self.box[:2], ceil_div(self.box[2], self.rows) * self.rows)

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self.columns(kernel, target, self.panels)
        boxes, volume = direct_boxes(kernel, self._whole_box), kernel.result.shape[2:]
        *column, lane = columns.axes.items()
        task = dict([*box_axes(convolution, boxes).items(), *column])
        weights = self.packed_format(kernel, target).placeholder()

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.h, at.strip * self.rows + at.row]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, voxel(at)), columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        slab = lane_slab(operands, boxes, task, columns.lanes, columns.filter)
        voxels = {"d": self.box[0], "h": self.box[1], "strip": boxes[2].tile // self.rows, "row": self.rows}
        axes = dict([*task.items(), *voxels.items(), lane])
        factors = (lambda at: slab(at, voxel(at), at.on(TAPS))), (lambda at: weights(at, run=0))
        total = SlidingSum(axes, sum_axes(convolution), boxes[2], *factors)
        result = Result(operands, axes, total.stage, locate, columns, summed=list(voxels), summed_at="h")

        nest = result.nest(weights)
        total.schedule_into(nest, result, "strip")
        nest.compute_at(slab.stage, result.stage, "vector")
        slab.schedule(nest)
        nest.parallel(result.stage, list(task)[:-2])
        nest.only_within(result.stage, "strip", lambda at: box_limits(boxes, at, voxel(at.but(row=0))))
        slab.skip_the_excess(nest, boxes, nest.variables(result.stage, BOXES), self.rows)

        # A pass over one vector of channels would wait for a line of memory at every voxel.
        at = nest.variables(result.stage, list(task)[:-3])
        turns = {axis: axes[axis] for axis in ("part", "panel", "d", "h", "strip")}
        ahead = next_box(operands, boxes, at, convolution.channels), result.next_box(boxes, at, convolution.filters)
        for rows in ahead if self.ahead else ():
            prefetch_rows(nest, rows, [(result.stage, turns)], (total.stage, total.rolled))
        return result.function(nest)


def lane_slab(
    operands: Operands,
    boxes: Sequence[Tiling],
    task: Axes,
    lanes: int,
    filter_: Element,
    place: Place = as_named,
) -> ChannelSlab:
    """Each lane holds, in turn, the input channels of its own filter."""
    convolution = operands.kernel.convolution

    def channel(at: Index) -> Expr:
        return filter_(at) // convolution.group_filters * convolution.group_channels + at.channel

    assert operands.kernel.source
    holds_groups = lanes % convolution.group_filters == 0 and convolution.group_channels <= _MOST_SHUFFLED
    is_plain = convolution.group_channels == convolution.group_filters == 1
    if holds_groups and operands.kernel.source.is_channels_last and not is_plain:
        return GroupSlab(operands, boxes, task, lanes, lambda at: channel(at.but(lane=0, channel=0)), place)
    return ChannelSlab(operands, boxes, task, {"channel": convolution.group_channels, "lane": lanes}, channel, place)
