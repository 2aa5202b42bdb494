"""Depthwise and grouped convolution: each lane is an output channel with a few input channels of its own."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....prices import NOMINAL, Work
from ....target import CpuTarget
from ....te_ops.dots import zipped
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, Axes, Element, Expr, Index, within
from ...template import ceil_div, even_part
from ..estimate import FMA_LATENCY, Estimate, cache_lines
from ..families import Sliding
from ..steps.prefetch import next_box, prefetch_rows
from ..steps.result import Result
from ..steps.slabs import ChannelSlab, GroupSlab, Place, as_named
from ..steps.sliding import SlidingSum, most_rows
from ..steps.tap_pairs import pair_axes, paired_strip, rows_of_pair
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

_MOST_PREFETCHES = 4  # for each register of a vector, in a row of taps
_MOST_SHUFFLED = 16  # channels of a group, whose loop is unrolled


@dataclass(frozen=True)
class Depthwise(Sliding):
    """A box has D, H and W, whose width is rounded up to whole strips."""

    name = "depthwise"

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.convolution, (1, 2, 4, 8, 16), (1, 2, 4, 8, 16), (8, 16, 32, 64))
        knobs = {"box": boxes, "rows": range(1, 15), "panels": (1, 2, 4, 8, 16), "ahead": (True, False)}
        return knobs | {"paired": cls.pairings(kernel, target)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        candidates = []
        for box, paired in itertools.product(cls.space(kernel, target)["box"], cls.pairings(kernel, target)):
            rows = even_part(box[2], most_rows(kernel.convolution.kernel[2], target, paired))
            # A vector of pairs takes whole cache lines of the source, so a task need not have them all.
            panels = (
                even_part(cls.vector_count(kernel, target, paired), most) for most in (16, 2, 1)[: 1 + 2 * paired]
            )
            candidates += [cls(box, rows, count, paired=paired) for count in panels]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, columns = kernel.convolution, self.columns(kernel, target)
        boxes = direct_boxes(kernel, self._whole_box)
        tasks = math.prod(box_axes(convolution, boxes).values()) * columns.parts
        slab = slab_voxels(boxes) * convolution.group_channels
        outputs = math.prod(self._whole_box)
        multiply_adds = outputs * self.multiplications(convolution)
        work = Work(copies=5 * cache_lines(slab, target), starts=50)
        if self.paired:
            work += outputs // self.rows * paired_strip(convolution, self.rows, boxes[2].local(1, 0), target)
        else:
            work += Work(multiply_adds * max(0.5, (FMA_LATENCY + 0.5) / self.rows))
            work += Work(past_l1=0.2 * work.at(NOMINAL) * (slab * target.vector_bytes > 0.75 * target.l1_bytes))
        held = slab * target.vector_bytes * self.panels
        if not target.prefetch_hides_l3:  # the second cache must also hold the next box, and the results of both
            work += Work(past_l2=work.at(NOMINAL) * max(0, held / convolution.group_filters / target.l2_bytes - 0.35))
        return Estimate(
            work=tasks * self.panels * work + self.surplus(kernel, target) + self.fetching(kernel, target, boxes),
            tasks=tasks,
            multiply_adds=tasks * self.panels * multiply_adds,
            accumulators=self.rows * self.registers,
            inner_bytes=slab * target.vector_bytes,
            task_bytes=held,
        )

    @property
    def _whole_box(self) -> tuple[int, ...]:
        return (*self.box[:2], ceil_div(self.box[2], self.rows) * self.rows)

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self.columns(kernel, target)
        boxes, volume = direct_boxes(kernel, self._whole_box), kernel.result.shape[2:]
        *column, lane = columns.axes.items()
        task = dict([*box_axes(convolution, boxes).items(), *column])
        weights = self.packed_format(kernel, target).placeholder()

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.h, at.strip * self.rows + at.row]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, voxel(at)), columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        def read(at: Index) -> Expr:
            return slab(at, voxel(at), at.on(TAPS))

        def pairs(at: Index) -> Expr:
            return zipped(*map(read, rows_of_pair(at, *convolution.kernel[:2])))

        strips, plane = {"strip": boxes[2].tile // self.rows}, {"d": self.box[0], "h": self.box[1]}
        # A strip of pairs goes down the height, since the rows of taps of a whole width may overflow the first cache.
        around = strips | plane if self.paired else plane | strips
        axes = dict([*task.items(), *around.items(), ("row", self.rows), lane])
        if self.paired:
            slab = ChannelSlab(operands, boxes, task, dict([lane]), columns.filter, rounded=True)
            total = SlidingSum(axes, pair_axes(convolution), boxes[2], pairs, weights)
        else:
            slab = lane_slab(operands, boxes, task, columns.lanes, columns.filter)
            total = SlidingSum(axes, sum_axes(convolution), boxes[2], read, lambda at: weights(at, run=0))
        _, middle, innermost = around
        result = Result(operands, axes, total.value, locate, columns, summed=[*around, "row"], summed_at=middle)

        nest = result.nest(weights)
        total.schedule_into(nest, result, innermost)
        nest.compute_at(slab.stage, result.stage, "vector")
        slab.schedule(nest)
        nest.parallel(result.stage, list(task)[:-2])
        nest.only_within(result.stage, innermost, lambda at: box_limits(boxes, at, voxel(at.but(row=0))))
        slab.skip_the_excess(nest, boxes, nest.variables(result.stage, BOXES), self.rows)

        # A pass over one vector of channels would wait for a line of memory at every voxel.
        at = nest.variables(result.stage, list(task)[:-3])
        turns = {axis: axes[axis] for axis in ("part", "panel", *around)}
        ahead = next_box(operands, boxes, at, convolution.channels), result.next_box(boxes, at, convolution.filters)
        for rows in ahead if self.ahead else ():
            prefetch_rows(
                nest, rows, [(result.stage, turns)], (total.stage, total.rolled), _MOST_PREFETCHES * self.registers
            )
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
