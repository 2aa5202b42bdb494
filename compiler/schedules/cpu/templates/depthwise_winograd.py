"""Depthwise convolution by Winograd's algorithm along the depth, which repays a large kernel.

Filling the slab transforms it. Each of its points is then a plain sum over the other two axes.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....prices import Work
from ....target import CpuTarget
from ....te_ops import toom_cook
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import Axes, Expr, Index, compute, within
from ...template import ceil_div, even_part
from ..estimate import FMA_LATENCY, Estimate, cache_lines
from ..families import Sliding
from ..steps.panels import Panels, panels
from ..steps.prefetch import next_box, prefetch_rows
from ..steps.result import Result
from ..steps.slabs import ChannelSlab
from ..steps.sliding import SlidingSum, most_rows
from ..steps.tiling import BOXES, Tiling, box_axes, box_limits, box_sizes, box_voxel, direct_boxes, winograd_tilings
from ..steps.transform import algorithms, along, tile_choices, winograd_refusal

_FEWEST_CHANNELS = 8  # fewer are likely a filter on raw intensities, whose large mean a transform would amplify


@dataclass(frozen=True)
class DepthwiseWinograd(Sliding):
    """A box is one tile deep, and its width is rounded up to whole strips."""

    name = "depthwise_winograd"
    is_direct = False

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        if kernel.convolution.group_channels > 1 or kernel.convolution.group_filters > 1:
            return "a group has several channels"
        return winograd_refusal(kernel) or (None if tile_choices(kernel.convolution, 1) else "it transforms the depth")

    @classmethod
    def suits(cls, kernel: Kernel, target: CpuTarget) -> bool:
        """Under a stride, the slab costs more than the sums."""
        return kernel.convolution.groups >= _FEWEST_CHANNELS and max(kernel.convolution.stride) == 1

    @classmethod
    def pairings(cls, kernel: Kernel, target: CpuTarget) -> tuple[bool, ...]:
        """The transforms would amplify the rounding of its factors."""
        return (False,)

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        planes = box_sizes(kernel.convolution, (1,), (4, 8, 16, 32), (16, 32, 64))
        boxes = [(*tile, *plane[1:]) for tile in tile_choices(kernel.convolution, 1) for plane in planes]
        return {"box": boxes, "rows": range(1, 15), "panels": (1, 2, 4, 8, 16), "ahead": (True, False)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        columns, most = cls.vector_count(kernel, target), most_rows(kernel.convolution.kernel[2], target)
        choices = itertools.product(cls.space(kernel, target)["box"], (2, 4, 16))
        candidates = (cls(box, even_part(box[2], most), even_part(columns, own)) for box, own in choices)
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, (deep, high, wide) = kernel.convolution, self._boxes(kernel)
        parts = self.columns(kernel, target).parts
        tasks = math.prod(box_axes(convolution, (deep, high, wide)).values()) * parts
        points = self._algorithm(kernel).points
        slab, products = points * high.span * wide.span, points * high.tile * wide.tile
        multiply_adds = products * high.taps * wide.taps
        sums = multiply_adds * max(0.5, (FMA_LATENCY + 0.5) / self.rows)
        work = Work(sums, copies=9 * cache_lines(slab, target), inverse=4 * products, starts=50)
        held = slab * target.vector_bytes * self.panels
        return Estimate(
            work=tasks * self.panels * work + self.fetching(kernel, target, (deep, high, wide)),
            tasks=tasks,
            multiply_adds=tasks * self.panels * multiply_adds,
            accumulators=self.rows,
            inner_bytes=slab * target.vector_bytes,
            task_bytes=held,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self.columns(kernel, target)
        boxes, algorithm, volume = self._boxes(kernel), self._algorithm(kernel), kernel.result.shape[2:]
        *column, lane = columns.axes.items()
        task = dict([*box_axes(convolution, boxes).items(), *column])
        weights = self.packed_format(kernel, target).placeholder()

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.h, at.strip * self.rows + at.row]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, voxel(at)), columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        def transformed(at: Index) -> Expr:
            return slab(at, voxel(at.but(d=0)), (at.d, at.tap_h, at.tap_w))

        slab = ChannelSlab(operands, boxes, task, dict([lane]), columns.filter, matrices={"d": algorithm.inputs})
        strips = {"strip": boxes[2].tile // self.rows, "h": self.box[1]}
        axes = dict([*task.items(), *strips.items(), ("d", algorithm.points), ("row", self.rows), lane])
        total = SlidingSum(axes, _taps(kernel), boxes[2], transformed, lambda at: weights(at, run=0))
        products = compute("products", axes, total.stage)
        value, summed = along("d", algorithm.outputs, products), [*strips, "d", "row"]
        result = Result(operands, {**axes, "d": self.box[0]}, value, locate, columns, summed, "h", may_spread=True)

        nest = result.nest(weights)
        nest.arrange(result.stage, ["row"], ["d"])
        result.sum_statistics(nest)
        nest.compute_at(products, result.stage, "h")
        nest.arrange(products, ["d"], ["row"])
        nest.compute_at(total.stage, products, "d")
        total.schedule(nest)
        nest.compute_at(slab.stage, result.stage, "vector")
        slab.schedule(nest)
        nest.parallel(result.stage, list(task)[:-2])
        nest.only_within(result.stage, "h", lambda at: box_limits(boxes, at, voxel(at.but(d=0, row=0))))
        slab.skip_the_excess(nest, boxes, nest.variables(result.stage, BOXES), self.rows)

        at = nest.variables(result.stage, list(task)[:-3])
        outer = {axis: axes[axis] for axis in ("part", "panel", *strips)}
        ahead = next_box(operands, boxes, at, convolution.channels), result.next_box(boxes, at, convolution.filters)
        for rows in ahead if self.ahead else ():
            prefetch_rows(
                nest, rows, [(result.stage, outer), (products, {"d": axes["d"]})], (total.stage, total.rolled)
            )
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        columns = self.columns(kernel, target)
        return panels(kernel, columns, _taps(kernel), {"d": self._algorithm(kernel).weights})

    def _boxes(self, kernel: Kernel) -> list[Tiling]:
        box = (*self.box[:2], ceil_div(self.box[2], self.rows) * self.rows)
        return [winograd_tilings(kernel, box, transformed=1)[0], *direct_boxes(kernel, box)[1:]]

    def _algorithm(self, kernel: Kernel) -> toom_cook.Algorithm:
        return algorithms(self._boxes(kernel)[:1])["d"]


def _taps(kernel: Kernel) -> Axes:
    return {"channel": 1, "tap_h": kernel.convolution.kernel[1], "tap_w": kernel.convolution.kernel[2]}
