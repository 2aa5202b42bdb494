"""A pointwise layer and the depthwise one after it. A task expands the input of its box into a slab, in cache."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from ....ir.kernel import Kernel, item_bytes
from ....ir.sizes import is_open
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position
from ....te_ops.stages import TAPS, Expr, Index, opaque, within
from ...template import ceil_div, even_part, lanes_of
from ..estimate import FMA_LATENCY, FMAS_PER_CYCLE, Estimate, cache_lines, fits_registers, most_scalars, register_tile
from ..families import Sliding
from ..steps.expanded_slab import ExpandedSlab
from ..steps.prefetch import next_box
from ..steps.product import has_dots
from ..steps.result import Columns, Result
from ..steps.sliding import UnpaddedSum, most_rows
from ..steps.tap_pairs import paired_strip
from ..steps.tiling import BOXES, Tiling, box_axes, box_input, box_limits, box_sizes, box_voxel, direct_boxes

_MOST_PAIRED_ROWS = 8  # LLVM loads the slab far ahead of its use, and spills from a longer strip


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
        return knobs | {"vectors": range(1, 5), "paired": cls.pairings(kernel, target)}

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        candidates = []
        for paired in cls.pairings(kernel, target):
            columns, rows = (
                cls.vector_count(kernel, target, paired),
                most_rows(kernel.convolution.kernel[2], target, paired),
            )
            rows, widths = (min(rows, _MOST_PAIRED_ROWS), (1, 2)) if paired else (rows, range(min(columns, 2), 5))
            for box, vectors, most in itertools.product(cls.space(kernel, target)["box"], widths, (1, 2, 4, 16)):
                panels = even_part(ceil_div(columns, vectors), most)
                candidates.append(cls(box, even_part(box[2], rows), panels, vectors=vectors, paired=paired))
        # Halos cost more than a lack of tasks is priced at, so the cheapest of all may be a handful of whole volumes.
        enough = [own for own in candidates if own.estimate(kernel, target).has_enough_tasks(target.prices)]
        return cls.best(enough or candidates, kernel, target)

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return super().is_legal(kernel, target) and fits_registers(1, self.vectors * self.registers, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        assert kernel.source
        convolution, columns, boxes = kernel.convolution, self.columns(kernel, target), self._boxes(kernel)
        (extents, voxels), channels = self._slab(kernel, target), kernel.source.shape[1]
        places, held = math.prod(box_axes(convolution, boxes).values()), math.prod(extents)
        tasks, outputs = places * columns.parts, math.prod(axis.tile for axis in boxes)
        slabs, strips = tasks * self.panels, places * columns.count * outputs // self.rows
        source, steps = held * channels * item_bytes(kernel.source.dtype), channels >> _expands_by_dots(kernel, target)
        results = outputs * self.panels * self.registers * lanes_of(kernel, target) * item_bytes(kernel.dtype)
        task_bytes = 2 * source + (held * target.vector_bytes + 2 * results) * self.vectors
        ends = voxels * self.vectors * (2 + self.registers * len(kernel.prologue)) + 20
        spilled = max(0, task_bytes / target.l2_bytes - 0.9)
        slab = held // voxels * register_tile(voxels, self.vectors * self.registers, steps, ends)
        slab += Work(past_l2=4 * cache_lines(held * self.vectors, target) * spilled)
        taps, strip = self.multiplications(convolution), Work(register_tiles=40)
        if self.paired:
            strip += paired_strip(convolution, self.rows, boxes[2].stride, target)
        else:
            strip += Work(multiply_adds=taps * max(self.rows / FMAS_PER_CYCLE, FMA_LATENCY))
        task = Work(starts=500, awaited=source / target.l3_bytes_per_cycle)
        return Estimate(
            work=slabs * slab + strips * strip + tasks * task + self.surplus(kernel, target),
            tasks=tasks,
            multiply_adds=slabs * held * self.vectors * self.registers * steps + strips * self.rows * taps,
            accumulators=voxels * self.vectors * self.registers,
            inner_bytes=steps * self.vectors * self.registers * target.vector_bytes,
            task_bytes=task_bytes,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.source and kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), self.columns(kernel, target)
        boxes, volume = self._boxes(kernel), kernel.result.shape[2:]
        *column, lane = columns.axes.items()
        task = dict([*box_axes(convolution, boxes).items(), *column])
        weights = self.packed_format(kernel, target).placeholder()
        dots = _expands_by_dots(kernel, target)
        slab = ExpandedSlab(operands, boxes, task, columns, *self._slab(kernel, target), dots=dots, rounded=self.paired)

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.h, at.strip * self.rows + at.row]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = box_voxel(boxes, at, voxel(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        def read(at: Index) -> list[Expr]:
            return box_input(boxes, at, [axis.local(own, tap) for axis, own, tap in zip(boxes, voxel(at), at.on(TAPS))])

        outputs = {"d": self.box[0], "h": self.box[1], "strip": boxes[2].tile // self.rows, "row": self.rows}
        axes = dict([*task.items(), *outputs.items(), lane])
        total = UnpaddedSum(convolution, axes, boxes[2], read, slab, weights, self.paired)
        result = Result(operands, axes, total.value, locate, columns, summed=list(outputs), summed_at="h")

        nest = result.nest(weights)
        total.schedule_into(nest, result, "strip")
        nest.parallel(result.stage, list(task)[:-2])
        at = nest.variables(result.stage, ["sample", *BOXES, "group"])
        ahead = next_box(operands, boxes, at, kernel.source.shape[1]), result.next_box(boxes, at, convolution.filters)
        slab.schedule(nest, result.stage, ahead if self.ahead else ())
        nest.only_within(result.stage, "strip", lambda at: box_limits(boxes, at, voxel(at.but(row=0))))
        at = nest.variables(result.stage, list(axes)[:-2])
        nest.only_if(result.stage, "vector", opaque(columns.number(at) < columns.count))
        total.skip_padding(nest, result.stage, at)
        return result.function(nest)

    def columns(self, kernel: Kernel, target: CpuTarget) -> Columns:
        return replace(super().columns(kernel, target), vectors=self.vectors)

    def _boxes(self, kernel: Kernel) -> list[Tiling]:
        return direct_boxes(kernel, (*self.box[:2], ceil_div(self.box[2], self.rows) * self.rows))

    def _slab(self, kernel: Kernel, target: CpuTarget) -> tuple[list[int], int]:
        """Its extents, and the voxels of a register tile, which divide its width."""
        spans = ((axis.tile - 1) * axis.stride + axis.reach for axis in self._boxes(kernel))
        *outer, width = (
            own if is_open(size) else min(own, size) for own, size in zip(spans, kernel.convolution.volume)
        )
        voxels = even_part(width, most_scalars(self.vectors * self.registers, target))
        return [*outer, ceil_div(width, voxels) * voxels], voxels


def _expands_by_dots(kernel: Kernel, target: CpuTarget) -> bool:
    assert kernel.source
    return has_dots(kernel, target) and kernel.source.shape[1] % 2 == 0
