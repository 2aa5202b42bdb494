"""Winograd convolution an axis at a time, for large volumes with few channels, where the transforms cost most.

A task is a box of tiles, one tile deep. Its depth is transformed first, then the height of one such plane, and then the
width of one such row, whose products are transformed back at once. So neighbouring tiles share the first two passes
over their halos, each pass walks memory in order, and what the product reads and writes stays in the first cache.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from ....ir.kernel import Kernel
from ....ir.operators import Convolution
from ....prices import Work
from ....target import CpuTarget
from ....te_ops.operands import Operands, Position, destination
from ....te_ops.stages import VOXEL, Expr, Index, compute, within
from ...template import ceil_div, even_part
from ..estimate import Estimate, fits_registers, most_scalars, vector_counts
from ..families import Transforming
from ..steps.panels import Panels
from ..steps.prefetch import next_box
from ..steps.product import PRODUCT_SPACE, Product, ProductKnobs, prefetched_bytes_per_cycle
from ..steps.result import Result, filter_vectors
from ..steps.tiling import Tiling, box_axes, box_input, box_limits, box_voxel, tilings, winograd_tilings
from ..steps.transform import along, tiles_for, winograd_refusal
from ..steps.winograd_tiles import Plan


@dataclass(frozen=True)
class NestedWinograd(Transforming, ProductKnobs):
    name = "nested_winograd"
    computes = Convolution
    gathers_statistics = True
    pools = True

    tile: tuple[int, ...]  # outputs of one tile along D, H and W
    rows: int  # the register tile is `rows` tiles along the width by `vectors` vectors of filters
    vectors: int
    strips: int  # register tiles along the height of a box, which share one reading of the weights

    @classmethod
    def objection(cls, kernel: Kernel, target: CpuTarget) -> str | None:
        return winograd_refusal(kernel) or (None if _tiles(kernel) else "it transforms along all three axes")

    @classmethod
    def space(cls, kernel: Kernel, target: CpuTarget) -> dict[str, Sequence[Any]]:
        registers = {"rows": range(1, 15), "vectors": range(1, 5)}
        return {"tile": _tiles(kernel), **registers, "strips": range(1, 9), **PRODUCT_SPACE}

    def is_legal(self, kernel: Kernel, target: CpuTarget) -> bool:
        return fits_registers(self.rows, self.vectors, target)

    @classmethod
    def default(cls, kernel: Kernel, target: CpuTarget) -> Self:
        candidates = []
        for tile, vectors in itertools.product(_tiles(kernel), vector_counts(filter_vectors(kernel, target))):
            _, high, wide = (axis.count for axis in tilings(kernel.convolution, tile))
            rows = even_part(wide, min(most_scalars(vectors, target), 14))
            candidates += [cls(tile, rows, vectors, even_part(high, most)) for most in (1, 2, 3, 4, 6, 8)]
        return cls.best(candidates, kernel, target)

    def estimate(self, kernel: Kernel, target: CpuTarget) -> Estimate:
        plan, boxes, size = self._plan(kernel, target), self._boxes(kernel), target.vector_bytes
        (deep, high, wide), groups = plan.points.values(), plan.columns.groups
        tasks = math.prod(box_axes(kernel.convolution, boxes).values()) * groups

        # In vectors: what each pass writes, or on the way back reads.
        planes = deep * boxes[1].span * boxes[2].span * plan.lines
        rows = deep * high * self.strips * boxes[2].span * plan.lines
        tiles, products = (deep * high * wide * plan.block * count for count in (plan.lines, plan.column_vectors))
        rows_back = products * self.tile[2] / wide
        planes_back = rows_back * self.tile[1] / high
        d, h, w = (1.5 * own.effort for own in plan.algorithms.values())
        forward, inverse = (d + 1) * planes + h * rows + w * tiles, w * products + h * rows_back + d * planes_back

        weights = plan.weight_points * plan.depth * plan.column_vectors * size
        inner = (tiles + products) / (deep * high) * size
        own = (planes + planes_back + (rows + rows_back) / deep) * size + inner
        # The weights go through the second cache too, and push out the planes.
        shares = (min(1, max(0, 2 * held / target.l2_bytes - 1)) for held in (own + weights, own, own / 2, own / 4))
        missed = sum(shares) * (planes + planes_back) * size * 0.7
        first = weights * groups / target.memory_bytes_per_cycle
        near = prefetched_bytes_per_cycle(weights, target)
        streaming = first + (tasks - groups) * weights / near * (own + weights > target.l2_bytes)
        waited = missed / 4 if target.prefetch_hides_l3 else missed
        around = Work(forward=forward, inverse=inverse, starts=1000, past_l2=waited / target.l3_bytes_per_cycle)
        once = Work(streamed=streaming, awaited=0 if kernel.constant_weights else 2.5 * first)
        return Estimate(
            work=tasks * (plan.product_work + around) + once,
            tasks=tasks,
            multiply_adds=tasks * products * plan.depth,
            accumulators=self.rows * self.vectors,
            inner_bytes=inner,
            task_bytes=own,
        )

    def schedule(self, kernel: Kernel, target: CpuTarget) -> Any:
        plan, operands, boxes = self._plan(kernel, target), Operands(kernel), self._boxes(kernel)
        columns, points, volume, lanes = plan.columns, plan.points, kernel.finished_volume, plan.in_lanes
        forward, inverse = (plan.matrices(kind, "dhw") for kind in ("inputs", "outputs"))
        task = {**box_axes(kernel.convolution, boxes), "group": columns.groups, "part": 1}

        def padded(at: Index) -> Expr:
            channel = at.group * plan.channels + plan.channel(at.line, at.lane)
            return operands.read_padded((at.sample, channel, *box_input(boxes, at, at.on(VOXEL))))

        def of_strip(at: Index) -> Expr:
            return planes(at, h=boxes[1].local(at.strip * self.tile[1], at.h))

        def of_tile(at: Index) -> Expr:
            return rows(at, w=boxes[2].local(at.row * self.tile[2], at.w))

        def transformed(at: Index) -> Expr:
            return tiles(plan.in_lines(at))

        def voxel(at: Index) -> list[Expr]:
            return [at.d, at.strip * self.tile[1] + at.h, at.row * self.tile[2] + at.w]

        def locate(at: Index) -> tuple[Position, Expr]:
            landed = destination(kernel, box_voxel(boxes, at, voxel(at)), columns.phase(at))
            return (at.sample, columns.channel(at), *landed), within(landed, volume)

        channels = {"line": plan.lines, "lane": lanes}
        window = compute("window", {**task, **{name: box.span for name, box in zip(VOXEL, boxes)}, **channels}, padded)
        planes = compute("planes", {**window.axes, "d": points["d"]}, along("d", forward["d"], window))
        row = {**task, "d": points["d"], "h": points["h"]}
        axes = {**row, "strip": self.strips, "w": boxes[2].span, **channels}
        rows = compute("rows", axes, along("h", forward["h"], of_strip))
        axes = {**row, "w": points["w"], "strip": self.strips, "row": self.rows, **channels}
        tiles = compute("tiles", axes, plan.stored(along("w", forward["w"], of_tile)))
        packed, each = plan.packed_format(), {"w": points["w"]}
        product = Product(self, packed, row, each, self.strips, self.rows, plan.runs, plan.steps, transformed)
        filters = {"panel": columns.panels, "vector": columns.vectors, "lane": columns.lanes}
        outputs = {"row": self.rows, "w": self.tile[2], **filters}
        rows_back = compute("rows_back", {**row, "strip": self.strips, **outputs}, along("w", inverse["w"], product))
        axes = {**task, "d": points["d"], "strip": self.strips, "h": self.tile[1], **outputs}
        planes_back = compute("planes_back", axes, along("h", inverse["h"], rows_back))
        axes = {**task, "strip": self.strips, "h": self.tile[1], "row": self.rows, "w": self.tile[2], "d": self.tile[0]}
        summed = ["strip", "h", "row", "w", "d"]
        value = along("d", inverse["d"], planes_back)
        result = Result(operands, axes | filters, value, locate, columns, summed, summed_at="h", may_spread=True)

        nest, last = result.nest(product.weights), ["panel", "vector"]
        nest.arrange(result.stage, last, ["d"])
        result.sum_statistics(nest)
        nest.compute_at(planes_back, result.stage, "part")
        nest.arrange(planes_back, ["d", "strip", "row", "w", *last], ["h"])
        nest.compute_at(rows_back, planes_back, "d")
        nest.arrange(rows_back, ["h", "strip", "row", *last], ["w"])
        at = nest.variables(result.stage, list(task))

        def written(row: Expr) -> Index:
            h = row // self.tile[0]
            return at.but(d=row % self.tile[0], strip=h // self.tile[1], h=h % self.tile[1])

        ahead = [next_box(operands, boxes, at)]
        ahead += [result.rows(boxes[0].tile * boxes[1].tile, columns.filters, boxes[2].tile, written, boxes[2].spacing)]
        product.schedule(
            nest, rows_back, ahead, around=[(planes_back, {"d": points["d"]}), (rows_back, {"h": points["h"]})], task=at
        )
        nest.compute_at(tiles, rows_back, "h")
        nest.arrange(tiles, ["strip", "row", "line"], ["w"])
        nest.compute_at(rows, planes_back, "d")
        nest.arrange(rows, ["strip", "w", "line"], ["h"])
        nest.compute_at(planes, result.stage, "part")
        nest.arrange(planes, ["h", "w", "line"], ["d"])
        nest.compute_at(window, planes, "line")
        nest.arrange(window, unrolled=["d"])
        for stage, axis in ((planes, "d"), (rows, "h"), (tiles, "w"), (rows_back, "h"), (planes_back, "d")):
            nest.pad(stage, axis)
        nest.parallel(result.stage, list(task))

        def limits(at: Index) -> list[tuple[Expr, int]]:
            return box_limits(boxes, at, (0, at.strip * self.tile[1], 0))[1:2]

        for stage in (rows, tiles, rows_back, planes_back, result.stage):
            nest.only_within(stage, "strip", limits, at)
        product.skip_strips(nest, limits, at)
        return result.function(nest)

    def packed_format(self, kernel: Kernel, target: CpuTarget) -> Panels:
        return self._plan(kernel, target).packed_format()

    def _boxes(self, kernel: Kernel) -> list[Tiling]:
        return winograd_tilings(kernel, (self.tile[0], self.tile[1] * self.strips, self.tile[2] * self.rows))

    def _plan(self, kernel: Kernel, target: CpuTarget) -> Plan:
        panels = ceil_div(filter_vectors(kernel, target), self.vectors)
        return Plan(kernel, target, self.tile, self.rows, self.vectors, self.strips, panels)


def _tiles(kernel: Kernel) -> list[tuple[int, ...]]:
    return [tile for tile in tiles_for(kernel) if min(tile) > 1]
