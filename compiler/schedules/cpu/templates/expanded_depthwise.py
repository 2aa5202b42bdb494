"""A pointwise layer and the depthwise one after it. A task expands the input of its box into a slab, in cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.sizes import is_open
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import TAPS, Expr, Index, opaque, within
from ...template import ceil_div, element_bytes, even_part, lanes_of
from ..estimate import FMA_LATENCY, FMAS_PER_CYCLE, Estimate, cache_lines, most_scalars, register_tile
from ..families import Sliding
from ..steps.expanded_slab import ExpandedSlab
from ..steps.panels import Panels, panels
from ..steps.prefetch import next_box
from ..steps.result import Columns, Result
from ..steps.sliding import SlidingSum, most_rows
from ..steps.tiling import BOXES, Tiling, box_axes, box_input, box_limits, box_sizes, box_voxel, direct_boxes, sum_axes


@dataclass(frozen=True)
class ExpandedDepthwise(Sliding):
    """A box's width is rounded up to whole strips. A slab holds one panel."""

    name = "expanded_depthwise"
    expands = True

    vectors: int = 2  # of channels in a panel

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        convolution = kernel.convolution
        is_plain = convolution.group_channels == convolution.group_filters == max(convolution.dilation) == 1
        is_plain &= convolution.padding_mode == "zeros" and kernel.phases == Kernel.phases
        return None if is_plain else "it is not a plain depthwise layer"

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.convolution, (1, 2, 4, 8, 16), (2, 4, 8, 16), (8, 16, 32, 64))
        knobs = {"box": boxes, "rows": range(1, 15), "panels": (1, 2, 4, 8, 16), "ahead": (True, False)}
        return knobs | {"vectors": range(1, 5)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        columns, rows = cls.columns(kernel, target).count, most_rows(kernel.convolution.kernel[2], target)
        choices = itertools.product(cls.space(kernel, target)["box"], range(min(columns, 2), 5), (1, 2, 4, 16))
        candidates = [
            cls(box, even_part(box[2], rows), even_part(ceil_div(columns, vectors), most), vectors=vectors)
            for box, vectors, most in choices
        ]
        # Halos cost more than a lack of tasks is priced at, so the cheapest of all may be a handful of whole volumes.
        enough = [own for own in candidates if own.estimate(kernel, target).has_enough_tasks(target.prices)]
        return cls.best(enough or candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        assert kernel.source
        convolution, columns, boxes = kernel.convolution, self._columns(kernel, target), self._boxes(kernel)
        (extents, voxels), channels = self._slab(kernel, target), kernel.source.shape[1]
        places, held = math.prod(box_axes(convolution, boxes).values()), math.prod(extents)
        tasks, outputs = places * columns.parts, math.prod(axis.tile for axis in boxes)
        slabs, strips = tasks * self.panels, places * columns.count * outputs // self.rows
        source, taps = held * channels * element_bytes(kernel), math.prod(convolution.kernel)
        task_bytes = 2 * source + (held + 2 * outputs * self.panels) * self.vectors * target.vector_bytes
        ends = voxels * self.vectors * (2 + len(kernel.prologue)) + 20
        spilled = max(0, task_bytes / target.l2_bytes - 0.9)
        slab = held // voxels * register_tile(voxels, self.vectors, channels, ends)
        slab += Work(past_l2=4 * cache_lines(held * self.vectors, target) * spilled)
        strip = Work(multiply_adds=taps * max(self.rows / FMAS_PER_CYCLE, FMA_LATENCY), register_tiles=40)
        task = Work(starts=500, awaited=source / target.l3_bytes_per_cycle)
        return Estimate(
            work=slabs * slab + strips * strip + tasks * task,
            tasks=tasks,
            multiply_adds=slabs * held * self.vectors * channels + strips * self.rows * taps,
            accumulators=voxels * self.vectors,
            inner_bytes=channels * self.vectors * target.vector_bytes,
            task_bytes=task_bytes,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source and kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self._columns(kernel, target)
        boxes, volume = self._boxes(kernel), kernel.result.shape[2:]
        *column, lane = columns.axes.items()
        task = dict([*box_axes(convolution, boxes).items(), *column])
        weights = self.packed_format(kernel, target).placeholder()
        slab = ExpandedSlab(operands, boxes, task, columns, *self._slab(kernel, target))

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.h, at.strip * self.rows + at.get("row", 0)]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = box_voxel(boxes, at, voxel(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        def read(at: Index) -> list[Expr]:
            taps = (at.tap_d, at.tap_h, at.get("tap_w", 0))
            return box_input(boxes, at, [axis.local(own, tap) for axis, own, tap in zip(boxes, voxel(at), taps)])

        outputs = {"d": self.box[0], "h": self.box[1], "strip": boxes[2].tile // self.rows, "row": self.rows}
        axes, taps = dict([*task.items(), *outputs.items(), lane]), dict(zip(TAPS, convolution.kernel))
        total = SlidingSum(
            axes, taps, boxes[2], lambda at: slab(at, read(at)), lambda at: weights(at, run=0, channel=0)
        )
        result = Result(operands, axes, total.stage, locate, columns, summed=list(outputs), summed_at="h")

        nest = result.nest(weights)
        total.schedule_into(nest, result, "strip")
        nest.parallel(result.stage, list(task)[:-2])
        at = nest.variables(result.stage, ["sample", *BOXES, "group"])
        ahead = next_box(operands, boxes, at, kernel.source.shape[1]), result.next_box(boxes, at, convolution.filters)
        slab.schedule(nest, result.stage, ahead if self.ahead else ())
        nest.only_within(result.stage, "strip", lambda at: box_limits(boxes, at, voxel(at.but(row=0))))
        at = Index(nest.variables(result.stage, list(axes)[:-2]) | nest.variables(total.stage, TAPS[:2]))
        nest.only_if(result.stage, "vector", opaque(columns.number(at) < columns.count))
        nest.only_if(total.stage, "tap_h", within(read(at)[:2], convolution.volume[:2]))
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return panels(kernel, self._columns(kernel, target), sum_axes(kernel.convolution))

    def _columns(self, kernel: Kernel, target: CpuTarget) -> Columns:
        filters = kernel.convolution.filters
        return Columns(kernel.phase_counts, 1, filters, lanes_of(kernel, target), self.vectors, self.panels)

    def _boxes(self, kernel: Kernel) -> list[Tiling]:
        return direct_boxes(kernel, (*self.box[:2], ceil_div(self.box[2], self.rows) * self.rows))

    def _slab(self, kernel: Kernel, target: CpuTarget) -> tuple[list[int], int]:
        """Its extents, and the voxels of a register tile, which divide its width."""
        spans = ((axis.tile - 1) * axis.stride + axis.reach for axis in self._boxes(kernel))
        *outer, width = (
            own if is_open(size) else min(own, size) for own, size in zip(spans, kernel.convolution.volume)
        )
        voxels = even_part(width, most_scalars(self.vectors, target))
        return [*outer, ceil_div(width, voxels) * voxels], voxels
