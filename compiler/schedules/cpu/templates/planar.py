"""Direct convolution with the width in the lanes, for layers with too few channels to fill a vector."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....ir.sizes import is_open
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import TAPS, Expr, Index, at_most, reduce, within
from ...template import ceil_div, element_bytes, even_part, lanes_of
from ..estimate import Estimate, fits_registers, most_scalars, register_tile
from ..families import AlongWidth
from ..steps.panels import Panels, panels
from ..steps.result import Columns, Result
from ..steps.slabs import WidthSlab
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
    with_width_in_lanes,
)


@dataclass(frozen=True)
class Planar(AlongWidth):
    name = "planar"
    computes = Convolution

    box: tuple[int, ...]  # outputs of one task along D, H and W
    filters: int  # the register tile is `filters` output channels by `vectors` vectors along the width
    vectors: int

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        boxes = box_sizes(kernel.convolution, (1, 2, 4, 8), (1, 2, 4, 8, 16, 32), (64, 128, 512), width_in_lanes=True)
        return {"box": boxes, "filters": range(1, 13), "vectors": range(1, 9)}

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.filters, self.vectors, target) and self.box[2] <= kernel.convolution.out_volume[2]

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        boxes = cls.space(kernel, target)["box"]
        candidates = [cls(box, *tile) for box, tile in itertools.product(boxes, register_tiles(kernel, target))]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        convolution, strips = kernel.convolution, Strips.of(self.box[2], self.vectors, kernel, target)
        boxes, columns = self._boxes(kernel), scalar_columns(kernel, self.filters)
        tasks = math.prod(box_axes(convolution, boxes).values()) * convolution.groups
        depth = convolution.group_channels * math.prod(convolution.kernel)
        tiles = self.box[0] * self.box[1] * strips.count * columns.panels
        product = tiles * strips.register_tile(self.filters, depth)
        slab = slab_voxels(boxes) * convolution.group_channels * element_bytes(kernel)
        around = Work(
            copies=slab / target.l3_bytes_per_cycle,
            starts=10 * boxes[0].span * boxes[1].span + 200,
            past_l2=0.2 * product.product * max(0, slab / target.l2_bytes - 0.5),
        )
        accumulators = self.filters * strips.vectors
        return Estimate(
            work=tasks * (product + around),
            tasks=tasks,
            multiply_adds=tasks * tiles * accumulators * depth,
            accumulators=accumulators,
            inner_bytes=slab / (boxes[0].span * boxes[1].span) * math.prod(convolution.kernel[:2]),
            task_bytes=slab,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        assert kernel.result
        convolution, operands, columns = kernel.convolution, Operands(kernel), scalar_columns(kernel, self.filters)
        boxes, volume = self._boxes(kernel), kernel.result.shape[2:]
        strips = Strips.of(self.box[2], self.vectors, kernel, target)
        task = {**box_axes(convolution, boxes), "group": convolution.groups}
        weights = self.packed_format(kernel, target).placeholder()

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.h, strips.position(at)]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, voxel(at)), columns.phase(column(at)))
            return (at.sample, columns.channel(column(at)), *landed), exists(kernel, landed, volume)

        slab = WidthSlab(operands, boxes, task, strips.lanes)
        axes = {**task, "d": self.box[0], "h": self.box[1], "panel": columns.panels, "strip": strips.count}
        axes |= {"filter": self.filters, "vector": strips.vectors, "lane": strips.lanes}
        over = sum_axes(convolution)
        total = reduce("total", axes, over, lambda at: slab(at, voxel(at), at.on(TAPS)) * weights(column(at)))
        result = Result(operands, axes, total, locate)

        nest = result.nest(weights)
        nest.arrange(result.stage, unrolled=["filter", "vector"])
        nest.compute_at(total, result.stage, "strip")
        nest.arrange(total, ["channel", "tap_d", "tap_h"], ["tap_w", "filter", "vector"])
        nest.zero_before(total, "channel")
        nest.compute_at(slab.stage, result.stage, "group")
        slab.schedule(nest)
        nest.parallel(result.stage, list(task))
        nest.only_within(result.stage, "strip", lambda at: box_limits(boxes, at, voxel(at.but(vector=0, lane=0))))
        slab.skip_the_excess(nest, boxes, nest.variables(result.stage, BOXES), strips.vectors * strips.lanes)
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return panels(kernel, scalar_columns(kernel, self.filters), sum_axes(kernel.convolution))

    def _boxes(self, kernel: Kernel) -> list[Tiling]:
        return with_width_in_lanes(direct_boxes(kernel, self.box))


@dataclass(frozen=True)
class Strips:
    """A row of a box, in register tiles. The last one overlaps the one before it."""

    width: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, width: int, vectors: int, kernel: Kernel, target: CpuTarget) -> Self:
        lanes = min(lanes_of(kernel, target), width)
        return cls(width, min(vectors, width // lanes), lanes)

    @property
    def count(self) -> int:
        return ceil_div(self.width, self.vectors * self.lanes)

    def position(self, at: Index) -> Expr:
        length = self.vectors * self.lanes
        return at_most(at.strip * length, self.width - length) + at.vector * self.lanes + at.lane

    def register_tile(self, filters: int, depth: int) -> Work:
        aligned = register_tile(filters, self.vectors, depth, 2 * filters * self.vectors + 10)
        # Most of the vector loads are unaligned, and cost double where they cross a cache line.
        loading = (0.5 * filters + 0.8 * self.vectors) * depth
        return aligned + Work(max(0, loading - aligned.multiply_adds - aligned.loads))


def register_tiles(kernel: Kernel, target: CpuTarget) -> list[tuple[int, int]]:
    filters = kernel.convolution.group_filters * kernel.phase_count
    return [(even_part(filters, min(most_scalars(vectors, target), 12)), vectors) for vectors in range(1, 8)]


def scalar_columns(kernel: Kernel, filters: int) -> Columns:
    """Columns of one lane, `filters` to a panel, all in one part."""
    convolution = kernel.convolution
    panels = ceil_div(convolution.group_filters * kernel.phase_count, filters)
    return Columns(kernel.phase_counts, convolution.groups, convolution.group_filters, 1, filters, panels)


def column(at: Index) -> Index:
    return at.but(part=0, run=0, vector=at.filter, lane=0)


def exists(kernel: Kernel, voxel: Sequence[Expr], volume: Sequence[int]) -> Expr:
    """Along the width of a fixed size, only a phase can fall outside, and its stores are scalar anyway."""
    checked = 3 if kernel.phases[2].count > 1 or is_open((volume[2], kernel.convolution.out_volume[2])) else 2
    return within(voxel[:checked], volume[:checked])
